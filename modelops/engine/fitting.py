"""Whether one checkpoint's weights have another's keys and shapes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from modelops.base.errors import InputError
from modelops.base.path_patterns import pattern_of
from modelops.base.text import command, counted, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check
from modelops.checkpoint.places import Place, name_of
from modelops.checkpoint.weights import State, find_weights, named_weights
from modelops.tensors.tensor import Tensor

Shapes: TypeAlias = Mapping[str, tuple[int, ...] | None]
"""The shape of each entry of a state dict, by key, or None for an entry that is not a tensor."""

_PATTERNS_SHOWN = 12


def main_weights(checkpoint: Checkpoint) -> dict[Place, State]:
    """Return the main state dict, or all of them if no network is the main one, as in a diffusers folder."""
    weights = find_weights(checkpoint)
    has_one_main = named_weights(checkpoint) and not any(checkpoint.configs.values())
    return dict(list(weights.items())[:1]) if has_one_main else weights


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
    """The keys and shapes that `--fits` asks of a result's main weights."""

    label: str
    shapes: Shapes

    @classmethod
    def of(cls, checkpoint: Checkpoint, label: str) -> "Fit":
        if not (shapes := _main_shapes(checkpoint.without_unknown())):
            raise InputError(
                f"{label} has no state dict to fit.", f"see what it holds with {command('inspect', label)}."
            )
        return cls(label, shapes)

    def check(self, result: Checkpoint) -> Check:
        name, problems = f"the weights fit {self.label}", misfits(_main_shapes(result), self.shapes)
        if problems:
            return Check(name, "failed", "; ".join(problems))
        return Check(name, "passed", f"{counted(len(self.shapes), 'key')}, with their shapes")


def _main_shapes(checkpoint: Checkpoint) -> Shapes:
    weights = main_weights(checkpoint)
    return {
        f"{name_of(place)}/{key}" if len(weights) > 1 else key: shape
        for place, state in weights.items()
        for key, shape in shapes_of(state).items()
    }
