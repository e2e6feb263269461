"""Whether one checkpoint's weights have another's keys and shapes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

from modelops.base.errors import InputError
from modelops.base.path_patterns import pattern_of
from modelops.base.text import command, counted, some
from modelops.checkpoint.anatomy import Anatomy
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check
from modelops.checkpoint.network import Network
from modelops.checkpoint.places import name_of
from modelops.checkpoint.tree import holds_tensor
from modelops.checkpoint.weights import State
from modelops.tensors.tensor import Tensor

Shapes: TypeAlias = Mapping[str, tuple[int, ...] | None]
"""The shape of each entry of a state dict, by key, or None for an entry that is not a tensor."""

_PATTERNS_SHOWN = 12


def shapes_of(state: State) -> Shapes:
    return {key: item.shape if isinstance(item, Tensor) else None for key, item in state.items()}


def misfits(found: Shapes, wanted: Shapes) -> list[str]:
    """Describe the keys that are missing, unexpected or of the wrong shape, grouped by pattern."""
    misshapen = [
        (key, f" is {_text(found[key])}, not {_text(shape)}")
        for key, shape in wanted.items()
        if key in found and found[key] != shape
    ]
    kinds = {
        "missing": [(key, "") for key in wanted if key not in found],
        "unexpected": [(key, "") for key in found if key not in wanted],
        "misshapen": misshapen,
    }
    return [f"{len(keys)} {kind}: {some(_by_pattern(keys), _PATTERNS_SHOWN)}" for kind, keys in kinds.items() if keys]


def _text(shape: tuple[int, ...] | None) -> str:
    return "no tensor" if shape is None else str(list(shape))


def _by_pattern(keys: Iterable[tuple[str, str]]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for key, remark in keys:
        groups.setdefault((pattern_of(key), remark), []).append(key)
    return [
        f"{same[0]}{remark}" if len(same) == 1 else f"{pattern} ({len(same)} keys){remark}"
        for (pattern, remark), same in groups.items()
    ]


@dataclass(frozen=True)
class Fit:
    """What `--fits` asks of a result: that the code which saved another checkpoint can load it."""

    label: str
    shapes: Shapes
    emas: Mapping[str, Shapes]
    """The shapes of each EMA copy, by its name."""
    is_ordered: bool
    """Whether the keys are in the order in which the code declares them."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, label: str) -> "Fit":
        anatomy = checkpoint.without_unknown().anatomy
        if not (shapes := _main_shapes(anatomy)):
            raise InputError(
                f"{label} has no state dict to fit.", f"see what it holds with {command('inspect', label)}."
            )
        is_ordered = all(
            hasattr(anatomy.stored[place], "_metadata") or not (checkpoint.configs or _is_sorted(network))
            for place, network in anatomy.main.items()
        )
        return cls(label, shapes, {ema.name: shapes_of(ema.state) for ema in anatomy.emas}, is_ordered)

    def check(self, result: Checkpoint) -> Check:
        name, anatomy = f"the weights fit {self.label}", result.anatomy
        problems = misfits(_main_shapes(anatomy), self.shapes) or [*self._unfit_emas(anatomy), *self._moved(anatomy)]
        if problems:
            return Check(name, "failed", "; ".join(problems))
        unknown = ", but in no known order, so the optimizer was not checked"
        detail = f"{counted(len(self.shapes), 'key')}, with their shapes"
        return Check(name, "passed", detail + unknown * (not self.is_ordered and bool(anatomy.optimizers)))

    def _unfit_emas(self, anatomy: Anatomy) -> Iterator[str]:
        """Hold each EMA against the one of the same name or, if there is none, against the weights that fit."""
        for copy in anatomy.copies:
            ema = copy.ema
            if ema.place in anatomy.main:
                continue
            if ema.name in self.emas:
                problems = misfits(shapes_of(ema.state), self.emas[ema.name])
            else:
                wanted = {twin: copy.plain.tensors[key].shape for key, twin in copy.keys.items()}
                problems = misfits(shapes_of({key: ema.state[key] for key in (*wanted, *copy.unused)}), wanted)
            yield from (f"{ema.name} has {problem}" for problem in problems)

    def _moved(self, anatomy: Anatomy) -> Iterator[str]:
        """Name each optimizer whose slots the other code would give to other parameters."""
        ranks = {key: rank for rank, key in enumerate(self.shapes)}
        for optimizer in anatomy.optimizers if self.is_ordered else ():
            if not (optimizer.goes_by_position and holds_tensor(optimizer.saved)):
                continue
            networks = anatomy.main.values()
            runs = [(network, group) for network in networks for group in optimizer.declared_in(network) or ()]
            runs = runs or [(network, network.trainable) for network in networks]
            pairs = (pair for net, run in runs for pair in pairwise(_key(anatomy, net, key) for key in run))
            if swapped := next((pair for pair in pairs if ranks[pair[0]] > ranks[pair[1]]), None):
                yield (
                    f"the optimizer in '{name_of(optimizer.place)}' goes by position, and would be misaligned: "
                    f"{swapped[0]} comes before {swapped[1]} here, but after it there. "
                    "To remove it, add --apply strip-training-state"
                )


def _is_sorted(network: Network) -> bool:
    """Whether the keys of each type are in alphabetical order, as safetensors stores them."""
    neighbours = pairwise(network.tensors.items())
    return all(first < second or one.dtype != other.dtype for (first, one), (second, other) in neighbours)


def _key(anatomy: Anatomy, network: Network, key: str) -> str:
    return f"{network.name}/{key}" if len(anatomy.main) > 1 else key


def _main_shapes(anatomy: Anatomy) -> Shapes:
    return {
        _key(anatomy, network, key): shape
        for network in anatomy.main.values()
        for key, shape in shapes_of(network.state).items()
    }
