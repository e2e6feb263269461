"""`modelops promote` and `rollback`: moving an alias to a verified version, and moving it back."""

from modelops.core.arguments import checked_arguments
from modelops.core.refs import check_alias, check_model_name
from modelops.pipeline.aliases import AliasMove, move_alias, previous_holder
from modelops.pipeline.resolve import resolve_version
from modelops.registry.store import Store


@checked_arguments
def promote(ref: str, alias: str, *, file: str | None = None, tracking_uri: str | None = None) -> AliasMove:
    """Verify a version's stored files, then point `alias` at it. The previous holder is recorded for `rollback`."""
    check_alias(alias)
    store = Store.at(tracking_uri)
    return move_alias(store, resolve_version(store, ref, "hold an alias"), alias, file=file)


@checked_arguments
def rollback(name: str, alias: str, *, tracking_uri: str | None = None) -> AliasMove:
    """Give `alias` back to the version that held it before, once that is verified. Repeat it to go further back."""
    check_model_name(name.lstrip() or name)  # a model that exists may have a leading space
    check_alias(alias)
    store = Store.at(tracking_uri)
    return move_alias(store, previous_holder(store, name, alias), alias, "undo")
