"""What the `--as` formats of other StyleGAN code bases share."""

from collections.abc import Iterable

from modelops.base.errors import InputError, listed
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.families.stylegan.converted import is_converted
from modelops.families.stylegan.export.repositories import REPOSITORIES
from modelops.families.stylegan.steps import as_pytorch


def exportable(checkpoint: Checkpoint, format_name: str) -> Checkpoint:
    converted = as_pytorch(checkpoint)
    if not is_converted(converted):
        raise InputError(
            f"--as {format_name} is for StyleGAN, and this checkpoint's layout is {checkpoint.layout.name}.",
            "leave --as out.",
        )
    return converted


def require_fit(checkpoint: Checkpoint, format_name: str, reasons: Iterable[str]) -> None:
    """Refuse with all the `reasons`, if there are any, and offer the formats that the checkpoint does fit."""
    if found := list(dict.fromkeys(reasons)):
        raise InputError(listed(f"this checkpoint does not fit {format_name}", found), _way_out(checkpoint))


def _way_out(checkpoint: Checkpoint) -> str:
    if formats := _fitting_formats(checkpoint):
        return f"give --as a format that it fits: {formats}."
    if formats := _fitting_formats(checkpoint.without_entries("D")):
        return f"it fits {formats} once it is converted and the step strip-training-state has removed D."
    return "leave --as out, and run it with modelops.load_network, which can also build a class of your own."


def _fitting_formats(checkpoint: Checkpoint) -> str:
    fitting = (item for item in REPOSITORIES if not item.misfits(item.networks(checkpoint)[0]))
    return " and ".join(item.name for item in fitting)
