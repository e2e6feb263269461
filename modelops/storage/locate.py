"""From a path or URL to the storage that holds it."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

from modelops.base.errors import InputError
from modelops.base.refs import HubPath
from modelops.base.text import without_credentials
from modelops.storage.fence import Fence
from modelops.storage.local import LocalLocation
from modelops.storage.location import Location


def locate(uri: str, fence: Fence) -> Location:
    """Return the `Location` for a path or URL. It refuses places outside `fence`, even through links or redirects."""
    try:
        if uri.startswith("s3://"):
            from modelops.storage.s3.location import S3Location

            fence.require_inside(uri)
            return S3Location(uri)
        if uri.startswith(("http://", "https://")):
            from modelops.storage.http.location import HttpLocation

            fence.require_inside(uri)
            return HttpLocation(uri, fence)
        if uri.startswith("hf://"):
            from modelops.storage.hub import HubLocation

            fence.require_inside(uri)
            return HubLocation.pinned(HubPath.parse(uri))
        path = Path(unquote(urlsplit(uri).path) if uri.startswith("file:") else uri)
    except ValueError as error:
        raise InputError(f"{without_credentials(uri)} is not a valid URL: {error}.") from None
    return LocalLocation(path, fence)
