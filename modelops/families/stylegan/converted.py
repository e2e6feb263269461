"""The layout `stylegan:pytorch`: state dicts, and what it takes to build their networks.

G, D, G_ema, E, augment_pipe    state dicts, for those that are there
init_kwargs                     for each, its constructor's arguments
init_args                       positional arguments, only where a class other than StyleGAN2's had any
attributes                      for each extracted network that had any, the plain attributes of its root module
kinds                           for each, "StyleGAN2 generator", "StyleGAN2 discriminator" or its class
training_set_kwargs             or None
format                          1
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from modelops.base.errors import CannotRunError, InputError, listed
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.weights import is_state
from modelops.families.stylegan.settings import AnySettings, DiscriminatorSettings, GeneratorSettings, problems_in
from modelops.families.stylegan.shapes import misfits, shapes
from modelops.families.stylegan.snapshot_file import NETWORKS
from modelops.tensors.tensor import Tensor

FORMAT = 1
GENERATOR = "StyleGAN2 generator"
DISCRIMINATOR = "StyleGAN2 discriminator"
STYLEGAN3_GENERATOR = "StyleGAN3 generator"
ATTRIBUTES = "attributes"
_USUAL_KINDS = {"G_ema": GENERATOR, "G": GENERATOR, "D": DISCRIMINATOR}


@dataclass(frozen=True)
class Part:
    """One of a checkpoint's networks."""

    name: str
    kind: str
    init_kwargs: Mapping[str, Any]
    state: Mapping[str, Tensor]
    init_args: tuple[Any, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The root module's plain attributes, which training may have changed since the constructor set them."""

    @classmethod
    def of(cls, name: str, settings: AnySettings, state: Mapping[str, Tensor]) -> "Part":
        kind = GENERATOR if isinstance(settings, GeneratorSettings) else DISCRIMINATOR
        return cls(name, kind, settings.model_dump(), state)

    @property
    def is_stylegan2(self) -> bool:
        return self.kind in (GENERATOR, DISCRIMINATOR)

    @property
    def short_kind(self) -> str:
        """The kind without the module that a plain class's name starts with, since forks move their classes."""
        return self.kind.rpartition(".")[2]

    def problems(self) -> list[str]:
        """List the reasons why a StyleGAN2 network could not be built from these settings and load these tensors."""
        try:
            return misfits(self.state, shapes(self.parsed()))
        except CannotRunError as error:
            return [error.message]

    def settings(self) -> AnySettings:
        """Return the network's settings, checked against its tensors. Raises `CannotRunError` if it cannot be built."""
        if not self.is_stylegan2:
            raise CannotRunError(f"modelops has no network for {self.name} ({self.kind}).")
        settings = self.parsed()
        if problems := misfits(self.state, shapes(settings)):
            raise CannotRunError(listed(f"{self.name} does not fit its init_kwargs", problems, 5))
        return settings

    def parsed(self) -> AnySettings:
        """Parse the network's settings, without checking them against its tensors."""
        try:
            model = GeneratorSettings if self.kind == GENERATOR else DiscriminatorSettings
            return model.model_validate(self.init_kwargs)
        except ValidationError as error:
            raise CannotRunError(f"in the init_kwargs of {self.name}, {some(problems_in(error))}.") from None


def assemble(parts: list[Part], others: Mapping[Any, Any]) -> dict[Any, Any]:
    """The converted file's tree. An empty optional entry is left out, so that it adds nothing to the digest."""
    optional = {
        "init_args": {part.name: part.init_args for part in parts if part.init_args},
        ATTRIBUTES: {part.name: part.attributes for part in parts if part.attributes},
    }
    return {
        **{part.name: part.state for part in parts},
        "init_kwargs": {part.name: part.init_kwargs for part in parts},
        "kinds": {part.name: part.kind for part in parts},
        "training_set_kwargs": None,
        **others,
        **{name: entry for name, entry in optional.items() if entry},
        "format": FORMAT,
    }


def is_converted(checkpoint: Checkpoint) -> bool:
    arguments = checkpoint.get("init_kwargs")
    return isinstance(arguments, Mapping) and any(
        isinstance(arguments.get(name), Mapping) and is_state(checkpoint.get(name)) for name in NETWORKS
    )


def parts_of(checkpoint: Checkpoint) -> dict[str, Part]:
    """The networks that have tensors, `G_ema` first."""
    if checkpoint.get("format", FORMAT) != FORMAT:
        raise InputError(f"this StyleGAN file has format {checkpoint.get('format')!r:.20}.", "upgrade modelops.")
    names = dict.fromkeys((*NETWORKS, *checkpoint.get("init_kwargs")))
    return {name: stored_part(checkpoint, name) for name in names if is_state(checkpoint.get(name))}


def stored_part(checkpoint: Checkpoint, name: str) -> Part:
    """Return what the checkpoint stores about one network. Its `state` is empty if its weights were removed."""

    def stored(entry: str, expected: Any, default: Any) -> Any:
        by_name = checkpoint.get(entry)
        found = by_name.get(name) if isinstance(by_name, Mapping) else None
        return found if isinstance(found, expected) else default

    return Part(
        name,
        stored("kinds", str, _USUAL_KINDS.get(name, "unknown")),
        stored("init_kwargs", Mapping, {}),
        checkpoint.get(name) if is_state(checkpoint.get(name)) else {},
        tuple(stored("init_args", tuple | list, ())),
        stored(ATTRIBUTES, Mapping, {}),
    )


def part_named(checkpoint: Checkpoint, name: str | None) -> Part:
    """Return the part called `name`, in any letter case, or the main part if `name` is None."""
    parts = parts_of(checkpoint)
    if name is None:
        return next(iter(parts.values()))
    spellings = {"ema": "G_ema", "gs": "G_ema"} | {str(known).lower(): known for known in parts}
    found = parts.get(name) or parts.get(spellings.get(name.strip().lower(), ""))
    if found is None:
        raise InputError(f"this checkpoint has no part '{name}'.", f"it has {some(parts)}.")
    return found


def main_generator(checkpoint: Checkpoint) -> tuple[Part, GeneratorSettings]:
    part = part_named(checkpoint, None)
    if not isinstance(settings := part.settings(), GeneratorSettings):
        raise CannotRunError("this checkpoint has no generator.")
    return part, settings
