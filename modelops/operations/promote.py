"""`modelops promote` and `rollback`: moving an alias to a verified version, and moving it back."""

from collections.abc import Sequence
from dataclasses import dataclass

from modelops.core.errors import CheckError, listed
from modelops.core.refs import check_alias, check_model_name
from modelops.core.text import ended
from modelops.operations.verify import verify_in
from modelops.pipeline.resolve import resolve_version
from modelops.registry.aliases import move_alias, previous_holder, undo_move
from modelops.registry.store import Store
from modelops.registry.versions import Version


@dataclass(frozen=True, kw_only=True)
class AliasMove:
    name: str
    alias: str
    version: int
    """The alias's holder now."""
    previous: int | None
    warnings: Sequence[str]


def promote(ref: str, alias: str, *, file: str | None = None, tracking_uri: str | None = None) -> AliasMove:
    """Verify the version, then point `alias` at it. The previous holder is recorded for `rollback`."""
    check_alias(alias)
    store = Store.at(tracking_uri)
    version = resolve_version(store, ref, "hold an alias")
    warnings = _require_verified(store, version, file)
    previous = move_alias(store, version, alias)
    return AliasMove(name=version.name, alias=alias, version=version.number, previous=previous, warnings=warnings)


def rollback(name: str, alias: str, *, tracking_uri: str | None = None) -> AliasMove:
    """Give `alias` back to the version that held it before, once that is verified. Repeat it to go further back."""
    check_model_name(name)
    check_alias(alias)
    store = Store.at(tracking_uri)
    holder, version = previous_holder(store, name, alias)
    # The way back must stay open to a version that modelops did not make and may be unable to read.
    warnings = _require_verified(store, version, None) if version.has_our_tags else []
    undo_move(store, version, alias)
    return AliasMove(name=name, alias=alias, version=version.number, previous=holder, warnings=warnings)


def _require_verified(store: Store, version: Version, file: str | None) -> Sequence[str]:
    verification = verify_in(store, version, file=file)
    if not verification.ok:
        raise CheckError(
            listed(f"{version.ref} failed verification", map(ended, verification.problems)),
            "the alias was not moved.",
        )
    return verification.warnings
