"""Matching one set of averaged weights with the plain ones that it stands for."""

import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress

from modelops.base.errors import InputError, listed
from modelops.base.text import some
from modelops.checkpoint.checkpoint import USUAL_WEIGHTS
from modelops.checkpoint.network import Copy, Network
from modelops.checkpoint.places import Place, keys_of, words_in
from modelops.checkpoint.weights import AVERAGE_WORDS, is_array

_VAGUE_WORDS = AVERAGE_WORDS | {*words_in(*USUAL_WEIGHTS), "models", "nets", "states", "helper", "sd"}


class AmbiguousError(InputError):
    """The average fits, but only the user knows which network it belongs to."""


def offer(flag: str, parts: Iterable[Network]) -> str:
    """The flag with each part's name, ready for a shell."""
    return " or ".join(f"{flag} {shlex.quote(part.name)}" for part in list(parts)[:10])


def best_pair(ema: Network, candidates: Sequence[Network]) -> Copy:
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
        paired(namesake or max(candidates, key=lambda part: len(part.twins_in(ema))), ema)  # raises the reason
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


def paired(plain: Network, ema: Network) -> Copy:
    """Pair two parts. Raises `InputError` unless most of the average's tensors match a plain one, all in shape too."""
    pair = Copy(plain, ema)
    if not pair.shares_most_keys:
        raise InputError(
            f"{ema.name} does not have the model's keys: it has {some(ema.state, 3)}, "
            f"and {plain.name} has {some(plain.state, 3)}.",
            "if they are one network, a rename-keys rule that runs first can make them agree.",
        )
    if unlike := pair.misshapen:
        raise InputError(listed(f"{ema.name} does not have the shapes of {plain.name}", unlike, 5))
    return pair


def _fitting(ema: Network, candidates: Sequence[Network]) -> list[Copy]:
    """Pair `ema` with each candidate that fits.

    A state dict and its only module are the same weights, and count once.
    """
    found: dict[tuple[Place, frozenset[str]], Copy] = {}
    for plain in candidates:
        with suppress(InputError):
            pair = paired(plain, ema)
            found.setdefault((plain.place, frozenset(plain.prefix + key for key in pair.twins)), pair)
    return list(found.values())


def _is_namesake(plain: Network, ema: Network) -> bool:
    return plain.words == [word for word in ema.words if word not in AVERAGE_WORDS] and plain.words != []


def _is_named_for_another(pair: Copy) -> bool:
    """Whether the two entries' names refer to different networks, as `G_ema` and `D` do."""
    if pair.ema.prefix or len(keys_of(pair.ema.place)) > 1 or not pair.ema.is_named_ema:
        return False
    ours, theirs = (
        [word for word in part.words if word not in _VAGUE_WORDS and not word.isdecimal()]
        for part in (pair.ema, pair.plain)
    )
    return bool(ours and theirs) and not any(a.startswith(b) or b.startswith(a) for a in ours for b in theirs)
