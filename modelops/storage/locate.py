"""From a path or URL to the storage that holds it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from modelops.core.errors import InputError
from modelops.core.text import without_credentials
from modelops.storage.fence import Fence, current_fence
from modelops.storage.local import LocalLocation
from modelops.storage.location import Location


def locate(uri: str) -> Location:
    fence = current_fence.get()
    try:
        if uri.startswith("s3://"):
            from modelops.storage.s3 import S3Location

            fence.require_inside(uri)
            return S3Location(uri)
        if uri.startswith(("http://", "https://")):
            from modelops.storage.http import HttpLocation

            fence.require_inside(uri)
            return HttpLocation(uri, fence)
        path = Path(unquote(urlsplit(uri).path) if uri.startswith("file:") else uri)
    except ValueError as error:
        raise InputError(f"{without_credentials(uri)} is not a valid URL: {error}.") from None
    return LocalLocation(path, fence)


@contextmanager
def only_within(prefixes: Sequence[str]) -> Iterator[None]:
    """Make `locate` refuse places outside these paths and URIs, as well as links and redirects that lead out."""
    token = current_fence.set(Fence(tuple(prefixes)))
    try:
        yield
    finally:
        current_fence.reset(token)
