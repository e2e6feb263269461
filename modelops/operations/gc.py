"""`modelops gc`: the stored models that no version refers to any more, and freeing their space."""

import re
from contextlib import suppress
from datetime import timedelta

from modelops.base.arguments import checked_arguments
from modelops.base.errors import InputError
from modelops.jobs.reclaim import Cleanup, reclaim
from modelops.registry.client.store import Store

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_PART = r"([0-9]+(?:\.[0-9]+)?) *(s|seconds?|m|minutes?|h|hours?|d|days?|w|weeks?) *"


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
    cleanup, error = reclaim(Store.at(tracking_uri), parse_age(older_than), delete=yes)
    if error is not None:
        raise error
    return cleanup


def parse_age(age: str | timedelta) -> timedelta:
    """A length of time, such as `90m` or `1d12h`. Only 0 needs no unit."""
    text = str(age).strip().lower()
    if isinstance(age, timedelta):
        if age >= timedelta():
            return age
    elif text == "0":
        return timedelta()
    elif re.fullmatch(f"(?:{_PART})+", text) and not re.search(r"M\b", age):  # 6M is likelier months than minutes
        with suppress(OverflowError):
            parts = [timedelta(**{_UNITS[unit[0]]: float(count)}) for count, unit in re.findall(_PART, text)]
            return sum(parts, timedelta())
    raise InputError(f"--older-than '{age}' is not a length of time.", "write it like 30m, 12h, 7d or 2w, or as 0.")
