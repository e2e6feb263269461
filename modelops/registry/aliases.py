"""Moving aliases, with a history on the registered model so that a move can be undone."""

import json
from dataclasses import dataclass
from typing import Any

from modelops.core.errors import InputError
from modelops.core.refs import VersionRef
from modelops.core.stored import read_record, stored_json
from modelops.registry import tags
from modelops.registry.provenance import now, user
from modelops.registry.store import Store
from modelops.registry.versions import Version, get_model, get_version

FORMAT = 1
_KEPT_MOVES = 20


@dataclass(frozen=True)
class _History:
    moves: list[dict[str, Any]]


def move_alias(store: Store, version: Version, alias: str) -> int | None:
    """Point `alias` at `version`, and return the number that it pointed at before."""
    holder, moves = _state(store, version.name, alias)
    if holder != version.number:
        holder_id = None if holder is None else get_version(store, VersionRef(version.name, holder)).id
        move = {"from": holder, "from_id": holder_id, "to": version.number, "by": user()[:64], "at": now()}
        # The history goes first: a move that then fails is recognised by the alias still being where it was.
        _save(store, version.name, alias, [*_completed(moves, holder), move])
        _point(store, version, alias)
    return holder


def previous_holder(store: Store, name: str, alias: str) -> tuple[int, Version]:
    """The number that `alias` was last moved to, and the version that it was moved from."""
    move = _last_move(store, name, alias)[-1]
    if move["from"] is None:
        raise InputError(f"{name}@{alias} had no holder before v{move['to']}, so there is nothing to go back to.")
    version = get_version(store, VersionRef(name, move["from"]))
    if version.id != move["from_id"]:
        raise InputError(f"{version.ref} is no longer the version that held '{alias}'.", "use `modelops promote`.")
    return move["to"], version


def undo_move(store: Store, version: Version, alias: str) -> None:
    """Give `alias` back to `version`, which `previous_holder` found."""
    moves = _last_move(store, version.name, alias)
    # Marked first, so that running it again after a failure finishes this undo and does not start another.
    _save(store, version.name, alias, [*moves[:-1], {**moves[-1], "undoing": True}])
    _point(store, version, alias)
    _save(store, version.name, alias, moves[:-1])


def _last_move(store: Store, name: str, alias: str) -> list[dict[str, Any]]:
    """The history, ending in the move that a rollback would undo."""
    holder, moves = _state(store, name, alias)
    if moves and moves[-1].get("undoing") and holder in (moves[-1]["from"], moves[-1]["to"]):
        return moves
    moves = _completed(moves, holder)
    if not moves:
        raise InputError(f"modelops has no earlier holder of {name}@{alias} on record.", "use `modelops promote`.")
    if moves[-1]["to"] != holder:
        raise InputError(
            f"{name}@{alias} was moved or removed outside modelops after it went to v{moves[-1]['to']}.",
            "use `modelops promote` to put it where it belongs.",
        )
    return moves


def _completed(moves: list[dict[str, Any]], holder: int | None) -> list[dict[str, Any]]:
    return moves[:-1] if moves and moves[-1]["from"] == holder else moves


def _state(store: Store, name: str, alias: str) -> tuple[int | None, list[dict[str, Any]]]:
    model = get_model(store, name)
    holder, history = model.aliases.get(alias), model.tags.get(_tag(alias))
    label = f"the history of {name}@{alias}"
    moves = read_record(_History, stored_json(history.encode(), label), label, FORMAT).moves if history else []
    return None if holder is None else int(holder), moves


def _save(store: Store, name: str, alias: str, moves: list[dict[str, Any]]) -> None:
    history = json.dumps({"format": FORMAT, "moves": moves[-_KEPT_MOVES:]})
    store.upsert(
        f"record the move of {alias}", lambda client: client.set_registered_model_tag(name, _tag(alias), history)
    )


def _point(store: Store, version: Version, alias: str) -> None:
    name, number = version.name, str(version.number)
    store.upsert(f"set the alias {alias}", lambda client: client.set_registered_model_alias(name, alias, number))


def _tag(alias: str) -> str:
    return f"{tags.ALIAS_HISTORY}{alias}"[:250]
