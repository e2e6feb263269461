"""HTTP requests: shared connections, retries, and errors that never show a URL's signature."""

import functools
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import requests
import urllib3
from requests.adapters import HTTPAdapter

from modelops.base.errors import InputError, MissingError, ModelopsError, PermanentError, StoreError
from modelops.base.text import without_credentials

T = TypeVar("T")
Get: TypeAlias = Callable[[Mapping[str, str]], requests.Response]
"""A function that requests one file with the given headers, and returns the reply with its body unread."""

TIMEOUTS = (5, 9)
EXPIRED_STATUSES = (400, 401, 403, 404, 410)
"""The statuses with which servers refuse an expired signed URL."""
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_LONGEST_WAIT_SECONDS = 60


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        try:
            return min(super().parse_retry_after(retry_after), _LONGEST_WAIT_SECONDS)
        except urllib3.exceptions.InvalidHeader:
            return 0


@functools.cache
def _adapter(process: int) -> HTTPAdapter:
    """Return one process's connection pool. A forked child must not share its parent's connections."""
    # Only error statuses are retried here. To retry a broken connection, urllib3 would log the URL and its signature.
    retry = _Retry(
        total=4,
        connect=0,
        read=False,
        other=0,
        status_forcelist=_BUSY_STATUSES,
        backoff_factor=0.3,
        raise_on_status=False,
    )
    return HTTPAdapter(pool_maxsize=32, max_retries=retry)


def new_session() -> requests.Session:
    """Return a session with its own cookies. It shares the process's connection pool, so do not close it."""
    session = requests.Session()
    session.headers["Accept-Encoding"] = "identity"
    for scheme in ("http://", "https://"):
        session.mount(scheme, _adapter(os.getpid()))
    return session


def reconnecting(action: str, attempt: Callable[[], T], *, is_first_contact: bool = False) -> T:
    """Call `attempt`, and retry if its connection breaks. With `is_first_contact`, a timeout is not retried."""
    pauses = [0.0, 0.5]
    while True:
        try:
            return attempt()
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            failure = _failure(action, error)
            if not (pauses and failure.retryable) or (is_first_contact and isinstance(error, requests.Timeout)):
                raise failure from None
        time.sleep(pauses.pop(0))


def _failure(action: str, error: Exception) -> ModelopsError:
    message = f"cannot {action}: {without_credentials(str(error))}"
    if "CERTIFICATE_VERIFY_FAILED" in message:
        return PermanentError(message, "name the server's certificate authority in REQUESTS_CA_BUNDLE.")
    if isinstance(error, requests.TooManyRedirects):
        return PermanentError(message, "check the URL.")
    return (InputError if isinstance(error, ValueError) else StoreError)(message)


def accepted(reply: requests.Response, action: str, name: str, hint: str, detail: str = "") -> requests.Response:
    """Return `reply`, or raise if the server refused to `action` the file `name`. `hint` is for a permanent refusal."""
    code = reply.status_code
    if code < 400 or code in (412, 416):  # those two concern only a range, and the caller handles them
        return reply
    reply.close()
    answer = f"the server answered {code} {reply.reason}" + (f" ({detail})" if detail else "")
    if code in (404, 410) and action == "read":
        raise MissingError(f"{name} does not exist: {answer}.", "check the URL.")
    if code in _BUSY_STATUSES or code > 501:
        raise StoreError(f"cannot {action} {name}: {answer}.", "run it again later.")
    raise PermanentError(f"cannot {action} {name}: {answer}.", hint)


class Shortcut:
    """A `Get` that reuses the final URL that `long_way` reached, and calls `long_way` again once that URL expires."""

    def __init__(self, session: requests.Session, long_way: Get, *, verify: bool = True) -> None:
        self._session, self._long_way, self._verify = session, long_way, verify
        self._known: tuple[requests.PreparedRequest, Mapping[str, Any]] | None = None

    def __call__(self, headers: Mapping[str, str]) -> requests.Response:
        if self._known is not None:
            request, settings = self._known
            request = request.copy()
            request.headers.update(headers)
            reply = self._session.send(request, timeout=TIMEOUTS, **settings)
            if reply.status_code not in EXPIRED_STATUSES:
                return reply
            reply.close()
        reply = self._long_way(headers)
        # The last request of a redirect holds only the credentials that its host is meant to see.
        request = reply.request.copy()
        for name in headers:
            request.headers.pop(name, None)
        self._known = request, self._session.merge_environment_settings(request.url, {}, True, self._verify, None)
        return reply
