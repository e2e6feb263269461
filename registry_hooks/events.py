"""From a delivery's body to a pointer at a version. Nothing else that the body claims is believed."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from modelops.base.errors import InputError
from modelops.registry.client.hook_tags import OWN_PREFIX

Kind: TypeAlias = Literal["version", "alias", "tag"]

KINDS: dict[str, Kind] = {
    "model_version.created": "version",
    "model_version_alias.created": "alias",
    "model_version_tag.set": "tag",
}
# MLflow's test events carry no marker, only these made-up values on version 1 of `example_model`.
_TEST_VALUES = {"source": "models:/123", "alias": "example_alias", "key": "example_key"}


@dataclass(frozen=True)
class Event:
    kind: Kind
    name: str
    number: int
    subject: str | None = None
    """The alias or the tag key that the event is about. None for a new version."""


def parse_event(body: bytes) -> Event | None:
    """Parse a delivery's body. Returns None for a well-formed event that can never start a rule."""
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        raise InputError("the body is not JSON.") from None
    if not isinstance(document, dict) or not isinstance(data := document.get("data"), dict):
        raise InputError("the body is not an object with `entity`, `action` and `data`.")
    kind = KINDS.get(f"{_text(document, 'entity')}.{_text(document, 'action')}")
    if kind is None:
        return None
    name, version = _text(data, "name"), data.get("version")
    if not isinstance(version, str | int) or not re.fullmatch(r"[0-9]{1,10}", str(version)):
        raise InputError("`version` is not a version number.")
    subject = None if kind == "version" else _text(data, "alias" if kind == "alias" else "key")
    is_test = name == "example_model" and any(data.get(key) == value for key, value in _TEST_VALUES.items())
    if is_test or (kind == "tag" and str(subject).startswith(OWN_PREFIX)):
        return None
    return Event(kind, name, int(version), subject)


def _text(body: dict[str, Any], key: str) -> str:
    value = body.get(key)
    if not isinstance(value, str) or not re.fullmatch(r"[^\x00\ud800-\udfff]{1,1000}", value):
        raise InputError(f"`{key}` is missing or is not a name.")
    return value
