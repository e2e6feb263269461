"""`modelops gc`: the stored models that no version refers to any more, and freeing their space."""

import re
from contextlib import suppress
from datetime import timedelta

from modelops.base.arguments import checked_arguments
from modelops.base.errors import InputError, ModelopsError
from modelops.jobs.reclaim import Cleanup, reclaim
from modelops.registry.client.store import Store

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_AGE = r"([0-9]+(?:\.[0-9]+)?)([smhdw])"


@checked_arguments
def gc(*, older_than: str | timedelta = "1d", yes: bool = False, tracking_uri: str | None = None) -> Cleanup:
    """List what modelops stored and no version refers to, and with `yes` delete it for good.

    This covers the models of deleted versions, the files and uploads of abandoned runs, finished hook jobs and dead
    workers' lock files. Runs and their reports stay. Versions in other registries and workspaces are not seen.

    Args:
        older_than: Spare whatever was stored more recently than this, such as `12h`, `7d` or `0`.
        yes: Delete what is listed. Without it nothing is changed.
        tracking_uri: The MLflow store. The default is MLFLOW_TRACKING_URI, or else `mlflow.db` in the current folder.

    Raises:
        InputError: `older_than` is not a length of time, or `yes` is given where a search may hide versions.
        StoreError: The store failed, or some folders could not be listed or deleted. The others have been dealt with.
        CheckError: A version was registered on a folder in the moment that it was deleted.
    """
    cleanup, error = collect(older_than, yes, tracking_uri)
    if error is not None:
        raise error
    return cleanup


def collect(older_than: str | timedelta, yes: bool, tracking_uri: str | None) -> tuple[Cleanup, ModelopsError | None]:
    """Like `gc`, but an error comes with the report of what was done in spite of it."""
    from registry_hooks.pruning import prune

    return reclaim(Store.at(tracking_uri), parse_age(older_than), prune, delete=yes)


def parse_age(age: str | timedelta) -> timedelta:
    """A length of time, such as `90m` or `7d`. Only 0 needs no unit."""
    text = str(age).strip()
    if isinstance(age, timedelta):
        if age >= timedelta():
            return age
    elif text == "0":
        return timedelta()
    elif found := re.fullmatch(_AGE, text):
        with suppress(OverflowError):
            return timedelta(**{_UNITS[found[2]]: float(found[1])})
    raise InputError(f"--older-than '{age}' is not a length of time.", "write it like 30m, 12h, 7d or 2w, or as 0.")
