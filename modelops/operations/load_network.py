"""`modelops.load_network`: a checkpoint as a `torch.nn.Module`."""

import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from modelops.base.arguments import checked_arguments
from modelops.base.errors import CannotRunError, InputError
from modelops.checkpoint.findings import notes_in
from modelops.engine.ledger import Contents
from modelops.jobs.check.behaviour import runnable
from modelops.jobs.check.integrity import require_intact, source_problems
from modelops.jobs.check.losses import lost_tensors_check
from modelops.jobs.source.resolve import RefLike
from modelops.jobs.source.sidecars import read_given
from modelops.jobs.source.source import open_source
from modelops.registry.client.store import Store


@checked_arguments
def load_network(
    ref: RefLike,
    part: str | None = None,
    *,
    network_class: Callable[..., Any] | None = None,
    sidecars: Iterable[str | os.PathLike[str]] = (),
    file: str | None = None,
    tracking_uri: str | None = None,
) -> Any:
    """Build a checkpoint's network with its weights loaded, on the CPU and in eval mode.

    Args:
        ref: A version or a file. A checkpoint in an older layout is converted in memory.
        part: The weights to load: `G_ema` (the default), `G`, `D` or `E` for StyleGAN, and `state_dict` (the default)
            or `ema_state_dict` for Jasper.
        network_class: Your own `torch.nn.Module` class, or a function that returns such a module, for a part of a
            StyleGAN checkpoint. It is called with the stored arguments, then given the stored attributes and weights.
        sidecars: Files such as a config, as for `--with`.
        file: Which checkpoint to read, if `ref` holds several.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: There is no such part or no network for it, or `network_class` does not fit it exactly.
        CheckError: A version's stored files do not match what was recorded.
        StoreError: The registry or the storage failed.
    """
    if network_class is not None and (not callable(network_class) or _is_built(network_class)):
        raise InputError(f"network_class takes a class, not an instance of {type(network_class).__name__}.")
    given = read_given(sidecars)
    with open_source(Store.at(tracking_uri), ref, file, drop_unknown=True) as source:
        hint = "to go without, convert it with `modelops transform --accept values`, and load the result."
        if (lost := lost_tensors_check(source.checkpoint)).outcome == "failed":
            raise CannotRunError(f"{source.label} cannot be loaded whole: {lost.detail}", hint)
        checkpoint, runtime = runnable(source.usable.with_sidecars(given))
        if network_class is None:
            network = runtime.load_network(checkpoint, part)
        elif runtime.load_as is None:
            raise CannotRunError(
                f"a {checkpoint.layout.name} checkpoint stores no constructor arguments, so leave network_class out."
            )
        else:
            # A value that reading left out, or kept only as text, may be one of the constructor's arguments.
            for text in notes_in(source.checkpoint.findings, warnings=True):
                warnings.warn(text, stacklevel=3)
            network = runtime.load_as(checkpoint, part, network_class)
        if source.origin.recorded_digest:
            require_intact(source.origin, source_problems(source, Contents.of(source.checkpoint)))
        return network


def _is_built(network_class: object) -> bool:
    """Whether `network_class` is a module instance. Those are callable too, so `callable` cannot tell."""
    return not isinstance(network_class, type) and hasattr(network_class, "load_state_dict")
