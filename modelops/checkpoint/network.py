"""One network of a checkpoint: its weights, its config and its ties, and how its keys match another's."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from modelops.checkpoint.config import Config, Configs
from modelops.checkpoint.places import Place, keys_of, name_of, spellings, words_in
from modelops.checkpoint.ties import find_vocabulary, tied_groups
from modelops.checkpoint.tree import key_text, path_of
from modelops.checkpoint.weights import State, is_array
from modelops.tensors.tensor import Tensor

LIVE_COPY = "online_model."
"""The key prefix under which ema-pytorch keeps a second copy of the plain weights."""
# DistributedDataParallel, torch.compile and EMA wrappers each add a prefix of their own.
_WRAPPERS = re.compile(r"^((module|_orig_mod|ema_model)\.)+")
_TOP_MODULE = re.compile(r"((module|_orig_mod)\.)*[^.]+\.")
_RAW_WORDS = frozenset({"raw", "backup", "original", "online", "current", "collected"})
_NOT_EMA = re.compile(r"\b(no|non|not|without|wo|pre|before) ema\b")
_STATISTICS = ("running_mean", "running_var")


def may_be_trained(key: str, item: Any) -> bool:
    """Whether an entry is anything but a known buffer: running statistics, booleans or integers."""
    is_real = isinstance(item, Tensor) and (item.dtype.is_floating or item.dtype.name.startswith("complex"))
    return is_real and not key.endswith(_STATISTICS)


@dataclass(frozen=True, eq=False)
class Network:
    """A state dict or, with a `prefix`, one of the modules in it."""

    place: Place
    state: State = field(repr=False)
    """The network's entries by key, without the prefix, and without the training state or counters saved among them."""
    prefix: str = ""
    configs: Configs = field(default_factory=lambda: Configs({}, {}), repr=False)

    @property
    def name(self) -> str:
        return path_of(*keys_of(self.place), f"{self.prefix}*") if self.prefix else name_of(self.place)

    @property
    def words(self) -> list[str]:
        return words_in(*keys_of(self.place), self.prefix)

    @property
    def is_named_raw(self) -> bool:
        """Whether its name, such as `non_ema` or `ema/backup`, says that it is not the average."""
        own_words = words_in(*keys_of(self.place)[-1:], self.prefix)
        return not _RAW_WORDS.isdisjoint(own_words) or _NOT_EMA.search(" ".join(self.words)) is not None

    @property
    def is_named_ema(self) -> bool:
        return not {"ema", "emas"}.isdisjoint(self.words) and not self.is_named_raw

    def is_at(self, path: str) -> bool:
        ending = key_text(f"{self.prefix}*") if self.prefix else ""
        return path.strip().strip("/") in {f"{start}/{ending}".strip("/") for start in spellings(self.place)}

    @cached_property
    def config(self) -> Config:
        return self.configs.of(name_of(self.place))[1]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {key: item for key, item in self.state.items() if isinstance(item, Tensor)}

    @cached_property
    def trainable(self) -> list[str]:
        """The keys that `parameters()` may have given an optimizer, in order: no known buffer, and no second name."""
        first: dict[object, str] = {}
        for key, tensor in self.tensors.items():
            if may_be_trained(key, tensor):
                first.setdefault(tensor.data, key)
        return list(first.values())

    @cached_property
    def modules(self) -> list["Network"]:
        states: dict[str, dict[str, object]] = {}
        for key, item in self.state.items():
            if found := _TOP_MODULE.match(key):
                states.setdefault(found[0], {})[key[found.end() :]] = item
        return [Network(self.place, state, prefix) for prefix, state in states.items()]

    def without(self, module: "Network") -> "Network":
        return replace(self, state={key: item for key, item in self.state.items() if not key.startswith(module.prefix)})

    def ties(self, wanted: Collection[str]) -> list[list[str]]:
        """The groups of names, stored or omitted, that are one weight once loaded and include a `wanted` name."""
        if not wanted:
            return []
        return tied_groups(self.tensors, self.config, find_vocabulary(self.tensors, self.config, wanted), set(wanted))

    def twins_in(self, copy: "Network") -> dict[str, str]:
        """Map each of its keys to the key that the tensor has in `copy`, such as an EMA, where there is one."""
        offered, unwrapped = copy._spellings
        keys = {}
        for key in self.tensors:
            bare = _WRAPPERS.sub("", key)
            # Latent diffusion keeps its averages as buffers, whose names may have no dots.
            if (twin := offered.get(key, unwrapped.get(bare, unwrapped.get(bare.replace(".", ""))))) is not None:
                keys[key] = twin
        return keys

    @cached_property
    def arrays(self) -> list[str]:
        """The keys of its tensors, apart from counters and a live copy of the plain weights."""
        return [key for key, item in self.state.items() if is_array(item) and not key.startswith(LIVE_COPY)]

    @cached_property
    def _spellings(self) -> tuple[dict[str, str], dict[str, str]]:
        offered = {key: key for key in self.tensors if not key.startswith(LIVE_COPY)}
        return offered, {_WRAPPERS.sub("", key): key for key in offered}


@dataclass(frozen=True)
class Copy:
    """A second set of a network's weights, such as its EMA, held against that network."""

    plain: Network
    ema: Network

    @cached_property
    def keys(self) -> dict[str, str]:
        """The copy's key for each key of `plain` that has one."""
        return self.plain.twins_in(self.ema)

    @cached_property
    def whole_keys(self) -> dict[str, str]:
        """The `keys` as the two state dicts have them, with the prefixes of the modules."""
        return {self.plain.prefix + key: self.ema.prefix + twin for key, twin in self.keys.items()}

    @cached_property
    def twins(self) -> dict[str, Tensor]:
        """The copy's tensors, by the keys of `plain`."""
        return {key: self.ema.tensors[twin] for key, twin in self.keys.items()}

    @cached_property
    def unused(self) -> list[str]:
        """The copy's keys that match no plain tensor, apart from counters."""
        used = set(self.keys.values())
        return [key for key in self.ema.arrays if key not in used]

    @property
    def lacking(self) -> list[str]:
        """The keys of `plain` that may be parameters, and that the copy does not have under any of their names."""
        averaged = {self.plain.tensors[key].data for key in self.keys}
        return [key for key in self.plain.trainable if self.plain.tensors[key].data not in averaged]

    @property
    def misshapen(self) -> list[str]:
        return [
            f"{key} is {twin!r}, not {self.plain.state[key]!r}"
            for key, twin in self.twins.items()
            if twin.shape != self.plain.state[key].shape
        ]

    @property
    def shares_most_keys(self) -> bool:
        """A few shared keys are no proof that two networks are one: a generator and a discriminator have those."""
        return bool(self.keys) and 2 * len(self.unused) <= len(self.ema.arrays)


@dataclass(frozen=True)
class Alignment:
    """One network's weights under another's keys. Either file may omit a tied name that the other has."""

    state: Mapping[str, Any]
    """The given entries, plus the tied names that only the model has, less those in `omitted`."""
    omitted: Mapping[str, str]
    """The given keys that the model leaves out, each with the key that it is tied to."""
    untied: list[list[str]]
    """The groups of names that are tied in the model, but are given different values."""

    @classmethod
    def of(cls, given: Network, model: Network) -> "Alignment":
        if not given.config:
            given = replace(given, place=model.place, configs=model.configs)
        omitted: dict[str, str] = {}
        for group in given.ties([key for key in given.tensors if key not in model.state]):
            if kept := [name for name in group if name in model.tensors]:
                omitted |= {name: kept[0] for name in group if name in given.state and name not in model.state}
        state, untied = {key: item for key, item in given.state.items() if key not in omitted}, []
        last = {tensor.data: key for key, tensor in model.tensors.items()}
        doubtful = [key for key, tensor in model.tensors.items() if key not in given.state or last[tensor.data] != key]
        for group in model.ties(doubtful):
            if stored := [name for name in group if name in given.tensors]:
                first = given.tensors[stored[0]]
                if all(given.tensors[name].equals(first) for name in stored):
                    names = [name for name in group if name in model.state]
                    state |= {name: replace(given.tensors.get(name, first), data=first.data) for name in names}
                else:
                    untied.append(stored)
        return cls(state, omitted, untied)
