"""Streaming a file to the storage behind the proxy, and finishing it through the server if that stops working."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from modelops.base.errors import ModelopsError, StoreError
from modelops.registry.artifacts.proxy.api import ProxiedFile, SignedOnlyError
from modelops.registry.artifacts.proxy.unfinished import forget_upload, note_upload
from modelops.storage.http.presigned import SignedUrl, UrlRefusedError, put_part, vouches_for
from modelops.storage.local import LocalLocation
from modelops.storage.location import Location
from modelops.storage.parts import PartUpload
from modelops.storage.scratch import scratch_folder
from modelops.tensors.dtypes import Chunk
from modelops.tensors.streams import Sink, read_chunks


def takes_parts(folder: ProxiedFile) -> bool:
    """Whether multipart uploads from here reach the storage.

    The server's word is unreliable, so a test part is sent.
    """
    if (known := folder.goes_directly("UPLOAD")) is not None:
        return known
    probe = replace(folder, path=f"{folder.path.rpartition('/')[0]}/modelops-probe".lstrip("/"))
    try:
        upload_id, urls = probe.begin_upload(1, max_retries=0)
    except ModelopsError:
        folder.remember(False, "UPLOAD")
        return False
    try:
        put_part(folder.name, urls[0], b"\0", is_first_contact=True)
        folder.remember(True, "UPLOAD")
    except UrlRefusedError:
        folder.remember(False, "UPLOAD")
    except ModelopsError:
        folder.remember(False, "UPLOAD", "DOWNLOAD")
    finally:
        with suppress(ModelopsError):
            probe.abort_upload(upload_id)
    return bool(folder.goes_directly("UPLOAD"))


class _PartsFailedError(Exception):
    """The multipart upload cannot continue."""


class ProxyUpload(PartUpload):
    """A multipart upload that continues in a local file if its parts can no longer be sent.

    The server signs an upload's URLs only once, for an hour, and a stream may outlast them.

    Args:
        file: The file to upload to.
        place: That file as a `Location`, through which it is read back or deleted.
        send_file: Uploads a finished file with MLflow's own transfer.
    """

    def __init__(self, file: ProxiedFile, place: Location, send_file: Callable[[Path], None], size: int) -> None:
        super().__init__(size)
        self._file, self._place, self._send_file = file, place, send_file
        self._id: str | None = None
        self._urls: list[SignedUrl] = []
        self._sent: dict[int, tuple[int, int]] = {}
        """Each part's size and CRC, by its number."""
        self._unconfirmed: set[int] = set()
        """The parts whose ETag does not show that they arrived intact."""
        self._rest: _LocalRest | None = None
        self._cleanup = ExitStack()

    @contextmanager
    def sink(self) -> Iterator[Sink]:
        with self._cleanup, super().sink() as sink:
            yield sink

    def write(self, chunk: Chunk) -> None:
        if self._rest is not None:
            self._rest.sink.write(chunk)
            return
        try:
            super().write(chunk)
        except _PartsFailedError:
            self._go_on_locally()

    def finish(self) -> None:
        if self._rest is None:
            with suppress(_PartsFailedError):
                super().finish()
                if self._unconfirmed:
                    self._read_back(sorted(self._unconfirmed), lambda chunk: None)
                return
        rest = self._rest or self._go_on_locally()
        rest.writing.close()
        self._send_file(rest.path)

    def send_whole(self, body: bytes) -> None:
        try:
            self._file.put(body)
        except SignedOnlyError:
            raise _PartsFailedError from None

    def begin(self) -> None:
        if not takes_parts(self._file):
            raise _PartsFailedError
        self._id, self._urls = self._file.begin_upload(self.most_parts)
        self.is_begun = True
        note_upload(self._file, self._id)

    def send_part(self, number: int, body: bytes) -> dict[str, Any]:
        if number > len(self._urls):
            raise _PartsFailedError
        self._sent[number] = len(body), zlib_ng.crc32(body)
        try:
            etag = put_part(self._file.name, self._urls[number - 1], body)
        except ModelopsError as error:
            if not isinstance(error, UrlRefusedError):
                self._file.remember(False, "UPLOAD", "DOWNLOAD")
            raise _PartsFailedError from None
        if not vouches_for(etag, body):
            self._unconfirmed.add(number)
        # For Azure, the server reads the part's id out of its URL.
        return {"part_number": number, "etag": etag, "url": self._urls[number - 1].url}

    def complete(self) -> None:
        self._file.complete_upload(self._id, self.receipts)
        self._end()

    def cancel(self) -> None:
        self._file.abort_upload(self._id)
        self._end()

    def _end(self) -> None:
        self.is_begun = False
        forget_upload(self._file)

    def _go_on_locally(self) -> "_LocalRest":
        unsent = self.stop()
        folder = self._cleanup.enter_context(scratch_folder())
        self._rest = _LocalRest(folder / "upload")
        self._cleanup.push(self._rest.writing)
        if self.receipts:
            self._take_back_parts(self._rest.sink)
        elif self.is_begun:
            with suppress(ModelopsError):
                self.cancel()
        for chunk in unsent:
            self._rest.sink.write(chunk)
        return self._rest

    def _take_back_parts(self, sink: Sink) -> None:
        """Download the parts sent so far into `sink`.

        Parts cannot be read, so the upload is first completed as a partial file, which the whole file will replace.
        """
        self.complete()
        self._read_back(range(1, len(self.receipts) + 1), sink.write)

    def _read_back(self, numbers: Iterable[int], take: Callable[[Chunk], object]) -> None:
        """Pass these parts of the completed file to `take`. If one is not as it was sent, the file is deleted."""
        self._cleanup.push(self._remove_if_failed)
        changed = StoreError(f"a part of {self._file.name} came back changed.", "run it again.")
        with closing(self._place.open()) as stored:
            if stored.size != sum(self._sent[receipt["part_number"]][0] for receipt in self.receipts):
                raise changed
            for number in numbers:
                (size, expected), crc = self._sent[number], 0
                for chunk in read_chunks(stored, (number - 1) * self.part_bytes, size):
                    crc = zlib_ng.crc32(chunk, crc)
                    take(chunk)
                if crc != expected:
                    raise changed

    def _remove_if_failed(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            with suppress(ModelopsError):
                self._place.remove()


class _LocalRest:
    def __init__(self, path: Path) -> None:
        self.path, self.writing = path, ExitStack()
        self.sink = self.writing.enter_context(LocalLocation(path).create())
