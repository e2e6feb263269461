"""The one way in which an alias moves: to a version whose files have just been written and checked, or verified."""

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal, TypeAlias

from modelops.base.errors import MissingError, ModelopsError
from modelops.checkpoint.acceptance import accepting
from modelops.checkpoint.findings import Check, require_passed
from modelops.jobs.check.succession import stored_succession_checks
from modelops.jobs.check.verification import DamageError, require_sound
from modelops.jobs.source.resolve import resolve
from modelops.registry.aliases.history import Alias
from modelops.registry.aliases.turns import alias_turn
from modelops.registry.client.hook_tags import recency
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, find_version
from modelops.registry.publish.attempts import chore, refresh_pages
from modelops.registry.publish.destination import require_edit
from modelops.registry.publish.evaluations import failed_gates

How: TypeAlias = Literal["move", "promote", "force", "offer", "undo"]
"""How an alias moves.

"promote" refuses a version whose latest evaluation failed a gate, and "force" records that it did not.
"offer" leaves it on a holder whose source is newer. "undo" takes the last move off the history.
"""


@dataclass(frozen=True, kw_only=True)
class AliasMove:
    """The result of `promote` or `rollback`: which version holds the alias now, and which held it before."""

    name: str
    alias: str
    version: int
    """The alias's holder now."""
    previous: int | None
    checks: Sequence[Check] = ()
    warnings: Sequence[str]


def move_alias(
    store: Store,
    version: Version,
    name: str,
    how: How = "move",
    *,
    file: str | None = None,
    accept: Collection[str] = (),
    held_by: int | None = None,
    is_just_written: bool = False,
) -> AliasMove:
    """Point the alias `name` at `version`. Raises `CheckError`, and moves nothing, if it is not fit to hold it.

    With `held_by`, the alias is left where it is if a version other than that one holds it.
    """
    if not is_just_written:  # verifying reads every file, so a refusal should come first
        require_edit(store, version.name, f"move the alias {name}")
    gates = failed_gates(store, version) if how in ("promote", "force") else []
    if how == "promote":
        hint = "the alias was not moved. Evaluate the version again, or add --force to promote it anyway."
        require_passed(gates, f"{version.ref} failed a gate in its latest evaluation", hint)
    warnings = [f"{version.ref} was promoted though it failed a gate: {gate.name}: {gate.detail}." for gate in gates]
    warnings += [] if is_just_written else _verify(store, version, how, file)
    checks: Sequence[Check] = ()
    if how != "undo" and not is_just_written:
        checks = accepting(stored_succession_checks(store, version, name, file), accept)
        require_passed(checks, f"{version.ref} cannot take the alias {name}", "the alias was not moved.")
    waived = [f"--accept {check.id}" for check in checks if check.outcome == "accepted"] + ["--force"] * bool(gates)
    with alias_turn(store, version.name, name) as alias:
        previous, holder = alias.holder, version.number
        if how == "undo":
            previous = alias.last_move()[0].after
            alias.undo(version)
        elif previous and (held_by not in (None, previous) or (how == "offer" and _is_newer(store, previous, version))):
            holder = previous
        elif previous != holder:
            alias.move_to(version)
        if previous != holder:
            with chore(f"The move of {alias}", f"note it on {version.ref}", warnings):
                alias.log(holder, previous, flags=waived)
    if not is_just_written:
        refresh_pages(store, [version])
    return AliasMove(name=version.name, alias=name, version=holder, previous=previous, checks=checks, warnings=warnings)


def previous_holder(store: Store, model: str, name: str) -> Version:
    return Alias.read(store, model, name).last_move()[1]


def _verify(store: Store, version: Version, how: How, file: str | None) -> list[str]:
    try:
        with closing(resolve(store, version)) as origin:
            return list(require_sound(origin, file, "the alias was not moved.").warnings)
    except ModelopsError as error:
        # A rollback must still be able to reach a version that modelops did not make and cannot read.
        if how != "undo" or version.has_our_tags or isinstance(error, DamageError | MissingError):
            raise
        return [f"{version.ref} was not verified: {error.message}"]


def _is_newer(store: Store, number: int, version: Version) -> bool:
    holder = find_version(store, version.name, number)
    return holder is not None and recency(store, holder) > recency(store, version)
