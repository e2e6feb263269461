"""NVIDIA's three PyTorch repositories: the classes that each has, and why a checkpoint does not fit one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modelops.base.errors import CannotRunError
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.inert import Global
from modelops.families.stylegan.converted import (
    DISCRIMINATOR,
    GENERATOR,
    STYLEGAN3_GENERATOR,
    Part,
    parts_of,
    stored_part,
)
from modelops.families.stylegan.extracted import EG3D_DISCRIMINATOR, EG3D_GENERATOR, has_recorded_arguments
from modelops.families.stylegan.program import unwritable
from modelops.families.stylegan.settings import DiscriminatorSettings
from modelops.tensors.tensor import Tensor

LOADED = ("G", "D", "G_ema")
"""The networks that NVIDIA's loaders insist on."""
_NOT_SYNTHESIS = ("z_dim", "c_dim", "w_dim", "img_resolution", "img_channels", "mapping_kwargs")
_SHARED_WITH_D = ("c_dim", "img_resolution", "img_channels")


@dataclass(frozen=True)
class Repository:
    name: str
    generators: Mapping[str, Global]
    """The repository's generator classes, by the kind of network."""
    discriminators: Mapping[str, Global]
    """The repository's discriminator classes, by kind. The first is the one that it trains."""
    nests_synthesis: bool = False

    def classes_for(self, name: str) -> Mapping[str, Global]:
        return self.discriminators if name == "D" else self.generators

    def networks(self, checkpoint: Checkpoint) -> tuple[dict[str, Part], list[str]]:
        """The networks for the loader, with stand-ins for those that the checkpoint lacks, and a warning for each."""
        found = parts_of(checkpoint)
        parts, warnings = {name: found[name] for name in LOADED if name in found}, []
        for name, twin in (("G", "G_ema"), ("G_ema", "G")):
            if name not in found and twin in found:
                parts[name] = replace(found[twin], name=name)
                warnings.append(f"There is no {name}, so the file has a copy of {twin} in its place.")
        if "D" not in found and "G" in parts:
            parts["D"] = self._untrained_d(stored_part(checkpoint, "D"), parts["G"])
            warnings.append(
                "There are no weights for D, so the file has an untrained D. Do not resume training from it."
            )
        return parts, warnings

    def misfits(self, parts: Mapping[str, Part]) -> list[str]:
        """Every reason why the loader could not build these networks as they are."""
        reasons = []
        for name in LOADED:
            if name not in parts:
                reasons.append(f"it has no {name}, and the loader needs G, D and G_ema")
            # An untrained D takes its sizes from G, so G's faults are not reported a second time for it.
            elif parts[name].state or not reasons:
                reasons += self._misfits_of(parts[name])
        return reasons

    def arguments(self, part: Part) -> Mapping[str, Any]:
        """The constructor's keyword arguments. StyleGAN2's are complete, since the repositories' defaults differ."""
        if not part.is_stylegan2:
            return part.init_kwargs
        arguments = part.parsed().model_dump(exclude={"epilogue_kwargs": {"clamp_fromrgb"}})
        if part.kind != GENERATOR or not self.nests_synthesis:
            return arguments
        arguments.pop("fused_modconv_default", None)
        outer = {name: arguments.pop(name) for name in _NOT_SYNTHESIS}
        return {**outer, "synthesis_kwargs": arguments}

    def _untrained_d(self, removed: Part, generator: Part) -> Part:
        """Return a D without weights.

        It has the settings that `strip-training-state` left, or else the usual ones for the generator's images.
        """
        if removed.init_kwargs and not any(self._misfits_of(removed)):
            return removed
        known = {**generator.attributes, **generator.init_kwargs}
        sizes = {name: known[name] for name in _SHARED_WITH_D if name in known}
        return Part("D", next(iter(self.discriminators)), sizes, {})

    def _misfits_of(self, part: Part) -> Iterator[str]:
        if part.short_kind not in (classes := self.classes_for(part.name)):
            yield f"{part.name} ({part.kind}) is not a {' or a '.join(classes)}"
            return
        if part.is_stylegan2:
            yield from _stylegan2_misfits(part)
        elif not has_recorded_arguments(part):
            yield f"{part.name} was pickled without its constructor's arguments, so the loader could not build it"
        elif not (part.state or part.init_args or set(_SHARED_WITH_D) <= set(part.init_kwargs)):
            yield "it has no D, and the generator does not record the sizes from which to make one"
        yield from unwritable(part)


_STYLEGAN2_D = {DISCRIMINATOR: Global("training.networks_stylegan2", "Discriminator")}
REPOSITORIES = (
    Repository(
        "stylegan2-ada-pytorch",
        {GENERATOR: Global("training.networks", "Generator")},
        {DISCRIMINATOR: Global("training.networks", "Discriminator")},
        nests_synthesis=True,
    ),
    Repository(
        "stylegan3",
        {
            GENERATOR: Global("training.networks_stylegan2", "Generator"),
            STYLEGAN3_GENERATOR: Global("training.networks_stylegan3", "Generator"),
        },
        _STYLEGAN2_D,
    ),
    Repository(
        "eg3d",
        {EG3D_GENERATOR: Global("training.triplane", "TriPlaneGenerator")},
        {EG3D_DISCRIMINATOR: Global("training.dual_discriminator", "DualDiscriminator"), **_STYLEGAN2_D},
    ),
)


def _stylegan2_misfits(part: Part) -> Iterator[str]:
    try:
        settings = part.settings() if part.state else part.parsed()
    except CannotRunError as error:
        yield error.message
        return
    if settings.sg2_labels:
        yield "it takes labels as the original StyleGAN2 did, which NVIDIA's PyTorch networks cannot express"
    if not isinstance(settings, DiscriminatorSettings):
        return
    if wider := settings.epilogue_kwargs.fc_features:
        yield f"D's dense layer has {wider} outputs, and NVIDIA's PyTorch one would have {settings.width(4)}"
    if settings.img_resolution == 4 and settings.architecture != "skip":
        yield "D has only a 4x4 block, which NVIDIA's PyTorch one would give no image"
    if settings.epilogue_kwargs.clamp_fromrgb and _can_reach(settings.conv_clamp, part.state):
        yield f"D clamps its 4x4 FromRGB layer at {settings.conv_clamp}, and NVIDIA's PyTorch one would not"


def _can_reach(clamp: float | None, state: Mapping[str, Tensor]) -> bool:
    """Whether an image in -1 to 1 might drive `b4.fromrgb` to the clamp. If none can, leaving it out is exact."""
    if clamp is None or "b4.fromrgb.weight" not in state:
        return False
    weight, bias = (np.abs(state[f"b4.fromrgb.{leaf}"].numpy().astype(float)) for leaf in ("weight", "bias"))
    largest = (weight.sum(axis=(1, 2, 3)) / np.sqrt(weight.shape[1]) + bias).max()
    return not 2 * (largest + 1) < clamp  # no activation gives more than this
