"""`modelops promote` and `rollback`: moving an alias to a verified version, and moving it back."""

from collections.abc import Sequence

from modelops.base.arguments import checked_arguments
from modelops.base.refs import check_alias, check_model_name
from modelops.checkpoint.acceptance import check_ids
from modelops.jobs.promotion import AliasMove, move_alias, previous_holder
from modelops.jobs.source.resolve import resolve_version
from modelops.registry.client.store import Store


@checked_arguments
def promote(
    ref: str,
    alias: str,
    *,
    file: str | None = None,
    force: bool = False,
    accept: str | Sequence[str] = (),
    tracking_uri: str | None = None,
) -> AliasMove:
    """Verify a version's stored files, then point `alias` at it.

    Args:
        ref: The version, such as `jasper@v7`.
        alias: The alias to move. Its previous holder is recorded for `rollback`.
        file: Which checkpoint to verify, if modelops did not make the version and it holds several.
        force: Promote it though its latest evaluation failed a gate. That is recorded with the move.
        accept: Checks that may fail, by the ids that their refusals give.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: `ref` is not an existing version, or the alias is invalid.
        CheckError: Its latest evaluation failed a gate, the stored files are damaged, a weight is NaN, or the version
            would not load as the alias's holder does. The alias was not moved.
        StoreError: The registry or the storage failed.
    """
    check_alias(alias)
    store = Store.at(tracking_uri)
    version = resolve_version(store, ref, "hold an alias")
    return move_alias(store, version, alias, "force" if force else "promote", file=file, accept=check_ids(accept))


@checked_arguments
def rollback(name: str, alias: str, *, tracking_uri: str | None = None) -> AliasMove:
    """Verify the version that held `alias` before, then point the alias back at it.

    Call it again to go further back.

    Args:
        name: The registered model.
        alias: The alias to move back.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: There is no such model, or no earlier holder to go back to.
        CheckError: The earlier version's files are damaged, so the alias was not moved.
        StoreError: The registry or the storage failed.
    """
    check_model_name(name.lstrip() or name)  # a model that exists may have a leading space
    check_alias(alias)
    store = Store.at(tracking_uri)
    return move_alias(store, previous_holder(store, name, alias), alias, "undo")
