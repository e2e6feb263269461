"""What the `--as` formats of other StyleGAN code bases share."""

from collections.abc import Iterable

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import InputError, listed
from modelops.core.tensor import Tensor
from modelops.families.stylegan.converted import is_converted
from modelops.families.stylegan.steps import as_pytorch


def exportable(checkpoint: Checkpoint, format_name: str) -> Checkpoint:
    converted = as_pytorch(checkpoint)
    if not is_converted(converted):
        raise InputError(
            f"--as {format_name} is for StyleGAN, and this checkpoint's layout is {checkpoint.layout.name}.",
            "leave --as out.",
        )
    return converted


def require_fit(format_name: str, reasons: Iterable[str]) -> None:
    if found := list(dict.fromkeys(reasons)):
        raise InputError(
            listed(f"this checkpoint does not fit {format_name}", found),
            "without --as you get a file that torch.load opens, and modelops.load_network runs StyleGAN2's networks.",
        )


def as_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype.name == "float32" else tensor.map_elements(lambda values: values, "float32")
