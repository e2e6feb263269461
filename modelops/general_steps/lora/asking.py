"""What transformers says about an adapter and its base, as parameters of the merge."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.config import class_name
from modelops.checkpoint.library import CannotAskError, Loading, class_for_task, loading
from modelops.checkpoint.network import Network
from modelops.general_steps.lora.adapter import Adapter
from modelops.general_steps.numbered import key_patterns, renaming_of


def answers(network: Network, adapter: Adapter) -> dict[str, Any]:
    """The parameters that the library gives, if the adapter is for this network."""
    try:
        own = loading(network.config, network.tensors)
        named = adapter.settings.auto_mapping.get("base_model_class")
        trained_as = class_for_task(network.config, adapter.settings.task_type) or named
    except CannotAskError:
        return {}
    options = [own]
    if isinstance(trained_as, str) and trained_as != class_name(network.config):
        with suppress(CannotAskError):
            options.insert(0, loading(network.config, network.tensors, trained_as))
    for model in options:
        names = {name: found for name in adapter.names if (found := _in_memory(name, model))}
        if len(names) == len(adapter.names):
            # A base that does not load leaves the load check nothing to go by, so it could not confirm a new class.
            return _about(model, names, network) | ({} if own.problems else {"architecture": model.model_class})
    return {}


def _in_memory(name: str, model: Loading) -> str | None:
    spellings = (name, model.prefix + name, name.removeprefix(model.prefix))
    known = (each for each in spellings if each in model.expected)
    return next(known, next((found for found, key in model.keys.items() if key == name), None))


def _about(model: Loading, names: Mapping[str, str], network: Network) -> dict[str, Any]:
    if converted := [name for name in names.values() if name in model.converted]:
        raise InputError(
            f"{model.model_class} rearranges these weights as it loads them, so the file has none that the adapter's "
            f"change fits: {some(converted)}.",
            "merge with PEFT's merge_and_unload, and import that result.",
        )
    keys = {name: model.keys[found] for name, found in names.items() if found in model.keys}
    is_renamed = any(name.removeprefix(model.prefix) != key.removeprefix(model.prefix) for name, key in keys.items())
    transposed = [key for name, key in model.keys.items() if name in model.transposed]
    sources = {model.tied.get(name, name) for name in names.values()}
    tied = {name: source for name, source in sorted(model.tied.items()) if source in sources}
    return {
        "stored_as": renaming_of(keys) if is_renamed else {},
        "transposed": key_patterns(transposed, network.tensors),
        "tied": {model.keys.get(name, name): model.keys.get(source, source) for name, source in tied.items()},
    }
