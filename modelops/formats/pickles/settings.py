"""Telling the Modules that hold a file's weights from those that are settings, such as an activation or a loss.

A Module with the weights is read as a state dict. A setting is useful only as a whole object, so it is either kept with
`--keep-class` or left out.
"""

from dataclasses import dataclass, field
from typing import Any

from modelops.checkpoint.inert import Dropped, Kept, Object
from modelops.checkpoint.tree import Trail, holds_tensor, path_of, replace_along
from modelops.formats.pickles.modules import Module, contents_of
from modelops.formats.pickles.read import is_stored_as_code
from modelops.formats.pickles.unknown import Unknowns

_LOSS_NAMES = ("criterion", "loss")


@dataclass(frozen=True)
class UnkeptSetting:
    path: str
    classes: tuple[str, ...]
    """The classes of the Module and its children that `--keep-class` did not allow."""
    can_be_kept: bool


@dataclass
class ModuleSorter:
    """Replaces each Module in one tree with a state dict, an inert record or `Dropped`."""

    unknowns: Unknowns
    as_weights: dict[str, None] = field(default_factory=dict)
    """The classes of the Modules that were read as state dicts."""
    unkept: list[UnkeptSetting] = field(default_factory=list)
    _has_weights: bool = False
    _has_weights_elsewhere: bool = False
    """Whether there are weights outside the Modules whose paths mark them as settings."""
    _records: dict[Module, Any] = field(default_factory=dict)

    def sort(self, tree: Any) -> Any:
        self._has_weights = self._has_weights_elsewhere = holds_tensor(tree)
        replace_along(tree, self._look_for_weights)
        return replace_along(tree, self._replacement)

    def _look_for_weights(self, trail: Trail, value: Any) -> Any:
        if isinstance(value, Module) and value.state_dict():
            self._has_weights = True
            self._has_weights_elsewhere |= not _is_place_of_a_setting(trail)
        return value

    def _replacement(self, trail: Trail, value: Any) -> Any:
        if not isinstance(value, Module):
            return value
        state = value.state_dict()
        is_setting = self._has_weights_elsewhere and _is_place_of_a_setting(trail) if state else self._has_weights
        # A kept object would stop working if a Module inside it were replaced by a state dict.
        if is_setting or any(isinstance(step, Kept) for step in trail):
            return self._setting(trail, value)
        self.as_weights["a class stored as code" if is_stored_as_code(value.class_name) else value.class_name] = None
        return replace_along(state, self._replacement, trail)

    def _setting(self, trail: Trail, module: Module) -> Any:
        modules = [item for item in contents_of(module) if isinstance(item, Module)]
        keeps = self.unknowns.policy.keeps
        missing = dict.fromkeys(item.class_name for item in modules if not (item.record and keeps(item.class_name)))
        if not missing:
            return self._as_record((), module)
        path = path_of(*(step for step in trail if not isinstance(step, Object)))
        self.unkept.append(UnkeptSetting(path, tuple(missing), all(item.record for item in modules)))
        return Dropped(module.class_name)

    def _as_record(self, trail: Trail, value: Any) -> Any:
        if not isinstance(value, Module):
            return value
        if value not in self._records:
            self.unknowns.keep(value.class_name)
            self._records[value] = replace_along(value.record, self._as_record)
        return self._records[value]


def _is_place_of_a_setting(trail: Trail) -> bool:
    names = [step for step in trail if isinstance(step, str)]
    return "hyper_parameters" in names or (bool(names) and names[-1] in _LOSS_NAMES)
