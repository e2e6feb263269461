"""Files behind an http(s) URL, and what tells one such file from another."""

import hashlib
import re
from collections.abc import Mapping
from urllib.parse import unquote, urljoin, urlsplit

import requests

from modelops.base.errors import InputError
from modelops.storage.fence import Fence
from modelops.storage.http.file import open_web_file
from modelops.storage.http.requests import TIMEOUTS, Shortcut, accepted, new_session
from modelops.storage.location import Location, OpenFile

_REFUSED_HINT = "it needs a user and password that may read it, or a signature that has not expired; check the URL."
# For each way of signing a URL: the query parameters that identify it, and a pattern for all of its parameters.
_SIGNATURES = (
    ({"x-amz-signature"}, r"x-amz-.*"),
    ({"x-goog-signature"}, r"x-goog-.*"),
    ({"signature", "awsaccesskeyid"}, r"signature|awsaccesskeyid|expires|x-amz-security-token"),
    ({"signature", "googleaccessid"}, r"signature|googleaccessid|expires"),
    ({"signature", "key-pair-id"}, r"signature|key-pair-id|expires|policy"),
    ({"sig", "sv"}, r"sig|s[eiprstv]|s(pr|ip|rt|dd|es|cid|aoid|uoid)|sk(oid|tid|[estv])"),
)
_MAY_CHANGE = re.compile(r"sig|token|expires", re.I)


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
        session, redirected_to = new_session(), None

        def follow(headers: Mapping[str, str]) -> requests.Response:
            nonlocal redirected_to
            hooks = {"response": self._check_redirect}
            reply = session.get(self._url, headers=dict(headers), stream=True, timeout=TIMEOUTS, hooks=hooks)
            redirected_to = reply.url if reply.history else None
            return reply

        def identify(etag: str, size: int) -> str | None:
            resource = _resource_key(self._url, redirected_to)
            return None if resource is None else f"etag:{etag}:{size}:{resource}"

        get = Shortcut(session, follow)
        return open_web_file(
            self.uri, lambda headers: accepted(get(headers), "read", self.uri, _REFUSED_HINT), identify=identify
        )

    def _check_redirect(self, reply: requests.Response, **_: object) -> None:
        if reply.is_redirect:
            self._fence.require_inside(urljoin(reply.url, reply.headers["Location"]))


def _resource_key(url: str, redirected_to: str | None) -> str | None:
    """Return a key for whatever selects the file besides the URL's path, since two files can share an ETag.

    Returns None if that cannot be separated from the parts that change with every request. The file is then identified
    by its hash.
    """
    query = urlsplit(url).query
    choice = _without_signature(query)
    if _MAY_CHANGE.search(choice):
        return None
    if redirected_to is not None:
        target = urlsplit(redirected_to)
        if _without_signature(target.query) == target.query:
            return None
        # The target is a signed object-storage URL, whose path identifies the object.
        return hashlib.sha256(f"{choice} {target.path}".encode(errors="replace")).hexdigest()
    # Stored job keys contain these two forms, so they must not change.
    return "" if query and not choice else hashlib.sha256(choice.encode(errors="replace")).hexdigest()[:8]


def _without_signature(query: str) -> str:
    parameters = [(unquote(item.partition("=")[0]).lower(), item) for item in query.split("&")]
    for marks, signature in _SIGNATURES:
        if marks <= {name for name, _ in parameters}:
            return "&".join(item for name, item in parameters if not re.fullmatch(signature, name))
    return query
