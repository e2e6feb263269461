"""What hooks leave on versions: on an output, the rules that led to it, and on a source, how each rule ended."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from modelops.core.errors import ModelopsError, StoreError
from modelops.core.stored import read_record
from modelops.registry import tags
from modelops.registry.store import Store
from modelops.registry.versions import Version, find_version, tag_version

FORMAT = 1
OWN_PREFIX = "modelops."
RULES = "modelops.rules"
"""A JSON list of rule names, first to last."""
SOURCE_TIME = "modelops.source_time"
"""When the version that set off those rules was created, in milliseconds since 1970."""
OUTCOME = "modelops.hook."
"""Followed by the rule's name."""


@dataclass(frozen=True)
class HookOutcome:
    """How one rule ended on one version."""

    status: Literal["created", "reused", "unchanged", "deleted", "skipped", "failed"]
    result: str | None = None
    """The version that it made, such as `jasper@v7`."""
    run_id: str | None = None
    reason: str | None = None
    hint: str | None = None
    exit_code: int = 0
    rule_key: str | None = None
    """Of the rule as it was then. None if the same rule may well end otherwise next time."""
    work_key: str | None = None
    """Of only those parts of the rule that decide what it makes."""
    result_id: str | None = None
    permanent: bool = False
    """The registry or the storage refused, and will again. Release 1 took every such failure for an outage."""
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "HookOutcome":
        return read_record(cls, stored, "a hook's outcome", FORMAT)

    def as_json(self) -> dict[str, Any]:
        return {**{key: value for key, value in asdict(self).items() if value}, "format": FORMAT}

    @property
    def retryable(self) -> bool:
        return self.exit_code == StoreError.exit_code and not self.permanent


def rules_behind(version: Version) -> list[str]:
    """A copy has its original's list, as it should: the same rules led to its contents."""
    found = _json_in(version.tags.get(RULES, ""))
    return [str(name) for name in found] if isinstance(found, list) else []


def source_time(version: Version) -> int | None:
    text = version.tags.get(SOURCE_TIME, "")
    return int(text) if version.is_ours and text.isdecimal() and len(text) < 20 else None


def output_tags(source: Version, rule: str) -> dict[str, str]:
    return {RULES: json.dumps([*rules_behind(source), rule]), SOURCE_TIME: str(source_time(source) or source.created)}


def outcomes(version: Version) -> dict[str, HookOutcome]:
    """By rule. Those that a copy took over from its original are left out."""
    found = {}
    for key, value in version.tags.items():
        body = _json_in(value) if key.startswith(OUTCOME) else None
        if isinstance(body, dict) and body.get("source_id") == version.id:
            with suppress(ModelopsError):
                found[key.removeprefix(OUTCOME)] = HookOutcome.of(body)
    return found


def record_outcome(store: Store, version: Version, rule: str, outcome: HookOutcome) -> None:
    # Warnings can be many, and a tag is shown whole on the version's page.
    value = json.dumps({**replace(outcome, warnings=()).as_json(), "source_id": version.id})
    tag_version(store, version, OUTCOME + rule, value)


def _json_in(text: str) -> Any:
    """Anyone can edit a tag, and one spoilt tag must not stop a sweep of the registry."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def recency(store: Store, version: Version) -> tuple[int, int]:
    """When its source was registered. In a chain that is the first source, as later ones can overtake each other."""
    time = source_time(version)
    if time is None and (parent := _parent(store, version)) is not None:
        time = source_time(parent) or parent.created
    return time or version.created, version.number


def _parent(store: Store, version: Version) -> Version | None:
    name, _, number = version.tags.get(tags.PARENT, "").rpartition("@v")
    if not (version.is_ours and tags.PARENT_ID in version.tags and number.isdecimal()):
        return None
    parent = find_version(store, name, int(number))
    return parent if parent and parent.id == version.tags[tags.PARENT_ID] else None
