"""State dicts: flat dicts from dotted names to tensors."""

from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from typing import Any

from modelops.base.errors import CheckError, listed
from modelops.checkpoint.tree import like


def rename_keys(state: Mapping[str, Any], rename: Callable[[str], str | None]) -> dict[str, Any]:
    """Return a copy of a state dict with its keys renamed. Order is kept, and `_metadata` follows the modules.

    Args:
        state: The state dict, which is not changed.
        rename: Takes a key and returns its new name, or None to leave the entry out.

    Raises:
        CheckError: Two keys would get the same name.
    """
    names = {key: new for key in state if (new := rename(key)) is not None}
    owners: dict[str, str] = {}
    collisions = [
        f"'{first}' and '{key}' both become '{new}'"
        for key, new in names.items()
        if (first := owners.setdefault(new, key)) != key
    ]
    if collisions:
        raise CheckError(listed("keys collide", collisions), "each tensor needs a name of its own.")
    result = like(state, {new: state[key] for key, new in names.items()})
    return with_moved_modules(result, state, names, rename)


def with_moved_modules(
    new: dict[str, Any], old: Mapping[str, Any], names: Mapping[str, str], rename: Callable[[str], str | None] = str
) -> dict[str, Any]:
    """Give `new` the `_metadata` of `old`, whose keys now have these `names`, and return it."""
    if isinstance(metadata := getattr(old, "_metadata", None), Mapping):
        vars(new)["_metadata"] = _rename_modules(metadata, old, names, rename)
    return new


def without_keys(state: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    return rename_keys(state, lambda key: None if key in keys else key)


def _rename_modules(
    metadata: Mapping[str, Any], state: Mapping[str, Any], names: Mapping[str, str], rename: Callable[[str], str | None]
) -> OrderedDict[str, Any]:
    # `_metadata` is keyed by module path, but `rename` takes tensor keys, so each module follows its tensors.
    moved: dict[str, str] = {}
    for key, new_key in names.items():
        old, new = key.split(".")[:-1], new_key.split(".")[:-1]
        moved.setdefault(".".join(old), ".".join(new))
        while old and new:
            old.pop(), new.pop()
            moved.setdefault(".".join(old), ".".join(new))
    with_tensors = {key[:index] for key in state for index, char in enumerate(key) if char == "."}

    result: OrderedDict[str, Any] = OrderedDict()
    for module, entry in metadata.items():
        if module in moved:
            result[moved[module]] = entry
        elif not module:
            result.setdefault(module, entry)
        elif module not in with_tensors and (renamed := rename(f"{module}.")) is not None:
            result.setdefault(renamed.removesuffix("."), entry)
    return result
