"""Checking a pickled call against the real function's signature, so that no part of the call is ignored."""

from typing import Any

from modelops.checkpoint.inert import Object


def arguments(call: Object, required: int, optional: int = 0, *, state: bool = False, pairs: bool = False) -> Any:
    """Return the call's raw arguments, with None for each optional one that is missing.

    `state` and `pairs` say whether the pickle may go on to set the result's state or dict items. Anything else in the
    call raises `ValueError`.
    """
    missing = required + optional - len(call.args)
    if not 0 <= missing <= optional or call.kwargs:
        raise ValueError(f"{call.maker} is not known to take these {len(call.args) + len(call.kwargs)} arguments")
    if call.via_new or call.items or (call.pairs and not pairs) or (call.state is not None and not state):
        raise ValueError(f"the result of {call.maker} is not known to be built in this way")
    return call.args + (None,) * missing


def sequence(node: Any) -> Any:
    """Return `node` if it is a raw list or tuple. The graph's dicts and sets subclass list, and are refused."""
    if type(node) not in (list, tuple):
        raise TypeError("a list was expected")
    return node
