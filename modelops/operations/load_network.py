"""`modelops.load_network`: a checkpoint as a `torch.nn.Module`."""

import os
from collections.abc import Iterable
from typing import Any

from modelops.core.ledger import Contents
from modelops.pipeline.behaviour import runnable
from modelops.pipeline.integrity import require_intact, source_problems
from modelops.pipeline.resolve import RefLike
from modelops.pipeline.sidecars import read_given
from modelops.pipeline.source import open_source
from modelops.registry.store import Store


def load_network(
    ref: RefLike,
    part: str | None = None,
    *,
    sidecars: Iterable[str | os.PathLike[str]] = (),
    file: str | None = None,
    tracking_uri: str | None = None,
) -> Any:
    """The network of a checkpoint, with its weights loaded, on the CPU and in eval mode.

    `part` names the weights: `G_ema` (the default), `G` or `D` for StyleGAN, and `state_dict` (the default) or
    `ema_state_dict` for Jasper. `sidecars` are files such as a config, as for `--with`. A checkpoint in an older
    layout is converted in memory.
    """
    given = read_given(sidecars)
    with open_source(Store.at(tracking_uri), ref, file, drop_unknown=True) as source:
        checkpoint, runtime = runnable(source.checkpoint.with_sidecars({**source.lent_sidecars, **given}))
        network = runtime.load_network(checkpoint, part)
        if source.origin.recorded_digest:
            require_intact(source.origin, source_problems(source, Contents.of(source.checkpoint)))
        return network
