"""Keeping a transformers model consistent after a merge: its config, and the tensors that the config calls for."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from modelops.base.text import some
from modelops.checkpoint.config import Config, label_count, setting
from modelops.checkpoint.findings import Finding, Note, warning
from modelops.checkpoint.ties import SCALED_IF_TIED, TIE_FLAG, is_head
from modelops.general_steps.lora.merge import Merge
from modelops.general_steps.lora.settings import Settings
from modelops.tensors.tensor import Tensor

_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_CLASS_NAME = re.compile(r"(\w+?)(For[A-Z]\w*|LMHeadModel|Model)")
_LABELS = re.compile(r"(.*\.)?(classifier|score|classification_head)(\.out_proj)?\.(weight|bias)")
_LANGUAGE_HEAD = re.compile(r"(lm_head|cls|embed_out|predictions|vocab_\w+|generator_\w+)\..*|final_logits_bias")
_LOGITS_BIAS = "final_logits_bias"


class Model:
    """The tensors that a merge gave, with the base's config updated to match them.

    Attributes:
        problems: The changes that the config could not be updated to describe.
    """

    def __init__(self, merge: Merge, config: Config, settings: Settings) -> None:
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
            self._relabel([key for key in (*resized, *added) if _LABELS.fullmatch(key)])
            self._rename_class(settings, has_new_head=bool(new))
            self.problems += [
                f"{key} becomes {self.tensors[key]!r}, and modelops does not know which setting gives its size."
                for key in resized
                if key not in words and not _LABELS.fullmatch(key)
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
        if (bias := self.tensors.get(_LOGITS_BIAS)) and bias.shape == (1, old):
            self.tensors[_LOGITS_BIAS] = _padded(bias, new)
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
            self.findings.append(warning(f"{text} Load it with {TIE_FLAG} set to false."))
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

    def _rename_class(self, settings: Settings, *, has_new_head: bool) -> None:
        listed = self.config.get("architectures")
        old = _CLASS_NAME.fullmatch(str(listed[0])) if isinstance(listed, list) and listed else None
        if old and settings.task_type in _CLASSES and any(map(settings.saves, self._merge.replaced)):
            new = old[1] + _CLASSES[settings.task_type]
        else:
            new = settings.auto_mapping.get("base_model_class") if has_new_head else None
        if old is None or new in (None, old[0]):
            return
        self.config["architectures"] = [new]
        text = f"The adapter was trained with another head, so the model's class goes from {old[0]} to {new}."
        unused = [key for key in self.tensors if _LANGUAGE_HEAD.fullmatch(key) and key not in self._merge.replaced]
        if unused and str(new).endswith(tuple(_CLASSES.values())):
            self.tensors = {key: tensor for key, tensor in self.tensors.items() if key not in unused}
            text += f" The old head is dropped: {some(unused)}."
        self.findings.append(warning(text))


def _with_size(config: Mapping[str, Any], old: int, new: int) -> dict[str, Any]:
    """Replace the vocabulary size `old` with `new`, also in nested configs such as `text_config`."""
    edited = {key: _with_size(item, old, new) if isinstance(item, dict) else item for key, item in config.items()}
    return edited | {key: new for key in ("vocab_size", "decoder_vocab_size") if config.get(key) == old}


def _padded(bias: Tensor, size: int) -> Tensor:
    """Resize BART's logits bias with zeros, as transformers does. It is a buffer, so no adapter saves it."""
    missing = max(size - bias.shape[1], 0)
    return bias.map(lambda values: np.pad(values[:, :size], ((0, 0), (0, missing))), shape=(1, size))
