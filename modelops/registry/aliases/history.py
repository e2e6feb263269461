"""An alias and its history. Change them only during an `alias_turn`.

The model's tag lists the moves, such as `none to v1, v1 to v4`. MLflow never gives a model's numbers out twice, so they
are enough. Who moved the alias, and when, is in a tag of the version that took it, where a reviewer looks for that.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from modelops.base.errors import CheckError, InputError
from modelops.base.refs import VersionRef
from modelops.records.upgrades import JsonMove, read_json_moves
from modelops.registry.client import tags
from modelops.registry.client.provenance import now, user
from modelops.registry.client.store import Store, registry_of
from modelops.registry.client.versions import (
    Version,
    edit_on,
    find_version,
    get_model,
    get_version,
    tag_model,
    tag_version,
)

_KEPT_MOVES = 20
_MOVE = re.compile(r"(?:none|v([0-9]+)) to v([0-9]+)( \(undoing\))?")


@dataclass(frozen=True)
class Move:
    before: int | None
    after: int
    is_being_undone: bool = False

    def __str__(self) -> str:
        return f"{_holder_text(self.before)} to v{self.after}" + " (undoing)" * self.is_being_undone


@dataclass(frozen=True)
class Alias:
    """One alias of one model, as it was when it was read."""

    store: Store
    model: str
    name: str
    holder: int | None
    moves: tuple[Move, ...]
    _json_moves: tuple[JsonMove, ...] | None

    @classmethod
    def read(cls, store: Store, model: str, name: str) -> "Alias":
        return cls.of(store, get_model(store, model), name)

    @classmethod
    def of(cls, store: Store, found: Any, name: str) -> "Alias":
        """The alias `name` of MLflow's registered model `found`."""
        model, label = found.name, f"the history of {found.name}@{name}"
        moves, json_moves = _parse_moves(found.tags.get(_tag(tags.ALIAS_MOVES, name), ""), label), None
        if text := found.tags.get(_tag(tags.ALIAS_LOG, name)):
            json_moves = read_json_moves(text, label)
            # Both tags are there if release 1 has moved the alias since, or if `_migrate` was cut short.
            older = tuple(Move(move.before, move.to, move.undoing) for move in json_moves)
            moves = moves if moves[-len(older) :] == older else moves + older
        holder = found.aliases.get(name)
        return cls(store, model, name, None if holder is None else int(holder), moves, json_moves)

    def move_to(self, version: Version) -> None:
        # The history is saved first. If the move then fails, that shows in the alias still being where it was.
        self._migrate()
        self._save((*self._completed(), Move(self.holder, version.number)))
        self._point_at(version)

    def last_move(self) -> tuple[Move, Version]:
        """The move that a rollback would undo, and the version that it would go back to."""
        move = self._undoable()[-1]
        if move.before is None:
            raise InputError(f"{self} had no holder before v{move.after}, so there is nothing to go back to.")
        return move, get_version(self.store, VersionRef(self.model, move.before))

    def undo(self, version: Version) -> None:
        """Give the alias back to `version`, which `last_move` found."""
        *earlier, move = self._undoable()
        if move.before != version.number:
            raise InputError(f"{self} was moved while {version.ref} was being verified.", "look at it, and try again.")
        self._migrate()
        # Marked first, so that running it again after a failure finishes this undo and does not start another.
        self._save((*earlier, replace(move, is_being_undone=True)))
        self._point_at(version)
        self._save(tuple(earlier))

    def log(
        self, number: int, before: int | None, by: str | None = None, at: str | None = None, flags: Sequence[str] = ()
    ) -> None:
        """Note on a version who gave it this alias, when, and with which `flags` that overrode a check."""
        if version := find_version(self.store, self.model, number):
            key = _tag(tags.ALIAS_LOG, self.name)
            entry = " ".join([f"{at or now()} from {_holder_text(before)} by {by or user()[:64]}", *flags])
            entries = dict.fromkeys([*filter(None, version.tags.get(key, "").split("; ")), entry])
            tag_version(self.store, version, key, "; ".join(list(entries)[-_KEPT_MOVES:]))

    def __str__(self) -> str:
        return f"{self.model}@{self.name}"

    def _completed(self) -> tuple[Move, ...]:
        return self.moves[:-1] if self.moves and self.moves[-1].before == self.holder else self.moves

    def _undoable(self) -> tuple[Move, ...]:
        """The history, ending in the move that a rollback would undo."""
        if self.moves and (last := self.moves[-1]).is_being_undone and self.holder in (last.before, last.after):
            return self.moves
        if not (moves := self._completed()):
            raise InputError(f"modelops has no earlier holder of {self} on record.", "use `modelops promote`.")
        if moves[-1].after != self.holder:
            raise InputError(
                f"{self} was moved or removed outside modelops after it went to v{moves[-1].after}.",
                "use `modelops promote` to put it where it belongs.",
            )
        return moves

    def _migrate(self) -> None:
        """Carry release 1's JSON over to today's tags, and only then delete it."""
        if self._json_moves is not None:
            for move in self._json_moves:
                self.log(move.to, move.before, move.by, move.at)
            self._save(self.moves)
            tag_model(self.store, self.model, _tag(tags.ALIAS_LOG, self.name), None)

    def _save(self, moves: tuple[Move, ...]) -> None:
        text = ", ".join(map(str, moves[-_KEPT_MOVES:]))
        tag_model(self.store, self.model, _tag(tags.ALIAS_MOVES, self.name), text or None)

    def _point_at(self, version: Version) -> None:
        model, name, number = self.model, self.name, str(version.number)
        self.store.upsert(
            f"set the alias {name}",
            lambda client: registry_of(client).set_registered_model_alias(model, name, number),
            edit_on(model),
        )


def _parse_moves(text: str, label: str) -> tuple[Move, ...]:
    moves = []
    for part in filter(None, text.split(", ")):
        if not (found := _MOVE.fullmatch(part)):
            raise CheckError(f"{label} is damaged: '{part}' is not a move.", "mend or delete that tag of the model.")
        moves.append(Move(int(found[1]) if found[1] else None, int(found[2]), bool(found[3])))
    return tuple(moves)


def _holder_text(number: int | None) -> str:
    return "none" if number is None else f"v{number}"


def _tag(prefix: str, alias: str) -> str:
    return f"{prefix}{alias}"[:250]
