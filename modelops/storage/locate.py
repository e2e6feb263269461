"""From a path or URL to the storage that holds it."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

from modelops.core.errors import InputError
from modelops.core.text import without_credentials
from modelops.storage.local import LocalLocation
from modelops.storage.location import Location


def locate(uri: str) -> Location:
    try:
        if uri.startswith("s3://"):
            from modelops.storage.s3 import S3Location

            return S3Location(uri)
        if uri.startswith(("http://", "https://")):
            from modelops.storage.http import HttpLocation

            return HttpLocation(uri)
        if uri.startswith("file:"):
            return LocalLocation(Path(unquote(urlsplit(uri).path)))
    except ValueError as error:
        raise InputError(f"{without_credentials(uri)} is not a valid URL: {error}.") from None
    return LocalLocation(Path(uri))
