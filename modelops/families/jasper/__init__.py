"""NVIDIA's Jasper speech recogniser, in its v1 and v2 code bases."""

from modelops.families.jasper.convert import jasper_v1_to_v2
from modelops.families.jasper.layouts import V1, V2

__all__ = ["V1", "V2", "jasper_v1_to_v2"]
