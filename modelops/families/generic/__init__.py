"""Steps and a format for checkpoints of any family."""

from modelops.families.generic.cast import cast
from modelops.families.generic.drop import drop_keys
from modelops.families.generic.ema import use_ema
from modelops.families.generic.export import SAFETENSORS
from modelops.families.generic.lora.step import merge_adapter
from modelops.families.generic.mean import average
from modelops.families.generic.rename import rename_keys
from modelops.families.generic.strip import strip_training_state

__all__ = [
    "SAFETENSORS",
    "average",
    "cast",
    "drop_keys",
    "merge_adapter",
    "rename_keys",
    "strip_training_state",
    "use_ema",
]
