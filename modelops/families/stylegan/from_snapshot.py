"""Converting a pickle of PyTorch modules. No tensor changes: the work is in finding the settings."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from modelops.base.errors import InputError
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.families.stylegan.converted import ATTRIBUTES, STYLEGAN3_GENERATOR, Part, assemble
from modelops.families.stylegan.ignored import ignored_notes
from modelops.families.stylegan.snapshot_file import RECORDS
from modelops.families.stylegan.snapshot_settings import NotStyleGan2Error, Pickled, ignored_options, read_settings

MOVED_ATTRIBUTES = "snapshot_attributes"


def from_snapshot(checkpoint: Checkpoint) -> Checkpoint:
    parts, ignored = [], {}
    for name, module in _modules(checkpoint).items():
        try:
            parts.append(_part(name, module))
        except NotStyleGan2Error as error:
            parts.append(_foreign(name, module, module.class_name))
            checkpoint = checkpoint.with_warning(
                f"{name} is not a StyleGAN2 network that modelops can run, so it was only extracted: {error}."
            )
        if parts[-1].is_stylegan2:
            ignored[name] = ignored_options(module.given, parts[-1].init_kwargs)
    others = dict(checkpoint.without_entries(RECORDS).tree)
    if others.get("augment_pipe") is None:
        others.pop("augment_pipe", None)
    if ATTRIBUTES in others and any(part.attributes for part in parts):
        if MOVED_ATTRIBUTES in others:
            raise InputError(f"modelops needs one of the entry names {ATTRIBUTES} and {MOVED_ATTRIBUTES} for itself.")
        others[MOVED_ATTRIBUTES] = others.pop(ATTRIBUTES)
        checkpoint = checkpoint.with_warning(f"The snapshot's own entry {ATTRIBUTES} is now {MOVED_ATTRIBUTES}.")
    return checkpoint.with_tree(assemble(parts, others)).with_findings(*ignored_notes(ignored))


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
        return _foreign(name, module, STYLEGAN3_GENERATOR)
    if short_name not in ("Generator", "Discriminator"):
        return _foreign(name, module, module.class_name)
    return Part.of(name, read_settings(module, short_name == "Generator"), module.state)


def _foreign(name: str, module: Pickled, kind: str) -> Part:
    """Make the part for a network that is only extracted.

    If its class records no arguments, attributes replace them.
    """
    root = module.attributes[""]
    public = {key: value for key, value in root.items() if not key.startswith("_")}
    given = root.get("_init_kwargs")
    arguments, positional = given if isinstance(given, Mapping) else public, root.get("_init_args")
    positional = tuple(positional) if isinstance(positional, tuple | list) else ()
    return Part(name, kind, arguments, module.state, positional, {} if name == "augment_pipe" else dict(public))
