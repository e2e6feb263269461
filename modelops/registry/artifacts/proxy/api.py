"""Requests to the artifact proxy, and a memory of whether the storage behind it can be reached directly."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, Literal, TypeAlias, get_args
from urllib.parse import quote

import requests

from modelops.base.errors import MissingError, StoreError
from modelops.base.text import without_credentials
from modelops.registry.client.failures import CREDENTIALS_HINT
from modelops.registry.client.store import Store
from modelops.storage.http.presigned import SignedUrl
from modelops.storage.http.requests import accepted

Direction: TypeAlias = Literal["DOWNLOAD", "UPLOAD"]

_REMEMBERED_SECONDS = 300
_NO_SUCH_FILE = re.compile(r"RESOURCE_DOES_NOT_EXIST|NoSuchKey|\(404\)")
_PERMISSIONS = {"write": "EDIT", "upload": "EDIT", "delete": "MANAGE"}
_routes: dict[tuple[str, Direction], tuple[bool, float]] = {}


class SignedOnlyError(StoreError):
    """The server does not relay file contents, so files can move only through signed URLs to its storage."""


@dataclass(frozen=True)
class ProxiedFile:
    """The proxy requests for one file. They use MLflow's client, with its credentials, retries and timeouts."""

    store: Store
    server: str = field(repr=False)
    """The URL up to `/mlflow-artifacts`."""
    root: str
    """The root path as it appears in the artifact URI, so it is already URL-encoded."""
    path: str
    name: str
    """The name that messages use for the file."""

    def goes_directly(self, direction: Direction) -> bool | None:
        """Whether signed URLs are allowed and work in this direction, or None if they have not been tried recently."""
        if os.environ.get(f"MLFLOW_ENABLE_PROXY_MULTIPART_{direction}", "").lower() in ("false", "0"):
            return False
        works, until = _routes.get((self.server, direction), (None, 0))
        return works if time.monotonic() < until else None

    def remember(self, works: bool, *directions: Direction) -> None:
        """Remember for a while whether signed URLs work.

        A job then waits on a blocked route only once, and a worker still notices when the route opens.
        """
        for direction in directions:
            _routes[self.server, direction] = (works, time.monotonic() + _REMEMBERED_SECONDS)

    def get(self, headers: Mapping[str, str]) -> requests.Response:
        headers = {"Accept-Encoding": "identity", **headers}
        return self._request("read", "GET", "artifacts", self.path, stream=True, extra_headers=headers)

    def put(self, body: bytes | IO[bytes]) -> None:
        self._request("write", "PUT", "artifacts", self.path, data=body)

    def sign_download(self, **options: Any) -> SignedUrl:
        return _signed(self._json(self._request("read", "GET", "presigned", self.path, **options), "url"))

    def begin_upload(self, parts: int, **options: Any) -> tuple[str | None, list[SignedUrl]]:
        """Start a multipart upload. Returns its id (None on Azure) and a signed URL for each part."""
        found = self._json(self._about_upload("create", {"num_parts": parts}, **options), "credentials")
        ordered = sorted(found["credentials"], key=lambda item: int(item["part_number"]))
        return found.get("upload_id"), list(map(_signed, ordered))

    def complete_upload(self, upload_id: str | None, parts: list[dict[str, Any]]) -> None:
        self._about_upload("complete", {"upload_id": upload_id, "parts": parts})

    def abort_upload(self, upload_id: str | None) -> None:
        # A 500 is not retried: it means that the upload is already gone, or that the server may not cancel uploads.
        self._about_upload("abort", {"upload_id": upload_id}, retry_codes=(429, 502, 503, 504))

    def _about_upload(self, verb: str, body: Mapping[str, Any], **options: Any) -> requests.Response:
        folder, _, name = self.path.rpartition("/")
        return self._request("write", "POST", f"mpu/{verb}", folder, json={"path": name, **body}, **options)

    def _request(self, action: str, method: str, service: str, path: str, **options: Any) -> requests.Response:
        endpoint = "/".join(filter(None, ["/mlflow-artifacts", service, self.root, quote(path, errors="replace")]))
        with self.store.client(f"{action} {self.name}"):
            from mlflow.utils.credentials import get_default_host_creds
            from mlflow.utils.rest_utils import http_request

            reply: requests.Response = http_request(
                get_default_host_creds(self.server), endpoint, method, raise_on_status=False, **options
            )
            text = reply.text if reply.status_code >= 400 else ""
        if action == "read" and _NO_SUCH_FILE.search(text):
            raise MissingError(f"{self.name} does not exist.")
        if "artifacts_presigned_only" in text:
            for direction in get_args(Direction):
                _routes.pop((self.server, direction), None)
            raise SignedOnlyError(
                f"cannot {action} {self.name}: the server passes on no files, and its storage was not reached.",
                "check the route from here to the storage, and unset any MLFLOW_ENABLE_PROXY_MULTIPART_ setting.",
            )
        if service == "presigned" and reply.status_code == 404:
            raise StoreError(f"cannot {action} {self.name}: the server signs no URLs.")
        return checked(reply, action, self.name)

    def _json(self, reply: requests.Response, key: str) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(found := reply.json(), dict) and found.get(key):
                return found
        raise StoreError(f"cannot reach {self.name}: the server gave no signed URL.")


def checked(reply: requests.Response, action: str, name: str) -> requests.Response:
    """Return the proxy's reply if it succeeded. Otherwise raise an error that names `action` and the file `name`."""
    return reply if reply.ok else accepted(reply, action, name, _hint(reply.status_code, action), _message_in(reply))


def _signed(found: Mapping[str, Any]) -> SignedUrl:
    from mlflow.environment_variables import MLFLOW_S3_IGNORE_TLS

    return SignedUrl(found["url"], found.get("headers") or {}, not MLFLOW_S3_IGNORE_TLS.get())


def _message_in(reply: requests.Response) -> str:
    with suppress(ValueError, AttributeError):
        body = reply.json()
        return without_credentials(" ".join(str(body.get("message") or body.get("detail") or "").split()))[:300]
    return ""


def _hint(status: int, action: str) -> str:
    if status == 401:
        return CREDENTIALS_HINT
    if status == 403:
        return f"this needs {_PERMISSIONS.get(action, 'READ')} permission on the experiment that holds it."
    if status == 413:
        return "raise the limit on a request's size in the web server that stands before MLflow."
    return "check the path, and that the server runs with --serve-artifacts."
