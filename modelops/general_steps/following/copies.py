"""Repeating a network's change on a copy of its weights, such as its EMA."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from modelops.base.errors import CheckError
from modelops.checkpoint.network import Copy, may_be_trained
from modelops.checkpoint.state_dicts import with_moved_modules
from modelops.checkpoint.tree import like
from modelops.checkpoint.weights import State
from modelops.general_steps.following.change import Change, Spelling
from modelops.tensors.tensor import Tensor


def repeated(change: Change, old: State, pair: Copy, untrained: Callable[[str], bool]) -> tuple[Change, set[str]]:
    """The `change` of the network `old` as one of its copy, and the keys of the copy that it replaces."""
    spelling = Spelling.between(*max(pair.whole_keys.items(), key=lambda keys: keys[0].count(".")))
    held = {pair.ema.prefix + key: item for key, item in pair.ema.state.items()}
    values = (key for key, item in old.items() if not isinstance(item, Tensor) and key.startswith(spelling.ours))
    twins = pair.whole_keys | {key: spelling.of(key) for key in values if spelling.of(key) in held}
    has_buffers, spelling = len(pair.keys) == len(pair.plain.tensors), spelling.after(change)

    state: dict[str, Any] = {}
    sources: dict[str, tuple[str, ...]] = {}
    made: dict[object, Tensor] = {}
    for key, item in change.state.items():
        name, origins = spelling.of(key), change.sources.get(key, ())
        if not origins:
            is_averaged = has_buffers or (may_be_trained(key, item) and not untrained(key))
            is_within = key.startswith(spelling.ours) or not pair.plain.prefix
            if not (key in twins if key in old else is_averaged and is_within):
                continue
        elif not any(origin in twins for origin in origins):
            continue
        elif change.is_remade(key, old):
            # What the copy lacks is frozen, and so is its own average.
            tensors = {origin: held[twins[origin]] if origin in twins else old[origin] for origin in origins}
            new = change.remake(key, tensors, False)
            tie = item.data, *(tensor.data for tensor in tensors.values())
            item = replace(new, data=made.setdefault(tie, new).data)
        else:
            item = held[twins[origins[0]]]
        if name in state:
            raise _collision(name)
        state[name], sources[name] = item, tuple(twins[origin] for origin in origins if origin in twins)
    return Change(state, sources), set(twins.values())


def spliced(stored: State, change: Change, replaced: Collection[str]) -> State:
    """Put a change's entries in the place of the `replaced` ones. The others, such as a counter, stay."""
    # Each of the others stays in front of the entry that came after it.
    ahead: dict[str, list[str]] = {}
    waiting: list[str] = []
    heirs = {sources[0]: key for key, sources in reversed(list(change.sources.items())) if sources}
    for key in stored:
        if key not in replaced:
            if key in change.state:
                raise _collision(key)
            waiting.append(key)
        elif key in heirs:
            ahead[heirs[key]], waiting = waiting, []
    keys = [*(key for new in change.state for key in (*ahead.get(new, ()), new)), *waiting]
    result = like(stored, {key: change.state[key] if key in change.state else stored[key] for key in keys})
    if getattr(change.state, "_metadata", None) not in (None, getattr(stored, "_metadata", None)):
        return like(change.state, result)
    return with_moved_modules(result, stored, {key: key for key in stored if key not in replaced} | heirs)


def _collision(key: str) -> CheckError:
    return CheckError(f"keys collide: two entries both become '{key}'.", "each tensor needs a name of its own.")
