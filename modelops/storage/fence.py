"""Restricting the paths and URIs that a job may read, for jobs whose sources someone else chooses."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import SplitResult, unquote, urlsplit

from modelops.base.errors import InputError
from modelops.base.refs import HubPath
from modelops.base.text import without_credentials

_AZURE_SCHEMES = ("wasb", "wasbs", "abfs", "abfss")


@dataclass(frozen=True)
class Fence:
    prefixes: Sequence[str] | None
    """The paths and URIs below which reading is allowed. None allows everything."""

    def allows(self, place: str) -> bool:
        if self.prefixes is None:
            return True
        parts, allowed = _parts(place), filter(None, map(_parts, self.prefixes))
        return parts is not None and any(parts[: len(prefix)] == prefix for prefix in allowed)

    def require_inside(self, place: str) -> None:
        if not self.allows(place):
            raise InputError(
                f"{without_credentials(place)} is outside the places that this job may read.",
                "if it is to be trusted, add it to allow_sources in the rules file.",
            )


NO_FENCE = Fence(None)


def authority(url: SplitResult) -> str:
    """The storage that a URL names: its host and port. What precedes an @ is a user, but on Azure a container."""
    return (url.netloc if url.scheme in _AZURE_SCHEMES else url.netloc.rpartition("@")[2]).lower()


def _parts(place: str) -> tuple[str, ...] | None:
    """Split a path or URI into scheme, host and path segments. Returns None if a server might resolve it elsewhere."""
    try:
        if not re.match(r"[A-Za-z][\w+.\-]+:", place):
            return ("file", "", *filter(None, os.path.realpath(os.path.expanduser(place)).split("/")))
        url = urlsplit(place)
        if url.scheme == "file":
            return _parts(os.path.abspath(unquote(url.path)))
    except ValueError:
        return None
    if "\\" in url.netloc or ".." in re.split(r"[/\\?#]", unquote(unquote(place))):
        return None
    if url.scheme == "hf":
        return _hub_parts(place, url)
    return (url.scheme, authority(url), *filter(None, url.path.split("/")))


def _hub_parts(place: str, url: SplitResult) -> tuple[str, ...] | None:
    """Owner, repository, revision and path, so that a repository as a prefix covers all of its revisions."""
    if not url.path.strip("/"):
        return ("hf", *filter(None, [url.netloc.lower()]))
    try:
        found = HubPath.parse(place)
    except InputError:
        return None
    revision = found.revision or ("main" if found.path else "")
    return ("hf", *found.repo.lower().split("/"), *filter(None, [revision, *found.path.split("/")]))
