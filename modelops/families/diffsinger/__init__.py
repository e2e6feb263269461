"""OpenVPI's DiffSinger singing voices: the acoustic and variance models."""

from modelops.families.diffsinger.layouts import ACOUSTIC, VARIANCE
from modelops.families.diffsinger.spk_embed import spk_embed

__all__ = ["ACOUSTIC", "VARIANCE", "spk_embed"]
