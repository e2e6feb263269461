"""`modelops copy`: take a whole version to another registry, with its history."""

import os
from collections.abc import Iterable
from contextlib import closing

from modelops.base.arguments import checked_arguments
from modelops.base.errors import InputError
from modelops.base.refs import check_alias, check_model_name
from modelops.checkpoint.acceptance import check_ids
from modelops.jobs.copy import Copied, Original
from modelops.jobs.source.resolve import RefLike, resolve
from modelops.jobs.write.output import local_output
from modelops.registry.client.store import Store


@checked_arguments
def copy(
    source: RefLike,
    *,
    to_uri: str | None = None,
    output: str | os.PathLike[str] | None = None,
    name: str | None = None,
    alias: str | None = None,
    expect: str | None = None,
    accept: str | Iterable[str] = (),
    tracking_uri: str | None = None,
) -> Copied:
    """Copy every stored file of a version to another registry or to a folder, checking each on the way.

    Copying the same version under the same name again returns the existing copy.

    Args:
        source: A version that modelops made, such as `jasper@champion`, or a folder that `copy` wrote.
        to_uri: The MLflow store to register the copy in.
        output: A new local folder to write the version to, instead.
        name: The model to register it under. By default, the source's.
        alias: An alias to point at the copy, after the checks of `promote`.
        expect: The fingerprint that the source must have.
        accept: Checks of the alias that may fail, by the ids that their refusals give.
        tracking_uri: The source's MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: modelops did not make `source`, `output` is taken, or the name or the alias is invalid.
        CheckError: The source is damaged or has another fingerprint, or the copy cannot take the alias.
        StoreError: A registry or its storage failed.
    """
    if (to_uri is None) == (output is None) or (to_uri is not None and not to_uri.strip()):
        raise InputError("copy needs one destination.", "give either --to-uri URI or --output FOLDER.")
    if output is not None and (name, alias) != (None, None):
        raise InputError("a folder has no name or alias.", "give --name and --alias when you copy it to a registry.")
    if alias is not None:
        check_alias(alias)
    store, accepted, folder = (
        Store.at(tracking_uri),
        check_ids(accept),
        None if output is None else local_output(output),
    )
    with closing(resolve(store, source).as_stored()) as origin:
        original = Original.of(store, origin, expect)
        if folder is not None:
            return original.to_folder(folder)
        check_model_name(name := original.name if name is None else name)
        return original.to_registry(Store.at(to_uri), name, alias, accepted)
