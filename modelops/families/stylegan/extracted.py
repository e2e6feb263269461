"""Networks that modelops extracts but cannot run: what is needed to build them from the user's own classes."""

from collections.abc import Iterator, Mapping
from typing import Any

from modelops.base.text import some
from modelops.families.stylegan.converted import STYLEGAN3_GENERATOR, Part

EG3D_GENERATOR = "TriPlaneGenerator"
EG3D_DISCRIMINATOR = "DualDiscriminator"
FP16 = {"num_fp16_res": 4, "conv_clamp": 256}
"""The arguments that `force-fp16` sets."""
LATE_BUFFERS = ("dataset_label_std",)
"""EG3D's training loop registers these on the root module, so the constructor does not make them."""

_SET_BY_EG3D_TRAINING = ("neural_rendering_resolution", "rendering_kwargs")
_NEVER_AN_ARGUMENT = {
    STYLEGAN3_GENERATOR: "num_ws",
    EG3D_GENERATOR: "neural_rendering_resolution",
    EG3D_DISCRIMINATOR: "img_resolution_log2",
}
"""For each of NVIDIA's classes, an attribute that it always has and that its constructor does not take."""


def is_nvidias(part: Part) -> bool:
    return part.is_stylegan2 or part.short_kind in _NEVER_AN_ARGUMENT


def has_recorded_arguments(part: Part) -> bool:
    """Whether `init_kwargs` holds real constructor arguments. If the class recorded none, it holds attributes."""
    if part.is_stylegan2 or part.init_args:
        return True
    if is_nvidias(part):
        return _NEVER_AN_ARGUMENT[part.short_kind] not in part.init_kwargs
    if part.kind == part.short_kind:  # a persistent class, since only a plain one is named with its module
        return True
    return bool(part.attributes) and _without_fp16(part.init_kwargs) != _without_fp16(part.attributes)


def lost_attributes(part: Part) -> Iterator[str]:
    """A warning if the checkpoint lacks attributes that decide the network's outputs."""
    known = part.attributes if has_recorded_arguments(part) else {**part.init_kwargs, **part.attributes}
    is_eg3d = part.short_kind == EG3D_GENERATOR or ("rendering_kwargs" in part.init_kwargs and not part.attributes)
    if is_eg3d and (lost := [name for name in _SET_BY_EG3D_TRAINING if name not in known]):
        remedy = "Set them yourself" if part.attributes else "Convert the original pickle again to keep them"
        yield (
            f"This checkpoint lacks attributes of {part.name} that EG3D's training sets: {some(lost)}. They get the "
            f"constructor's values, so the images may differ from the original's. {remedy}."
        )


def _without_fp16(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in FP16}
