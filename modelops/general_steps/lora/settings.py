"""Reading adapter_config.json: the settings that affect a merge, and those that make one impossible."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError

from modelops.base.errors import InputError, listed
from modelops.checkpoint.known_classes import TASK_HEADS
from modelops.general_steps.patterns import compiled

T = TypeVar("T")

_NO_EFFECT = frozenset(
    [
        "peft_type",
        "peft_version",
        "revision",
        "inference_mode",
        "lora_dropout",
        "bias",
        "init_lora_weights",
        "eva_config",
        "runtime_config",
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "megatron_core",
        "qalora_group_size",
    ]
)
_LEAVES_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
_REWRITES_THE_BASE = ("pissa", "olora", "corda", "loftq", "astra", "lora_ga")
_UNMERGEABLE = {
    "target_parameters": "it adapts parameters instead of layers",
    "layer_replication": "it repeats layers, which makes another architecture",
    "alora_invocation_tokens": "an activated LoRA acts only after certain tokens, so no weight can hold it",
    "arrow_config": "Arrow chooses among adapters for each token, so no weight can hold it",
    "use_qalora": "QA-LoRA pools its input for a quantised base",
    "use_bdlora": "its factors are block-diagonal",
}


def _whole_name(pattern: str) -> str:
    """Extend a pattern to match as in PEFT: against a module's whole path, or everything after one of its dots."""
    return compiled(rf"(.*\.)?({pattern})$").pattern


_Pattern = Annotated[str, AfterValidator(_whole_name)]


class Settings(BaseModel):
    """The fields that decide the merge, with PEFT's defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[_Pattern, NonNegativeInt] = {}
    alpha_pattern: dict[_Pattern, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    fan_in_fan_out: bool = False
    modules_to_save: list[str] = []
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = []
    ensure_weight_tying: bool = False
    task_type: str = ""
    auto_mapping: dict[str, Any] = {}
    base_model_name_or_path: str = ""

    def rank_of(self, module: str) -> int:
        return _looked_up(self.rank_pattern, module, self.r)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return _looked_up(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def saved_modules(self) -> list[str]:
        return [*self.modules_to_save, *TASK_HEADS.get(self.task_type, ())]

    def saves(self, key: str) -> bool:
        """Whether the tensor `key` is in one of the `modules_to_save`, of which the adapter trained a full copy."""
        return any(f"{name}." in key for name in self.saved_modules)

    def tokens_of(self, module: str) -> list[int] | None:
        """The rows that were trained, or None if they are listed for other modules only."""
        if isinstance(indices := self.trainable_token_indices, list):
            return indices or None
        return next((rows for name, rows in indices.items() if f".{module}".endswith(f".{name}")), None)


def _looked_up(patterns: Mapping[str, T], module: str, default: T) -> T:
    return next((value for pattern, value in patterns.items() if re.match(pattern, module)), default)


def parse_settings(config: Any, name: str) -> Settings:
    """Validate an adapter's config. Raises `InputError` if it is malformed, or of a kind that would merge wrongly."""
    if not isinstance(config, dict):
        raise InputError(f"{name} does not hold a JSON object.", "save the adapter again with PEFT.")
    if (kind := config.get("peft_type")) != "LORA":
        raise InputError(
            f"{name} has the peft_type {kind}, and only LORA can be merged.",
            "if PEFT's merge_and_unload can merge it, import that result.",
        )
    if reasons := list(_obstacles(config)):
        raise InputError(
            listed(f"the adapter cannot be merged, going by {name}", reasons),
            "if PEFT's merge_and_unload can merge it, import that result.",
        )
    try:
        return Settings.model_validate({key: value for key, value in config.items() if value is not None})
    except ValidationError as error:
        problems = [f"{item['loc'][0]}: {item['msg'].removeprefix('Value error, ')}." for item in error.errors()]
        raise InputError(listed(f"{name} is not valid", problems), "save the adapter again with PEFT.") from None


def _obstacles(config: Mapping[str, Any]) -> Iterator[str]:
    if isinstance(start := config.get("init_lora_weights"), str):
        if start.lower().startswith(_REWRITES_THE_BASE):
            yield f"init_lora_weights is {start}, which rewrote the base's weights before the adapter was trained."
        elif start.lower() not in _LEAVES_THE_BASE:
            yield f"init_lora_weights is {start}, which modelops does not know, and which may have rewritten the base."
    for key, value in config.items():
        if value and key not in _NO_EFFECT and key not in Settings.model_fields:
            yield f"{key} is set: {_UNMERGEABLE.get(key, 'modelops does not know what that does to a merge')}."
