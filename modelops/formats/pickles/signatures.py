"""Holding a call in a pickle to what the real function takes, so that no part of it is passed over."""

from typing import Any

from modelops.core.inert import Object


def arguments(call: Object, required: int, optional: int = 0, *, state: bool = False, pairs: bool = False) -> Any:
    """The call's raw arguments, with None for the optional ones that it lacks.

    `state` and `pairs` say whether the result may be given those afterwards. Anything more is a `ValueError`.
    """
    missing = required + optional - len(call.args)
    if not 0 <= missing <= optional or call.kwargs:
        raise ValueError(f"{call.maker} is not known to take these {len(call.args) + len(call.kwargs)} arguments")
    if call.via_new or call.items or (call.pairs and not pairs) or (call.state is not None and not state):
        raise ValueError(f"the result of {call.maker} is not known to be built in this way")
    return call.args + (None,) * missing


def sequence(node: Any) -> Any:
    """A raw list or tuple. The graph's dicts and sets are subclasses of list, and do not pass."""
    if type(node) not in (list, tuple):
        raise TypeError("a list was expected")
    return node
