"""Reading and writing object storage through URLs that someone else has signed."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import requests

from modelops.base.errors import StoreError
from modelops.base.limits import MIB
from modelops.storage.http.requests import EXPIRED_STATUSES, Get, Shortcut, new_session, reconnecting

_FIRST_TIMEOUTS = (3, 5)
_PART_TIMEOUTS = (30, 60)


@dataclass(frozen=True)
class SignedUrl:
    """A presigned URL. Anyone who has it can reach the file, so it is never shown or stored."""

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    verify: bool
    """Whether to check the storage's certificate."""


class UrlRefusedError(StoreError):
    """The storage refused a signed URL, for example because it has expired. A rerun gets a new one."""


def signed_get(name: str, first: SignedUrl, sign: Callable[[], SignedUrl]) -> Get:
    """Read the file `name` through the `first` URL, and then through a new one whenever the last has expired."""
    session, unused = new_session(), [first]

    def with_new_url(headers: Mapping[str, str]) -> requests.Response:
        signed = unused.pop() if unused else sign()
        return session.get(
            signed.url,
            headers={**signed.headers, **headers},
            stream=True,
            timeout=_FIRST_TIMEOUTS,
            verify=signed.verify,
        )

    get = Shortcut(session, with_new_url, verify=first.verify)
    return lambda headers: _accepted(get(headers), f"read {name}")


def put_part(name: str, signed: SignedUrl, body: bytes, *, is_first_contact: bool = False) -> str:
    """Send one part of the file `name`, and return its ETag. The caller must check that it arrived intact."""
    # No checksum goes with it: the URL was signed without one, and S3 may refuse a header that is not signed.
    headers, timeout = signed.headers, _FIRST_TIMEOUTS if is_first_contact else _PART_TIMEOUTS

    def attempt() -> str:
        reply = new_session().put(signed.url, _Pieces(body), headers=headers, timeout=timeout, verify=signed.verify)
        return _accepted(reply, f"write {name}").headers.get("ETag", "")

    return reconnecting(f"write {name}", attempt, is_first_contact=is_first_contact)


def vouches_for(etag: str, body: bytes) -> bool:
    """Whether a part's ETag is its MD5, which shows that it arrived intact.

    False proves nothing. Under a KMS key the ETag is another value, and Azure gives none.
    """
    return etag.strip('"').lower() == hashlib.md5(body, usedforsecurity=False).hexdigest()


@dataclass(frozen=True)
class _Pieces:
    """A request body that is sent in small pieces.

    A socket's timeout applies to each piece, and a whole part could exceed it on a slow connection.
    """

    body: bytes

    def __len__(self) -> int:
        return len(self.body)

    def __iter__(self) -> Iterator[bytes]:
        return (self.body[start : start + MIB] for start in range(0, len(self.body), MIB))


def _accepted(reply: requests.Response, action: str) -> requests.Response:
    if reply.status_code < 300 or (reply.status_code in (412, 416) and reply.request.method == "GET"):
        return reply
    reply.close()
    kind = UrlRefusedError if reply.status_code in EXPIRED_STATUSES else StoreError
    raise kind(f"cannot {action}: the server's storage answered {reply.status_code} {reply.reason}.", "run it again.")
