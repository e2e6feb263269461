"""Where in a checkpoint an adapter belongs: in which state dict, and under which prefix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from modelops.checkpoint.known_classes import OTHER_NAMES
from modelops.checkpoint.places import Place, name_of
from modelops.checkpoint.weights import State


@dataclass(frozen=True)
class Placement:
    """A state dict that an adapter may belong in, and the prefix by which their keys differ.

    A model with a head keeps its other weights under a prefix, such as `bert.`, which either side may lack.
    """

    place: Place
    state: State = field(repr=False)
    dropped: str = ""
    """The prefix that only the adapter has."""
    added: str = ""
    """The prefix that only the base has."""

    def __str__(self) -> str:
        return name_of(self.place) + f" under '{self.added}'" * bool(self.added)

    def key_for(self, name: str) -> str:
        """The base's name for a tensor that the adapter names, whether or not the base has it."""
        key = self.added + self.without_entry(name).removeprefix(self.dropped)
        others = (key.removesuffix(usual) + other for usual, other in OTHER_NAMES.items() if key.endswith(usual))
        return next((spelling for spelling in (key, *others) if spelling in self.state), key)

    def without_entry(self, name: str) -> str:
        return name.removeprefix(f"{name_of(self.place)}/")


def best_placements(weights: Mapping[Place, State], names: Sequence[str]) -> list[Placement]:
    """Return the placements in which the most `names` are found. One prefix applies to all, so none matches by chance.

    Names that start with a state dict's path and a slash are looked for in that one alone.
    """
    chosen = [place for place in weights if any(name.startswith(f"{name_of(place)}/") for name in names)]
    options = []
    for place in chosen or weights:
        options.append(plain := Placement(place, state := weights[place]))
        options += [Placement(place, state, dropped=top) for top in _prefixes(list(map(plain.without_entry, names)))]
        options += [Placement(place, state, added=top) for top in _prefixes(list(state))]
    counts = [sum(option.key_for(name) in option.state for name in names) for option in options]
    most = max(counts)
    best = [option for option, count in zip(options, counts, strict=True) if count == most]
    return [option for option in best if not (option.dropped or option.added)] or best


def _prefixes(keys: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(key.partition(".")[0] + "." for key in keys if key.count(".") > 1))
