"""Converting a pickle of PyTorch modules. No tensor changes: the work is in finding the settings."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import InputError
from modelops.families.stylegan.converted import Part, assemble
from modelops.families.stylegan.snapshot_file import RECORDS
from modelops.families.stylegan.snapshot_settings import NotStyleGan2Error, Pickled, read_settings


def from_snapshot(checkpoint: Checkpoint) -> Checkpoint:
    parts, positional = [], {}
    for name, module in _modules(checkpoint).items():
        try:
            parts.append(_part(name, module))
        except NotStyleGan2Error as error:
            parts.append(_foreign(name, module, module.class_name))
            checkpoint = checkpoint.with_warning(
                f"{name} is not a StyleGAN2 network that modelops can run, so it was only extracted: {error}."
            )
        if not parts[-1].is_stylegan2 and (arguments := module.attributes[""].get("_init_args")):
            positional[name] = arguments
    others = dict(checkpoint.without_entries(RECORDS).tree)
    if others.get("augment_pipe") is None:
        others.pop("augment_pipe", None)
    return checkpoint.with_tree(assemble(parts, others | ({"init_args": positional} if positional else {})))


def _modules(checkpoint: Checkpoint) -> dict[str, Pickled]:
    modules = {}
    adapter = TypeAdapter(list[tuple[str, str, dict[str, Any]]])
    for name, raw in checkpoint.get(RECORDS).items():
        try:
            records = adapter.validate_python(raw)
        except ValidationError:
            records = []
        if not records or records[0][0]:
            raise InputError(f"the record of {name}'s modules is damaged.", "start again from the original pickle.")
        if isinstance(state := checkpoint.get(name), Mapping):
            modules[name] = Pickled(records[0][1], {path: attributes for path, _, attributes in records}, state)
    return modules


def _part(name: str, module: Pickled) -> Part:
    short_name = module.class_name.rpartition(".")[2]
    if short_name == "Generator" and "synthesis.input" in module.attributes:
        return _foreign(name, module, "StyleGAN3 generator")
    if short_name not in ("Generator", "Discriminator"):
        return _foreign(name, module, module.class_name)
    return Part.of(name, read_settings(module, short_name == "Generator"), module.state)


def _foreign(name: str, module: Pickled, kind: str) -> Part:
    """With the arguments that it was given or, for a class that records none, its attributes."""
    root = module.attributes[""]
    public = {key: value for key, value in root.items() if not key.startswith("_")}
    given = root.get("_init_kwargs")
    return Part(name, kind, given if isinstance(given, Mapping) else public, module.state)
