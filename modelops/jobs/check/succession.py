"""Whether a version can take an alias over: its weights are numbers, and it loads as the present holder does."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy as np

from modelops.base.errors import CheckError, InputError, PermanentError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, checks_in
from modelops.formats.containers.mlmodel import FLAVOUR
from modelops.jobs.source.resolve import Origin, resolve
from modelops.jobs.source.source import Source
from modelops.registry.artifacts.own_places import widened_to
from modelops.registry.client.failures import DeniedError, NotFoundError
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, aliases, find_version
from modelops.tensors.tensor import Tensor

ABOUT_THE_ALIAS = ("nan", "loader")
"""The ids of these checks. They are made whenever an alias moves, so an earlier outcome counts for nothing."""


@dataclass(frozen=True)
class Interface:
    """What the programs that load a version may rely on."""

    flavours: tuple[str, ...]
    format: str = ""
    is_program: bool = False
    bundled_layout: str | None = None
    """The version's layout, if its only flavour is the pyfunc that modelops adds for that layout."""
    layout: str | None = None

    def lost_in(self, new: "Interface") -> Iterator[str]:
        is_other_layout = self.bundled_layout not in (None, new.layout)
        if not is_other_layout and (lost := [name for name in self.flavours if name not in new.flavours]):
            yield f"the MLflow flavour {some(lost)}"
        elif self.is_program and not new.is_program:
            yield "the network itself, beside its weights"
        if _is_safetensors(self.format) and not _is_safetensors(new.format):
            yield "the safetensors format"


def _is_safetensors(formats: str) -> bool:
    return all(name.startswith("safetensors") for name in formats.split(", "))


def succession_checks(
    store: Store, name: str, alias: str, new: Interface, checkpoint: Checkpoint, non_finite: float | None
) -> list[Check]:
    """Check a checkpoint that is to take `alias`. `non_finite` is its metric of that name, if that is known."""
    broken = [] if non_finite == 0 else [path for path, item in checkpoint.anatomy.weights.items() if _is_nan(item)]
    checks = [Check.of("no weight is NaN", broken, id="nan")]
    if holder := _holder(store, name, alias):
        title = f"it loads as {holder.ref} does, which holds '{alias}'"
        try:
            with closing(resolve(widened_to(store, holder), holder)) as origin:
                lost = [f"it lacks {what}" for what in _interface_of(origin, None).lost_in(new)]
            checks.append(Check.of(title, lost, id="loader"))
        except (InputError, CheckError, PermanentError) as error:  # a damaged holder must be replaceable
            checks.append(Check(title, "not run", error.message, "loader"))
    return checks


def stored_succession_checks(store: Store, version: Version, alias: str, file: str | None) -> list[Check]:
    """Check a version that has been verified, and is to take `alias`."""
    if aliases(store, version.name).get(alias) == version.number:
        return []
    with closing(resolve(store, version)) as origin:
        record = origin.stored.record if origin.stored else None
        non_finite = record.metrics.get("non_finite") if record and "non_finite" not in record.evaluated else None
        checkpoint = Checkpoint({})
        with suppress(InputError):  # an intact import stays promotable, even if this release no longer reads it
            checkpoint = Source.pick(origin, file, drop_unknown=True, purpose="look" if record else "use").checkpoint
        own = succession_checks(store, version.name, alias, _interface_of(origin, file), checkpoint, non_finite)
    return [*checks_in(checkpoint.findings), *own]


def _holder(store: Store, name: str, alias: str) -> Version | None:
    with suppress(NotFoundError, DeniedError):  # a server with authentication denies a model that does not exist yet
        number = aliases(store, name).get(alias)
        return None if number is None else find_version(store, name, number)
    return None


def _interface_of(origin: Origin, file: str | None) -> Interface:
    flavours = tuple(name for name in origin.flavours if name != FLAVOUR)
    layout = origin.folder.flavour.layout if origin.folder else None
    interface = Interface(flavours, bundled_layout=None if origin.other_flavours else layout, layout=layout)
    with suppress(InputError):  # a model that is no checkpoint still has its flavours
        container = Source.pick(origin, file, drop_unknown=True).container
        return replace(interface, format=container.format, is_program=container.checkpoint.is_program)
    return interface


def _is_nan(tensor: Tensor) -> bool:
    if not tensor.data.facts().non_finite:
        return False
    return any(np.isnan(tensor.dtype.decode(chunk)).any() for chunk in tensor.data.chunks())
