"""What hooks leave on versions: on an output, the rules that led to it, and on a source, how each rule ended."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from modelops.base.errors import ModelopsError, StoreError
from modelops.records.stored import read_record
from modelops.registry.client import tags
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, find_version, tag_version

FORMAT = 1
OWN_PREFIX = "modelops."
RULES = "modelops.rules"
"""The tag with the names of the rules that led to a version, as a JSON list from first to last."""
SOURCE_TIME = "modelops.source_time"
"""The tag with the creation time of the version that triggered the first of those rules, in milliseconds since 1970."""
OUTCOME = "modelops.hook."
"""The prefix of the tag that holds a rule's outcome. The rule's name follows it."""


@dataclass(frozen=True)
class HookOutcome:
    """How one rule ended on one version."""

    status: Literal["created", "reused", "unchanged", "deleted", "skipped", "failed"]
    result: str | None = None
    """The version that the rule made, such as `jasper@v7`."""
    run_id: str | None = None
    reason: str | None = None
    hint: str | None = None
    exit_code: int = 0
    rule_key: str | None = None
    """The rule's `key` when it ran. None if running the same rule again may well give another outcome."""
    work_key: str | None = None
    """The rule's `work_key` when it ran, which covers only the parts that decide what it makes."""
    result_id: str | None = None
    permanent: bool = False
    """Whether the registry or the storage refused in a way that no retry can fix.

    Release 1 treated every such failure as an outage.
    """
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
    """The names of the rules that led to this version. A copy rightly has its original's list."""
    found = _json_in(version.tags.get(RULES, ""))
    return [str(name) for name in found] if isinstance(found, list) else []


def source_time(version: Version) -> int | None:
    text = version.tags.get(SOURCE_TIME, "")
    return int(text) if version.is_ours and text.isdecimal() and len(text) < 20 else None


def output_tags(source: Version, rule: str) -> dict[str, str]:
    return {RULES: json.dumps([*rules_behind(source), rule]), SOURCE_TIME: str(source_time(source) or source.created)}


def outcomes(version: Version) -> dict[str, HookOutcome]:
    """The outcomes tagged on a version, keyed by rule name, without those that a copy inherited from its original."""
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
    """Parse a tag's JSON, or return None.

    Anyone can edit a tag, and a bad one must not stop a sweep of the registry.
    """
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def recency(store: Store, version: Version) -> tuple[int, int]:
    """A sort key for versions: when the version's source was registered, and then its own number.

    In a chain of rules the first source counts, since later results can overtake each other.
    """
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
