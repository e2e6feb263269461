"""`modelops.load_network`: a checkpoint as a `torch.nn.Module`."""

from typing import Any

from modelops.core.ledger import Contents
from modelops.operations.sources import RefLike, open_source
from modelops.operations.validation import runnable
from modelops.registry.store import Store


def load_network(
    ref: RefLike, part: str | None = None, *, file: str | None = None, tracking_uri: str | None = None
) -> Any:
    """The network of a checkpoint, with its weights loaded, on the CPU and in eval mode.

    `part` names the weights: `G_ema` (the default), `G` or `D` for StyleGAN, and `state_dict` (the default) or
    `ema_state_dict` for Jasper. A checkpoint in an older layout is converted in memory.
    """
    with open_source(Store.at(tracking_uri), ref, file, drop_unknown=True) as source:
        checkpoint, runtime = runnable(source.checkpoint)
        network = runtime.load_network(checkpoint, part)
        if source.recorded_digest:
            source.require_intact(Contents.of(source.checkpoint))
        return network
