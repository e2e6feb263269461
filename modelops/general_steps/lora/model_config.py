"""Keeping a transformers model consistent after a merge: its config, and the tensors that the config calls for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modelops.base.text import some
from modelops.checkpoint.config import Config, class_name, is_for_transformers, label_count, setting
from modelops.checkpoint.findings import Check, Finding, Note, warning
from modelops.checkpoint.known_classes import (
    CLASS_NAME,
    LABELS,
    LANGUAGE_HEAD,
    LOGITS_BIAS,
    POOLER,
    SCALED_IF_TIED,
    TASK_CLASSES,
    TASK_HEAD,
)
from modelops.checkpoint.library import EXTRA
from modelops.checkpoint.ties import TIE_FLAG, is_head
from modelops.general_steps.lora.merge import Merge
from modelops.general_steps.lora.settings import Settings
from modelops.tensors.tensor import Tensor


class Model:
    """The tensors that a merge gave, with the base's config updated to match them.

    Attributes:
        problems: The changes that the config could not be updated to describe.
    """

    def __init__(self, merge: Merge, config: Config, settings: Settings, architecture: str | None) -> None:
        self.tensors, self.config = merge.tensors(), dict(config)
        self.problems: list[str] = []
        self.findings: list[Finding] = []
        self._merge, before = merge, merge.before
        resized = [key for key, old in before.items() if self.tensors[key].shape != old.shape]
        added = [key for key in self.tensors if key not in before]
        words = merge.vocabulary.names

        self.has_new_vocabulary = any(key in words for key in resized)
        self._resize_vocabulary([key for key in resized if key in words])
        if merge.is_untied or any(map(is_head, added)):
            self._untie([key for key in added if key in words or is_head(key)])
        if new := [key for key in added if key not in words]:
            self.findings.append(warning(f"The adapter adds tensors that the base does not have: {some(new)}."))
        if config:
            self._relabel([key for key in (*resized, *added) if LABELS.fullmatch(key)])
            self._rename_class(settings, new, architecture)
            self.problems += [
                f"{key} becomes {self.tensors[key]!r}, and modelops does not know which setting gives its size."
                for key in resized
                if key not in words and not LABELS.fullmatch(key)
            ]

    def _resize_vocabulary(self, keys: list[str]) -> None:
        if not keys:
            return
        old, new = self._merge.before[keys[0]].shape[0], self.tensors[keys[0]].shape[0]
        self.problems += [
            f"{key} has {self.tensors[key].shape[0]:,} rows, but the adapter gives {keys[0]} {new:,}."
            for key in self._merge.vocabulary.names
            if key in self.tensors and self.tensors[key].shape[0] != new
        ]
        if (bias := self.tensors.get(LOGITS_BIAS)) and bias.shape == (1, old):
            self.tensors[LOGITS_BIAS] = _padded(bias, new)
        resized = _with_size(self.config, old, new)
        if self.config and resized == self.config:
            self.problems.append(f"{keys[0]} gets {new:,} rows, but no vocab_size in the config has its {old:,}.")
        self.config = resized
        self.findings.append(Note(f"The vocabulary goes from {old:,} to {new:,} tokens."))

    def _untie(self, written: list[str]) -> None:
        text = (
            f"The adapter unties the embedding from the head{f', so the result adds {some(written)}' * bool(written)}."
        )
        if self.config.get("model_type") in SCALED_IF_TIED and setting(self.config, TIE_FLAG, True):
            text += (
                f" {TIE_FLAG} stays true, because this model also scales its outputs by it. transformers 5 leaves"
                " unequal tensors untied, but transformers 4 would tie them again."
            )
            self.findings.append(warning(text))
        elif not self.config:
            hint = "A model that still ties them would load one over the other. Add --with config.json."
            self.findings.append(Check.of("the config follows the ties", [text], id="ties", hint=hint))
        elif setting(self.config, TIE_FLAG, True):
            self.config[TIE_FLAG] = False
            if isinstance(nested := self.config.get("text_config"), dict):
                self.config["text_config"] = {**nested, TIE_FLAG: False}
            self.findings.append(Note(f"{text} {TIE_FLAG} is now false."))

    def _relabel(self, keys: list[str]) -> None:
        if not keys or not (shape := self.tensors[keys[0]].shape) or shape[0] == label_count(self.config):
            return
        names = [f"LABEL_{number}" for number in range(shape[0])]
        self.config |= {key: len(names) for key in ("num_labels", "_num_labels") if key in self.config}
        self.config["id2label"] = {str(number): name for number, name in enumerate(names)}
        self.config["label2id"] = {name: number for number, name in enumerate(names)}
        self.findings.append(warning(f"An adapter does not name its labels, so the config has {some(names, 3)}."))

    def _rename_class(self, settings: Settings, head: list[str], architecture: str | None) -> None:
        """Name the class that has the adapter's head. `head` is the keys that the base lacks."""
        old, task = class_name(self.config), TASK_CLASSES.get(settings.task_type)
        is_for_task = task is not None and any(map(settings.saves, self._merge.replaced))
        if not (is_for_transformers(self.config) and (head or is_for_task)):
            return
        family = CLASS_NAME.fullmatch(old or "")
        guess = f"{family[1]}{task}" if family and is_for_task else settings.auto_mapping.get("base_model_class")
        if architecture is None and head and (doubt := self._doubt(guess if guess != old else None, head)):
            hint = f"Let transformers say ({EXTRA}), or name the class with --architecture."
            self.findings.append(Check.of("the result's class is known", [doubt], id="load", hint=hint))
        if (new := architecture or guess) in (None, old):
            return
        self.config["architectures"] = [new]
        text = f"The adapter was trained with another head, so the model's class goes from {old or 'none'} to {new}."
        unused = [key for key in self.tensors if LANGUAGE_HEAD.fullmatch(key) and key not in self._merge.replaced]
        if unused and str(new).endswith(tuple(TASK_CLASSES.values())):
            self.tensors = {key: tensor for key, tensor in self.tensors.items() if key not in unused}
            text += f" The old head is dropped: {some(unused)}."
        self.findings.append(warning(text))

    def _doubt(self, guess: str | None, head: list[str]) -> str | None:
        """Why the tables cannot tell that the class `guess` would load the result."""
        if guess is None:
            return f"the adapter adds {some(head)}, but names no class that has that"
        rows = (setting(self.config, "vocab_size"),)
        unknown = [key for key in head if not TASK_HEAD.fullmatch(key)]
        if unknown := [key for key in unknown if not (is_head(key) and self.tensors[key].shape[:1] == rows)]:
            return f"modelops does not know whether {guess} has {some(unknown)}, and in which shapes"
        is_pooled = str(guess).endswith(TASK_CLASSES["SEQ_CLS"]) and "classifier.weight" in head
        if is_pooled and not any(map(POOLER.fullmatch, self.tensors)):
            return f"{guess} may need a pooler, which neither the base nor the adapter has"
        return None


def _with_size(config: Mapping[str, Any], old: int, new: int) -> dict[str, Any]:
    """Replace the vocabulary size `old` with `new`, also in nested configs such as `text_config`."""
    edited = {key: _with_size(item, old, new) if isinstance(item, dict) else item for key, item in config.items()}
    return edited | {key: new for key in ("vocab_size", "decoder_vocab_size") if config.get(key) == old}


def _padded(bias: Tensor, size: int) -> Tensor:
    """Resize BART's logits bias with zeros, as transformers does. It is a buffer, so no adapter saves it."""
    missing = max(size - bias.shape[1], 0)
    return bias.map(lambda values: np.pad(values[:, :size], ((0, 0), (0, missing))), shape=(1, size))
