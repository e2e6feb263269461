"""Files in a model repository on the Hugging Face Hub, read through huggingface_hub and its cache."""

import hashlib
import posixpath
import re
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from modelops.base.errors import CheckError, InputError, MissingError, ModelopsError, PermanentError, StoreError
from modelops.base.progress import Advance, track
from modelops.base.refs import HubPath
from modelops.base.text import suggest, without_credentials
from modelops.checkpoint.library import EXTRA, is_installed, quiet
from modelops.storage.local import LocalFile, os_error
from modelops.storage.location import Location, OpenFile, safe_path
from modelops.storage.transfer import sha256_of

_LOG_IN = "set HF_TOKEN to a token that may read it, or run `hf auth login`."
_LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n"


@dataclass
class _Commit:
    """One commit of a repository."""

    place: HubPath
    _fetched: dict[str, Path] = field(default_factory=dict)

    @cached_property
    def entries(self) -> dict[str, Any]:
        from huggingface_hub import get_cached_repo_tree, snapshot_download

        repo, commit = self.place.repo, self.place.revision
        with _hub_errors(self.place), quiet("huggingface_hub"):
            # This fetches no file. Unlike `list_repo_tree`, it keeps the listing in the cache, for offline use.
            snapshot_download(repo, revision=commit, ignore_patterns="*", tqdm_class=_bar(lambda _: None))
            return {safe_path(entry.path): entry for entry in get_cached_repo_tree(repo, revision=commit)}

    def fetch(self, path: str) -> Path:
        from huggingface_hub import hf_hub_download

        if path not in self._fetched:
            place, entry = replace(self.place, path=path), self.entries[path]
            with _hub_errors(place), track(f"Fetching {path}", entry.size) as advance:
                file = Path(hf_hub_download(place.repo, path, revision=place.revision, tqdm_class=_bar(advance)))
            # The library checks only the size of a download, and anyone may have edited the cache since.
            if not _is_blob(file, entry.blob_id):
                hint = f"delete {file.resolve()}, and run it again."
                raise CheckError(f"the copy of {place} in the Hub's cache is not the file of that commit.", hint)
            self._fetched[path] = file
        return self._fetched[path]


class HubLocation(Location):
    def __init__(self, commit: _Commit, path: str) -> None:
        self._commit, self._path = commit, path
        self.uri = str(replace(commit.place, path=path))

    @classmethod
    def pinned(cls, place: HubPath) -> "HubLocation":
        """The place at the commit that its revision names now."""
        if not is_installed("huggingface_hub"):
            raise InputError(f"reading {place} needs huggingface_hub, which is not installed.", f"{EXTRA}.")
        from huggingface_hub import HfApi

        with _hub_errors(place):
            commit = HfApi().resolve_revision(place.repo, revision=place.revision).resolved
        return cls(_Commit(HubPath(place.repo, commit)), place.path and safe_path(place.path))

    def child(self, path: str) -> "HubLocation":
        return HubLocation(self._commit, posixpath.join(self._path, safe_path(path)))

    def files(self) -> dict[str, int] | None:
        entries, start = self._commit.entries, posixpath.join(self._path, "")
        if self._path in entries:
            return None
        sizes = {path.removeprefix(start): entries[path].size for path in sorted(entries) if path.startswith(start)}
        if self._path and not sizes:
            raise self._missing()
        return sizes

    def beside(self, pattern: re.Pattern[str]) -> list[Location]:
        folder, paths = posixpath.dirname(self._path), map(posixpath.split, self._commit.entries)
        names = [name for home, name in paths if home == folder and pattern.fullmatch(name)]
        return [HubLocation(self._commit, posixpath.join(folder, name)) for name in names]

    def open(self) -> OpenFile:
        if self._path not in self._commit.entries:
            raise InputError(f"{self} is a folder, not a file.") if self.files() else self._missing()
        file: Any = LocalFile(self._commit.fetch(self._path), self.uri, may_reopen=True)
        file.identity = f"git:{self._commit.entries[self._path].blob_id}"
        return cast(OpenFile, file)

    def _missing(self) -> MissingError:
        places = {place for path in self._commit.entries for place in (path, posixpath.dirname(path)) if place}
        return MissingError(f"{self._commit.place} has no '{self._path}'.", suggest(self._path, sorted(places)))


def _is_blob(path: Path, blob_id: str) -> bool:
    """Whether git knows a file by this id. For a large file, git has only a pointer with its SHA-256."""

    def blob(size: int) -> "hashlib._Hash":
        return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)

    with closing(LocalFile(path)) as file:
        pointer = _LFS_POINTER.format(sha256_of(file, "Checking"), file.size).encode()
    (of_pointer := blob(len(pointer))).update(pointer)
    if of_pointer.hexdigest() == blob_id:
        return True
    with path.open("rb") as opened:
        return hashlib.file_digest(opened, lambda: blob(file.size)).hexdigest() == blob_id


def _bar(advance: Advance) -> Any:
    """A class of progress bars for huggingface_hub that draw nothing, and report to `advance`."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **settings | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Without these two methods, the bytes of a Xet download would be reported twice."""

        set_transfer_postfix_str = update_transfer

    return Bar


@contextmanager
def _hub_errors(place: HubPath) -> Iterator[None]:
    try:
        yield
    except (ModelopsError, CancelledError):
        raise
    except Exception as error:
        raise _explained(error, place) from error


def _explained(error: BaseException, place: HubPath) -> ModelopsError:
    from huggingface_hub import constants, errors

    # After any failure the library looks in its cache, and reports that it found nothing there.
    while isinstance(error, errors.LocalEntryNotFoundError | errors.RevisionResolutionError) and error.__cause__:
        error = error.__cause__
    repo, hub = f"hf://{place.repo}", without_credentials(constants.ENDPOINT)
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    reason = without_credentials(getattr(error, "server_message", None) or " ".join(str(error).split()))[:300]
    if isinstance(error, errors.GatedRepoError):
        return PermanentError(f"{repo} is gated.", f"ask for access at {hub}/{place.repo}, then {_LOG_IN}")
    if isinstance(error, errors.RevisionNotFoundError):
        hint = "give a branch, a tag or a commit. Write a / in its name as %2F."
        return MissingError(f"{repo} has no revision '{place.revision}'.", hint)
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return MissingError(f"{place} does not exist, or is private.", f"check the name. If it is private, {_LOG_IN}")
    if isinstance(error, errors.HFValidationError):
        return InputError(f"{repo} cannot be a repository: {reason}")
    if status in (401, 403):
        return PermanentError(f"{hub} refused to give {place}: {reason}", _LOG_IN)
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return os_error(error, "write to", constants.HF_HUB_CACHE)
    if constants.is_offline_mode():
        return PermanentError(
            f"{place} is not in the cache, and HF_HUB_OFFLINE is set.", "unset it to fetch the files."
        )
    return StoreError(
        f"cannot fetch {place} from {hub}: {reason}", "check the network and HF_ENDPOINT, and run it again."
    )
