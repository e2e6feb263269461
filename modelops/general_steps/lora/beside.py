"""What was saved beside an adapter. The model was trained with it, so it is taken, or else it fails a check."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from modelops.base import limits
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import Config, parse_json
from modelops.checkpoint.known_classes import TOKENIZER_FILE, is_vocabulary
from modelops.checkpoint.network import Network
from modelops.formats.containers.folders.folder import may_be_weights
from modelops.tensors.data import Data
from modelops.tensors.tensor import Tensor

_SETTINGS = re.compile(r"(generation|(video_)?(pre)?processor)_config\.json")
_MODULES = "modules.json"
_SENTENCES = re.compile(r"(modules|sentence_\w+_config|config_sentence_transformers|\d+_\w+/config)\.json")
_TAKEN = re.compile(r"id2label|label2id|problem_type|\w+_token_id")
_INCIDENTAL = re.compile(
    r"_.*|(torch_)?dtype|transformers_version|use_cache|architectures|tie_word_embeddings|.*dropout.*"
)
"""Settings in a model's config that do not decide its outputs, or that the merge works out."""


@dataclass(frozen=True)
class Beside:
    """The other files of an adapter's folder, held against the base's."""

    base: Checkpoint
    adapter: Checkpoint
    home: str
    """The folder of the adapter's config."""
    folder: str
    """The folder of the base's config."""

    @cached_property
    def taken(self) -> dict[str, Data]:
        """The files that the result gets, by their paths in it. A base that is no folder has no place for any."""
        files = _inside(self.adapter, self.home)
        has_modules = posixpath.join(self.folder, _MODULES) in self.base.carried
        settings = [name for name in files if _SETTINGS.fullmatch(name) or (has_modules and _SENTENCES.fullmatch(name))]
        found = {posixpath.join(self.folder, name): files[name] for name in settings}
        tokenizer = _tokenizer(self.adapter, _tokenizer_folders(self.adapter, self.home)[0])
        folders = _tokenizer_folders(self.base, self.folder)
        # A tokenizer that was given with --with wins. It is at the top of the folder already.
        if _has_vocabulary(given := self.base.sidecars):
            tokenizer = {name: _as_data(given[name]) for name in filter(TOKENIZER_FILE.fullmatch, given)}
            folders = list(filter(None, folders))
        found |= {posixpath.join(folder, name): data for folder in folders for name, data in tokenizer.items()}
        return {path: data for path, data in found.items() if self.base.configs and path not in self.base.sidecars}

    @property
    def dropped(self) -> list[str]:
        """The base's tokenizer, if the adapter brings a whole one. A file left over would be read with the new ones."""
        return self._old_tokenizer if _has_vocabulary(self.taken) else []

    @property
    def _old_tokenizer(self) -> list[str]:
        folders = _tokenizer_folders(self.base, self.folder)
        return [posixpath.join(folder, name) for folder in folders for name in _tokenizer(self.base, folder)]

    @property
    def gives_tokenizer(self) -> bool:
        return _has_vocabulary([*self.taken, *self.base.sidecars])

    @property
    def leaves_old_tokenizer(self) -> bool:
        return _has_vocabulary(self._old_tokenizer) and not self.gives_tokenizer

    def put_into(self, result: Checkpoint) -> Checkpoint:
        dropped = self.dropped
        kept = {path: data for path, data in result.carried.items() if path not in dropped}
        return replace(result, carried=kept | self.taken)

    @cached_property
    def config(self) -> Config:
        """The trained model's config.json, which some scripts save with the adapter."""
        data = _inside(self.adapter, self.home).get("config.json")
        if data is None or data.size > limits.MAX_SIDECAR_BYTES:
            return {}
        found = parse_json(b"".join(map(bytes, data.chunks())), "the config.json beside the adapter")
        return found if isinstance(found, dict) else {}

    def with_settings(self, config: Config) -> dict[str, Any]:
        """`config`, with the labels and special tokens that the model was trained with."""
        return {**config, **{key: item for key, item in self.config.items() if config and _TAKEN.fullmatch(key)}}

    def unused(self, config: Config) -> Iterator[str]:
        """Describe what was trained or set, and would be missing from a result that has this `config`."""
        files, ours = _inside(self.adapter, self.home), self.base.anatomy.networks
        yield from (f"{name} may hold trained weights" for name in files if may_be_weights(name))
        adapters = self.adapter.anatomy.configs.named("adapter_config.json").values()
        theirs = self.adapter.anatomy.networks
        for place, network in theirs.items() if len(theirs) > 1 else ():
            if network.name not in adapters and not (place in ours and _is_same(network, ours[place])):
                yield f"{network.name} has weights that are not the base's"
        has_modules = posixpath.join(self.folder, _MODULES) in self.base.carried
        if _MODULES in files and (not has_modules or len(ours) > len(theirs)):
            yield f"{_MODULES} lists sentence-transformers' pooling and other modules, which are not the base's"
        for key, value in self.config.items():
            if not (isinstance(value, dict) or _INCIDENTAL.fullmatch(key)) and config.get(key, value) != value:
                yield f"config.json has {key} = {value!r}, not {config[key]!r}"


def _has_vocabulary(paths: Iterable[str]) -> bool:
    return any(map(is_vocabulary, paths))


def _is_same(one: Network, other: Network) -> bool:
    tensors = other.tensors
    return one.tensors.keys() == tensors.keys() and all(item.equals(tensors[key]) for key, item in one.tensors.items())


def _inside(checkpoint: Checkpoint, folder: str) -> dict[str, Data]:
    start = posixpath.join(folder, "")
    return {path.removeprefix(start): data for path, data in checkpoint.carried.items() if path.startswith(start)}


def _tokenizer_folders(checkpoint: Checkpoint, usual: str) -> list[str]:
    """Where the tokenizer is. A pipeline keeps it apart from the weights, and an MLflow model may have it twice."""
    found = {posixpath.dirname(path) for path in checkpoint.carried if is_vocabulary(path)}
    return sorted(found if len(found) == 1 else found & {usual, "components/tokenizer"}) or [usual]


def _tokenizer(checkpoint: Checkpoint, folder: str) -> dict[str, Data]:
    return {name: data for name, data in _inside(checkpoint, folder).items() if TOKENIZER_FILE.fullmatch(name)}


def _as_data(content: bytes) -> Data:
    return Tensor.from_numpy(np.frombuffer(content, np.uint8)).data
