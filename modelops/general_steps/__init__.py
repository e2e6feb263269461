"""Steps and a format for checkpoints of any family."""

from modelops.general_steps.as_safetensors import SAFETENSORS
from modelops.general_steps.average import average
from modelops.general_steps.cast import cast
from modelops.general_steps.drop import drop_keys
from modelops.general_steps.edit_config import edit_config
from modelops.general_steps.ema.step import use_ema
from modelops.general_steps.graft import graft
from modelops.general_steps.lora.step import merge_adapter
from modelops.general_steps.remap.step import remap
from modelops.general_steps.rename import rename_keys
from modelops.general_steps.strip import strip_training_state
from modelops.general_steps.weight_norm import fold_weight_norm

__all__ = [
    "SAFETENSORS",
    "average",
    "cast",
    "drop_keys",
    "edit_config",
    "fold_weight_norm",
    "graft",
    "merge_adapter",
    "remap",
    "rename_keys",
    "strip_training_state",
    "use_ema",
]
