"""Matching one set of averaged weights with the plain ones that it stands for."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from modelops.base.errors import InputError, listed
from modelops.base.text import some
from modelops.checkpoint.checkpoint import USUAL_WEIGHTS
from modelops.checkpoint.places import Place, keys_of, name_of, spellings, words_in
from modelops.checkpoint.tree import key_text, path_of
from modelops.checkpoint.weights import AVERAGE_WORDS, State, is_array
from modelops.tensors.tensor import Tensor

# DistributedDataParallel, torch.compile and EMA wrappers each add a prefix of their own.
_WRAPPERS = re.compile(r"^((module|_orig_mod|ema_model)\.)+")
_TOP_MODULE = re.compile(r"((module|_orig_mod)\.)*[^.]+\.")
_LIVE_COPY = "online_model."
"""The key prefix under which ema-pytorch keeps a second copy of the plain weights."""
_RAW_WORDS = frozenset({"raw", "backup", "original", "online", "current", "collected"})
_NOT_EMA = re.compile(r"\b(no|non|not|without|wo|pre|before) ema\b")
_VAGUE_WORDS = AVERAGE_WORDS | {*words_in(*USUAL_WEIGHTS), "models", "nets", "states", "helper", "sd"}


@dataclass(frozen=True, eq=False)
class Part:
    """A state dict or, with a `prefix`, one of the modules in it."""

    place: Place
    state: State
    """The part's entries by key, with the prefix removed."""
    prefix: str = ""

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

    def modules(self) -> list["Part"]:
        states: dict[str, dict[str, object]] = {}
        for key, item in self.state.items():
            if found := _TOP_MODULE.match(key):
                states.setdefault(found[0], {})[key[found.end() :]] = item
        return [Part(self.place, state, prefix) for prefix, state in states.items()]


@dataclass(frozen=True)
class Pair:
    plain: Part
    ema: Part
    twins: Mapping[str, Tensor]
    """The averaged tensors, by the keys of `plain.state`."""
    unused: Sequence[str]
    """The keys of the averaged tensors that match no plain tensor."""


class AmbiguousError(InputError):
    """The average fits, but only the user knows which network it belongs to."""


def offer(flag: str, parts: Iterable[Part]) -> str:
    """The flag with each part's name, ready for a shell."""
    return " or ".join(f"{flag} {shlex.quote(part.name)}" for part in list(parts)[:10])


def best_pair(ema: Part, candidates: Sequence[Part]) -> Pair:
    """Pair `ema` with the one candidate that it averages. Raises `InputError` if none fits, or several may."""
    fitting = _fitting(ema, candidates)
    namesake = next((part for part in candidates if _is_namesake(part, ema)), None)
    if namesake is not None:
        own = [pair for pair in fitting if pair.plain is namesake]
        fitting = own or fitting
        sure = own or [pair for pair in fitting if pair.plain.place == namesake.place and not namesake.prefix]
    else:
        sure = [pair for pair in fitting if not _is_named_for_another(pair)]
    if not fitting:
        paired(namesake or max(candidates, key=lambda part: len(_twin_keys(part, ema))), ema)  # raises the reason
    # An average that has keys which a network lacks is more likely that of another network.
    whole = [pair for pair in fitting if not pair.unused]
    if len(rivals := whole or fitting) > 1:
        raise AmbiguousError(
            f"{ema.name} could be the average of any of {some((pair.plain.name for pair in rivals), 10)}.",
            f"say which with {offer('--plain-entry', (pair.plain for pair in rivals))}.",
        )
    (pair,) = rivals
    covers = all(key in pair.twins for key, item in pair.plain.state.items() if is_array(item))
    if not any(pair is other for other in sure) or not (whole or covers or pair.plain is namesake):
        why = f"it also has {some(pair.unused, 3)}" if pair.unused else "its name points elsewhere"
        raise AmbiguousError(
            f"{ema.name} fits {pair.plain.name}, but may be the average of another network, since {why}.",
            f"if it does belong to {pair.plain.name}, add {offer('--plain-entry', [pair.plain])}.",
        )
    return pair


def paired(plain: Part, ema: Part) -> Pair:
    """Pair two parts. Raises `InputError` unless most of the average's tensors match a plain one, all in shape too."""
    keys = _twin_keys(plain, ema)
    twins, used = {key: ema.state[twin] for key, twin in keys.items()}, set(keys.values())
    arrays = [key for key, item in ema.state.items() if is_array(item) and not key.startswith(_LIVE_COPY)]
    unused = [key for key in arrays if key not in used]
    # A few shared keys are no proof: a generator and a discriminator have those.
    if not twins or 2 * len(unused) > len(arrays):
        raise InputError(
            f"{ema.name} does not have the model's keys: it has {some(ema.state, 3)}, "
            f"and {plain.name} has {some(plain.state, 3)}.",
            "if they are one network, a rename-keys rule that runs first can make them agree.",
        )
    unlike = [
        f"{key} is {twin!r}, not {plain.state[key]!r}"
        for key, twin in twins.items()
        if twin.shape != plain.state[key].shape
    ]
    if unlike:
        raise InputError(listed(f"{ema.name} does not have the shapes of {plain.name}", unlike, 5))
    return Pair(plain, ema, twins, unused)


def _fitting(ema: Part, candidates: Sequence[Part]) -> list[Pair]:
    """Pair `ema` with each candidate that fits.

    A state dict and its only module are the same weights, and count once.
    """
    found: dict[tuple[Place, frozenset[str]], Pair] = {}
    for plain in candidates:
        with suppress(InputError):
            pair = paired(plain, ema)
            found.setdefault((plain.place, frozenset(plain.prefix + key for key in pair.twins)), pair)
    return list(found.values())


def _twin_keys(plain: Part, ema: Part) -> dict[str, str]:
    """Map the key of each plain tensor to the key of its average, where there is one."""
    offered = {
        key: key for key, item in ema.state.items() if isinstance(item, Tensor) and not key.startswith(_LIVE_COPY)
    }
    unwrapped = {_WRAPPERS.sub("", key): key for key in offered}
    keys = {}
    for key, item in plain.state.items():
        bare = _WRAPPERS.sub("", key)
        # Latent diffusion keeps its averages as buffers, whose names may have no dots.
        twin = offered.get(key, unwrapped.get(bare, unwrapped.get(bare.replace(".", ""))))
        if isinstance(item, Tensor) and twin is not None:
            keys[key] = twin
    return keys


def _is_namesake(plain: Part, ema: Part) -> bool:
    return plain.words == [word for word in ema.words if word not in AVERAGE_WORDS] and plain.words != []


def _is_named_for_another(pair: Pair) -> bool:
    """Whether the two entries' names refer to different networks, as `G_ema` and `D` do."""
    if pair.ema.prefix or len(keys_of(pair.ema.place)) > 1 or not pair.ema.is_named_ema:
        return False
    ours, theirs = (
        [word for word in part.words if word not in _VAGUE_WORDS and not word.isdecimal()]
        for part in (pair.ema, pair.plain)
    )
    return bool(ours and theirs) and not any(a.startswith(b) or b.startswith(a) for a in ours for b in theirs)
