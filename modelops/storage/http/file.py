"""A file on a web server, read with range requests while they are reliable, and otherwise from a downloaded copy."""

import re
import threading
from collections.abc import Callable
from contextlib import ExitStack

import requests
from zlib_ng import zlib_ng

from modelops.base.errors import StoreError
from modelops.base.limits import KIB, MIB
from modelops.base.progress import track
from modelops.storage.http.requests import Get, reconnecting
from modelops.storage.local import LocalFile, os_errors
from modelops.storage.location import OpenFile
from modelops.storage.ranged import RangedFile
from modelops.storage.scratch import scratch_folder
from modelops.tensors.dtypes import Chunk

_HEAD_BYTES = 16 * KIB
_REPLICA_TRIES = 8


def open_web_file(
    name: str,
    get: Get,
    *,
    identify: Callable[[str, int], str | None] = lambda etag, size: None,
    ranged_bytes: int | None = None,
) -> OpenFile:
    """Open the file that `get` asks for. `get` raises if the server refuses.

    Args:
        name: What messages call it.
        identify: Gives its identity from its strong ETag and its size.
        ranged_bytes: Once this much has been read in ranges, the whole file is downloaded instead.
    """

    def attempt() -> OpenFile:
        with get({"Range": f"bytes=0-{_HEAD_BYTES - 1}"}) as reply:
            if reply.status_code == 200:
                return _download(name, reply)
            # Without a strong ETag, nothing would show that two ranges came from the same file.
            if (etag := _strong_etag(reply)) and (size := _size_of_whole(reply, 0)):
                head = _body(reply, min(size, _HEAD_BYTES))
                return _WebFile(name, size, identify(etag, size), get, etag, head, ranged_bytes)
        with get({}) as reply:
            return _download(name, reply)

    return reconnecting(f"read {name}", attempt, is_first_contact=True)


class _NoMoreRangesError(Exception):
    def __init__(self, *, has_other_etag: bool) -> None:
        self.has_other_etag = has_other_etag


class _WebFile:
    def __init__(
        self, name: str, size: int, identity: str | None, get: Get, etag: str, head: bytes, ranged_bytes: int | None
    ) -> None:
        self.name, self.size, self.identity = name, size, identity
        self._get, self._etag, self._head, self._ranged_bytes = get, etag, head, ranged_bytes
        self._ranges = RangedFile(name, size, identity, self._fetch)
        self._crcs = {(0, len(head)): zlib_ng.crc32(head)}
        self._copy: LocalFile | None = None
        self._lock = threading.Lock()

    def read(self, offset: int, length: int) -> Chunk:
        with self._lock:
            if self._copy is None:
                try:
                    return self._ranges.read(offset, length)
                except _NoMoreRangesError as why:
                    has_other_etag = why.has_other_etag
                self._copy = reconnecting(f"read {self.name}", lambda: self._download_the_same(has_other_etag))
                self._ranges.close()
        return self._copy.read(offset, length)

    def close(self) -> None:
        self._ranges.close()
        if self._copy is not None:
            self._copy.close()

    def _fetch(self, start: int, stop: int) -> bytes:
        if stop <= len(self._head):
            return self._head[start:stop]
        if self._ranged_bytes is not None:
            self._ranged_bytes -= stop - start
            if self._ranged_bytes < 0:
                raise _NoMoreRangesError(has_other_etag=False)

        def attempt() -> bytes:
            with self._get({"Range": f"bytes={start}-{stop - 1}", "If-Match": self._etag}) as reply:
                etag = _strong_etag(reply)
                if etag != self._etag or _size_of_whole(reply, start, stop) != self.size:
                    raise _NoMoreRangesError(has_other_etag=reply.status_code == 412 or etag not in (None, self._etag))
                return _body(reply, stop - start)

        content = reconnecting(f"read {self.name}", attempt)
        self._crcs[start, stop] = zlib_ng.crc32(content)
        return content

    def _download_the_same(self, has_other_etag: bool) -> LocalFile:
        """Download the whole file, making sure that it is the one that was being read in ranges.

        Replicas of one file can each have their own ETag, so one different ETag proves nothing. The file counts as
        replaced if every try gives that same different ETag.
        """
        others: set[str] = set()
        for _ in range(_REPLICA_TRIES):
            with self._get({}) as reply:
                if (etag := _strong_etag(reply)) is not None and etag != self._etag:
                    others.add(etag)
                if etag == self._etag or len(others) > 1 or not (others or has_other_etag):
                    return self._checked(_download(self.name, reply))
        raise self._replaced()

    def _checked(self, copy: LocalFile) -> LocalFile:
        """Return `copy` if it matches every range read so far, so that bytes of two different files are never mixed."""
        with ExitStack() as on_failure:
            on_failure.callback(copy.close)
            if copy.size != self.size or any(
                zlib_ng.crc32(copy.read(start, stop - start)) != crc for (start, stop), crc in self._crcs.copy().items()
            ):
                raise self._replaced()
            on_failure.pop_all()
        return copy

    def _replaced(self) -> StoreError:
        return StoreError(f"{self.name} was replaced while it was being read.", "run it again.")


def _strong_etag(reply: requests.Response) -> str | None:
    """Return the reply's strong ETag, or None.

    A compressed reply has none, since its ETag and ranges refer to the compressed bytes.
    """
    etag, is_plain = reply.headers.get("ETag"), reply.headers.get("Content-Encoding", "") in ("", "identity")
    return etag if etag and is_plain and not etag.startswith("W/") else None


def _size_of_whole(reply: requests.Response, start: int, stop: int = _HEAD_BYTES) -> int | None:
    """Return the whole file's size if the reply holds the range from `start` to `stop`, or else None."""
    found = re.fullmatch(rf"bytes {start}-(\d+)/(\d+)", reply.headers.get("Content-Range", ""))
    if reply.status_code != 206 or not found or int(found[1]) + 1 not in (stop, min(stop, int(found[2]))):
        return None
    return int(found[2])


def _body(reply: requests.Response, length: int) -> bytes:
    content: bytes = reply.raw.read(length)
    # Reading to the very end frees the connection for the next request.
    if len(content) != length or reply.raw.read(1):
        raise requests.ConnectionError(f"the reply did not have the {length:,} bytes that it announced.")
    return content


def _download(name: str, reply: requests.Response) -> LocalFile:
    if reply.status_code != 200:
        raise StoreError(f"cannot read {name}: the server answered {reply.status_code} {reply.reason}.")
    size = reply.headers.get("Content-Length", "")
    with scratch_folder() as folder, track("Downloading", int(size) if size.isdecimal() else 0) as advance:
        with os_errors("download", name):
            file = (folder / "download").open("wb", buffering=0)
        with file:
            # The errors of requests are OSErrors too, so only the writes are within `os_errors`.
            for chunk in reply.iter_content(MIB):
                rest = memoryview(chunk)
                with os_errors("download", name):
                    while rest:
                        rest = rest[file.write(rest) :]
                advance(len(chunk))
        # The file stays readable after its folder is deleted, because it is open.
        return LocalFile(folder / "download", name)
