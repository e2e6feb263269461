"""Files behind an http(s) URL: read in ranges where the server allows, and otherwise downloaded first."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote, urljoin, urlsplit

import requests

from modelops.core.errors import InputError, MissingError, StoreError
from modelops.core.limits import MIB
from modelops.core.progress import track
from modelops.core.text import without_credentials
from modelops.storage.fence import Fence
from modelops.storage.local import LocalFile, os_errors
from modelops.storage.location import Location, OpenFile
from modelops.storage.ranged import RangedFile
from modelops.storage.scratch import scratch_folder

_TIMEOUTS = (5, 9)


class HttpLocation(Location):
    def __init__(self, url: str, fence: Fence) -> None:
        self._url, self._fence = url, fence
        self._parts = urlsplit(url)
        self.uri = f"{self._parts.scheme}://{self._parts.netloc.rpartition('@')[2]}{self._parts.path}"

    @property
    def name(self) -> str:
        name = unquote(self._parts.path).replace("\\", "/").replace("\0", "").rpartition("/")[2]
        return name if name.strip(".") else "checkpoint.pt"

    def child(self, path: str) -> Location:
        raise InputError(f"{self.uri} is a file, not a folder.")

    def files(self) -> None:
        return None

    def open(self) -> OpenFile:
        with self._get({"Range": "bytes=0-0"}) as reply:
            etag = reply.headers.get("ETag", "W/")
            total = re.fullmatch(r"bytes 0-0/(\d+)", reply.headers.get("Content-Range", ""))
            if reply.status_code == 200:
                return self._download(reply)
        # Without a strong ETag, nothing would show that two ranges came from the same file.
        if total is None or etag.startswith("W/"):
            with self._get({}) as reply:
                return self._download(reply)

        def fetch(start: int, stop: int) -> bytes:
            with self._get({"Range": f"bytes={start}-{stop - 1}", "If-Match": etag}) as part:
                if part.status_code != 206 or part.headers.get("ETag") != etag or len(part.content) != stop - start:
                    raise StoreError(f"{self.uri} was replaced while it was being read.", "run it again.")
                return part.content

        return RangedFile(self.uri, int(total[1]), f"etag:{etag}:{total[1]}:{self._query_key()}", fetch)

    def _query_key(self) -> str:
        """A query may choose the file, so it is part of the identity, unless it is a signature that changes."""
        if re.search(r"sig|token|expires", self._parts.query, re.I):
            return ""
        return hashlib.sha256(self._parts.query.encode()).hexdigest()[:8]

    def _download(self, reply: requests.Response) -> LocalFile:
        with scratch_folder() as folder, track("Downloading", int(reply.headers.get("Content-Length", 0))) as advance:
            path = folder / "download"
            with os_errors("download", self.uri), path.open("wb") as file, self._errors():
                for chunk in reply.iter_content(MIB):
                    file.write(chunk)
                    advance(len(chunk))
            # The open file outlives its folder.
            return LocalFile(path, self.uri)

    @contextmanager
    def _get(self, headers: dict[str, str]) -> Iterator[requests.Response]:
        headers = {"Accept-Encoding": "identity", **headers}
        hooks = {"response": self._check_redirect}
        with (
            self._errors(),
            requests.get(self._url, headers=headers, stream=True, timeout=_TIMEOUTS, hooks=hooks) as reply,
        ):
            status = f"the server answered {reply.status_code} {reply.reason}"
            if reply.status_code in (404, 410):
                raise MissingError(f"{self.uri} does not exist: {status}.", "check the URL.")
            if reply.status_code >= 400 and reply.status_code not in (412, 416):
                raise StoreError(f"cannot read {self.uri}: {status}.")
            yield reply

    def _check_redirect(self, reply: requests.Response, **_: object) -> None:
        if reply.is_redirect:
            self._fence.require_inside(urljoin(reply.url, reply.headers["Location"]))

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except requests.RequestException as error:
            kind = InputError if isinstance(error, ValueError) else StoreError
            raise kind(f"cannot read {self.uri}: {without_credentials(str(error))}") from None
