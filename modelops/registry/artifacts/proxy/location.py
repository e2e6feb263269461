"""Files behind the proxy. They move straight to and from its storage where that works, and otherwise through it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import requests

from modelops.base.errors import MissingError, ModelopsError
from modelops.base.limits import MIB
from modelops.registry.artifacts.proxy.api import ProxiedFile, checked
from modelops.registry.artifacts.proxy.unfinished import forget_upload, noted_uploads
from modelops.registry.artifacts.proxy.upload import ProxyUpload, takes_parts
from modelops.registry.artifacts.repository import RepositoryLocation
from modelops.storage.http.file import open_web_file
from modelops.storage.http.presigned import UrlRefusedError, signed_get
from modelops.storage.local import os_errors
from modelops.storage.location import Location, OpenFile
from modelops.tensors.streams import Sink

_STRUCTURE_BYTES = 16 * MIB
_LARGE_BYTES = 16 * MIB


class ProxyLocation(RepositoryLocation):
    """A path behind the artifact proxy.

    Its files have no `identity`, because each route gives a different ETag and a job's key must not depend on the
    route.
    """

    @property
    def is_streamed(self) -> bool:
        return takes_parts(self._file)

    def open(self) -> OpenFile:
        # The server is slower than a local disk, so whoever reads more than a file's structure is given a copy.
        return self._open_directly() or open_web_file(self.uri, self._file.get, ranged_bytes=_STRUCTURE_BYTES)

    def create(self, size: int = 0) -> AbstractContextManager[Sink]:
        return ProxyUpload(self._file, self, self._send_file, size).sink()

    def put(self, file: Path) -> None:
        if file.stat().st_size >= _LARGE_BYTES and self.is_streamed:
            Location.put(self, file)
        else:
            self._send_file(file)

    def abort_uploads(self) -> None:
        with suppress(ModelopsError):  # a folder can outlive its run or logged model
            for path, upload_id in noted_uploads(self._file):
                with suppress(ModelopsError):  # it may have ended before its job could say so
                    (file := replace(self._file, path=path)).abort_upload(upload_id)
                    forget_upload(file)

    def remove(self) -> None:
        self.abort_uploads()
        super().remove()

    def _open_directly(self) -> OpenFile | None:
        file = self._file
        if file.goes_directly("DOWNLOAD") is False:
            return None
        try:
            first = file.sign_download(max_retries=0)
        except MissingError:
            raise
        except ModelopsError:
            file.remember(False, "DOWNLOAD")
            return None
        try:
            return open_web_file(self.uri, signed_get(self.uri, first, file.sign_download))
        except UrlRefusedError:
            file.remember(False, "DOWNLOAD")
        except ModelopsError:
            file.remember(False, "DOWNLOAD", "UPLOAD")
        return None

    def _send_file(self, path: Path) -> None:
        if self._file.goes_directly("UPLOAD") is not False:
            super().put(path)
            return
        # If the server prefers signed URLs, MLflow's client would try the closed route again.
        with os_errors("read", path), path.open("rb") as content:
            self._file.put(content)

    @contextmanager
    def _repository(self, action: str) -> Iterator[Any]:
        with super()._repository(action) as repository:
            try:
                yield repository
            except requests.HTTPError as error:
                if error.response is not None and error.response.status_code in (401, 403):
                    checked(error.response, action.partition(" ")[0], self.uri)
                raise

    @cached_property
    def _file(self) -> ProxiedFile:
        with self._repository(f"find {self.uri}") as repository:
            server, _, root = repository.artifact_uri.partition("/mlflow-artifacts/artifacts")
        return ProxiedFile(self._store, server, root.strip("/"), self._path, self.uri)
