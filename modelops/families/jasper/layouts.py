"""Jasper's two layouts."""

from modelops.checkpoint.checkpoint import Checkpoint, Layout
from modelops.families.jasper.checks import check_v1, check_v2, describe
from modelops.families.jasper.config import SIDECARS
from modelops.families.jasper.keys import WEIGHTS, is_v1, is_v2
from modelops.families.jasper.runtime import RUNTIME


def _strip(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint.without_entries("optimizer", "amp", "scaler")


V1 = Layout("jasper:v1", is_v1, check_v1, describe, sidecars=SIDECARS, weights=WEIGHTS, strip=_strip)
V2 = Layout("jasper:v2", is_v2, check_v2, describe, sidecars=SIDECARS, weights=WEIGHTS, strip=_strip, runtime=RUNTIME)
