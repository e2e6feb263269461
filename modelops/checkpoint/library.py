"""Asking transformers what a class expects, by building it on the meta device. No other module imports it.

Only `outputs` reads tensors. No code from a model's folder or from the Hub is run. Some of what is used here is not
public, so the extra `hf` bounds the version.
"""

import copy
import json
import logging
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from modelops.base.text import some
from modelops.checkpoint.config import Config, class_name, nested
from modelops.tensors.dtypes import Array
from modelops.tensors.tensor import Tensor

EXTRA = "pip install 'modelops[hf]'"
_TASKS = {
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
    "CAUSAL_LM": "CAUSAL_LM",
    "SEQ_2_SEQ_LM": "SEQ_TO_SEQ_CAUSAL_LM",
}
"""PEFT's task types, as transformers' auto classes call them."""
PIPELINES = {
    "text-classification": "MODEL_FOR_SEQUENCE_CLASSIFICATION",
    "zero-shot-classification": "MODEL_FOR_SEQUENCE_CLASSIFICATION",
    "token-classification": "MODEL_FOR_TOKEN_CLASSIFICATION",
    "text-generation": "MODEL_FOR_CAUSAL_LM",
    "fill-mask": "MODEL_FOR_MASKED_LM",
    "feature-extraction": "MODEL",
}
"""The text pipelines that MLflow serves, each with transformers' table of the classes that it runs."""
_MAX_LAYERS = 10_000
_one_at_a_time = threading.RLock()


class CannotAskError(Exception):
    """The library gives no answer. The message says why."""


@dataclass(frozen=True)
class Loading:
    """What `from_pretrained` would make of some weights. Names are those in memory, and keys those on disk."""

    model_class: str
    prefix: str
    """The prefix under which a class with a head keeps its other weights, such as `bert.`."""
    expected: Collection[str]
    keys: Mapping[str, str]
    """The key that each name is loaded from as it is."""
    converted: Mapping[str, Collection[str]]
    """The keys that each other name is computed from, as by stacking or splitting them."""
    transposed: Collection[str]
    """The names of the weights that have a row for each input, as in GPT-2's `Conv1D`."""
    tied: Mapping[str, str]
    """The name that each dependent name is tied to."""
    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]

    @property
    def problems(self) -> list[str]:
        return [*self.mismatched, *(f"{name} is missing" for name in self.missing)]


def is_installed(library: str) -> bool:
    try:
        return find_spec(library) is not None
    except (ImportError, ValueError):
        return False


def loading(config: Config, tensors: Mapping[str, Tensor], as_class: str | None = None) -> Loading:
    """Hold `tensors` against the config's class, or against `as_class`. Raises `CannotAskError`."""
    with _asking(config, as_class) as model:
        from transformers.pytorch_utils import Conv1D

        expected = model.state_dict()
        shapes, keys, converted = _loaded(model, expected, tensors)
        tied = model.all_tied_weights_keys
        filled = {tied.get(name, name) for name in shapes}
        report = SimpleNamespace(
            missing_keys={name for name in expected if tied.get(name, name) not in filled},
            unexpected_keys=shapes.keys() - expected.keys(),
        )
        model._adjust_missing_and_unexpected_keys(report)
        mismatched = [
            f"{keys.get(name, name)} is {'in parts that do not fit' if shape is None else list(shape)}, "
            f"not {list(expected[name].shape)}"
            for name, shape in shapes.items()
            if name in expected and shape != expected[name].shape
        ]
        return Loading(
            type(model).__name__,
            f"{model.base_model_prefix}.",
            set(expected),
            keys,
            converted,
            {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Conv1D)},
            dict(tied),
            sorted(report.missing_keys),
            sorted(report.unexpected_keys),
            mismatched,
        )


def class_for_task(config: Config, task: str) -> str | None:
    """The class that the auto class for a PEFT task type would choose. Raises `CannotAskError`."""
    with _asking(config):
        auto = import_module("transformers.models.auto.modeling_auto")
        found = getattr(auto, f"MODEL_FOR_{_TASKS.get(task)}_MAPPING_NAMES", {}).get(config.get("model_type"))
        return found if isinstance(found, str) else None


def pipelines_of(config: Config) -> list[str]:
    """Those of `PIPELINES` that run the config's class. Raises `CannotAskError`."""
    with _asking(config) as model:
        auto, name = import_module("transformers.models.auto.modeling_auto"), type(model).__name__
        tables = {task: getattr(auto, f"{table}_MAPPING_NAMES").values() for task, table in PIPELINES.items()}
        return [task for task, names in tables.items() if name in names and model.main_input_name == "input_ids"]


def require_tokenizer(folder: Path) -> None:
    """Raise `CannotAskError` unless the folder has a tokenizer that transformers loads with its own code."""
    with _guarded("transformers"):
        auto = import_module("transformers.models.auto.tokenization_auto")
        if auto.get_tokenizer_config(folder, local_files_only=True).get("auto_map"):
            raise CannotAskError("its tokenizer is remote code, which modelops never runs")
        tokenizer = auto.AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        # Without its files, transformers makes a tokenizer that knows no word.
        names = tokenizer.vocab_files_names.values()
        if names and not any((folder / name).exists() for name in (*names, "tokenizer.json")):
            raise CannotAskError("it has no tokenizer. Give the files of one with --with")


def outputs(config: Config, tensors: Mapping[str, Tensor], tokens: Sequence[Sequence[int]]) -> Array:
    """Load the model as `from_pretrained` would, and run it on each sequence. Raises `CannotAskError`.

    Returns all of its logits in one flat array or, if it has no head, its last states.
    """
    with _asking(config) as empty:
        if empty.main_input_name != "input_ids":
            raise CannotAskError(f"{type(empty).__name__} takes {empty.main_input_name}, and not token ids")
    if problems := loading(config, tensors).problems:
        raise CannotAskError(f"{type(empty).__name__} does not load it ({some(problems, 2)})")
    import torch

    state = {key: torch.from_numpy(item.numpy()).to(getattr(torch, item.dtype.name)) for key, item in tensors.items()}
    with _guarded("transformers"), torch.no_grad(), ExitStack() as stack:
        bars = import_module("transformers.utils.logging")
        stack.callback(bars.set_tqdm_hook, bars.set_tqdm_hook(lambda _, args, __: bars.EmptyTqdm(*args)))
        model = type(empty).from_pretrained(
            None, config=copy.deepcopy(empty.config), state_dict=state, dtype="auto", attn_implementation="eager"
        )
        inputs = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
        found: list[torch.Tensor] = []
        for sequence in tokens:
            output = model(**dict.fromkeys(inputs, torch.tensor([sequence])), return_dict=True)
            arrays = {name: item for name, item in output.items() if isinstance(item, torch.Tensor)}
            found += [item for name, item in arrays.items() if "logits" in name] or arrays.values()
        return torch.cat([item.double().flatten() for item in found]).numpy()


def kept_in_float32(config: Config, tensors: Mapping[str, Tensor], dtype: str) -> list[str]:
    """The keys that the config's class keeps in float32 when it is loaded as `dtype`. Raises `CannotAskError`."""
    if "_diffusers_version" in config and is_installed("diffusers"):
        with _guarded("diffusers"):
            modules = getattr(import_module("diffusers"), config["_class_name"])._keep_in_fp32_modules or ()
            return [key for key in tensors if set(key.split(".")).intersection(modules)]
    with _asking(config) as model:
        import torch

        patterns = [glob.replace("*", ".*") for glob in model._get_dtype_plan(getattr(torch, dtype))]
        if not patterns:
            return []
        found = loading(config, tensors)
        sources = {**{name: [key] for name, key in found.keys.items()}, **found.converted}
        return [key for name, keys in sources.items() if re.search("|".join(patterns), name) for key in keys]


@contextmanager
def _asking(config: Config, as_class: str | None = None) -> Iterator[Any]:
    """Yield the model on the meta device. What rules that out is found before the library is imported."""
    settings = [item for part in nested(config) for item in part.items() if item[1]]
    if not (name := as_class or class_name(config)):
        raise CannotAskError("the config names no class under `architectures`")
    if any(key == "auto_map" for key, _ in settings):
        raise CannotAskError(f"{name} is remote code, which modelops never runs")
    if config.get("quantization_config"):
        raise CannotAskError("the model is quantised, so its keys depend on the quantiser")
    if any(part.get("backbone") and not part.get("backbone_config") for part in nested(config)):
        raise CannotAskError("transformers would look the model's backbone up on the Hub")
    if any(re.search("layers?$", key) and isinstance(value, int) and value > _MAX_LAYERS for key, value in settings):
        raise CannotAskError(f"the config has more than {_MAX_LAYERS:,} layers")
    if not is_installed("transformers"):
        raise CannotAskError("transformers is not installed")
    with _guarded("transformers"):
        yield _built(name, json.dumps(config))


@contextmanager
def _guarded(library: str) -> Iterator[None]:
    """Turn any failure of the library into `CannotAskError`, and keep its remarks about the config out of the log."""
    with _one_at_a_time:
        try:
            import_module(library)
            with quiet(library):
                yield
        except CannotAskError:
            raise
        except Exception as error:
            raise CannotAskError(
                f"{library} failed: {type(error).__name__}: {' '.join(str(error).split()):.300}"
            ) from error


@contextmanager
def quiet(library: str) -> Iterator[None]:
    """Keep the remarks of a library that has been imported out of the log."""
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@lru_cache(maxsize=4)
def _built(name: str, config_text: str) -> Any:
    import transformers

    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise CannotAskError(f"transformers {transformers.__version__} has no model class {name}")
    import torch

    # Such a setting can name a kernel on the Hub, which would be fetched and run. None of them changes a weight.
    settings = json.loads(
        config_text, object_hook=lambda part: {k: part[k] for k in part if "_implementation" not in k}
    )
    config_class: Any = kind.config_class
    with torch.device("meta"):
        return kind(config_class.from_dict(settings, attn_implementation="eager"))


def _loaded(
    model: Any, expected: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, tuple[int, ...] | None], dict[str, str], dict[str, list[str]]]:
    """Rename and convert as the loader does. Returns each name's shape, with `Loading.keys` and `Loading.converted`."""
    import torch

    core = import_module("transformers.core_model_loading")
    transforms = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, core.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    shapes: dict[str, tuple[int, ...] | None] = {}
    keys, converted, pending, parts = {}, {}, {}, dict[str, list[str]]()
    for key in sorted(tensors, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        if pattern is None or name not in expected:
            shapes[name], keys[name] = tensors[key].shape, key
            continue
        if name not in pending:
            pending[name] = copy.deepcopy(by_pattern[pattern])
        pending[name].add_tensor(name, key, pattern, torch.empty(tensors[key].shape, device="meta"))
        parts.setdefault(name, []).append(key)
    for first, converter in pending.items():
        try:
            made = converter.convert(first, model=model, config=model.config)
        except (RuntimeError, ValueError, KeyError, IndexError):
            made = {first: None}
        for name, value in made.items():
            tensor = value[0] if isinstance(value, list) else value
            shapes[name], converted[name] = None if tensor is None else tuple(tensor.shape), parts[first]
    return shapes, keys, converted
