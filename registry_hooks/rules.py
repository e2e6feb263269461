"""Rules: which versions each one is for, and what it does to them."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from modelops.jobs.for_hooks import (
    LAYOUT,
    OWN_PREFIX,
    OutputFormat,
    OwnSteps,
    Recipe,
    Validation,
    Version,
    catalogue,
    job_key,
    rules_behind,
)
from registry_hooks.events import Event, Kind

VERSION = "{version}"
"""The placeholder that a rule writes instead of a ref to mean the version that triggered it."""
_SPELLINGS = {True: ("true", "yes", "on"), False: ("false", "no", "off")}


@dataclass(frozen=True)
class ExportAction:
    kind: str
    params: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Rule:
    name: str
    model: str
    layout: str | None = None
    tags: Mapping[str, str | bool] = field(default_factory=dict)
    event: Kind = "version"
    subject: str | None = None
    """The alias or tag that `event` is about. None for any."""
    action: Recipe | ExportAction
    file: str | None = None
    drop_unknown: bool = False
    keep_classes: tuple[str, ...] = ()
    output_format: OutputFormat = field(default_factory=OutputFormat)
    base: str | None = None
    """The ref to transform, when the version that triggered the rule is only another parent."""
    into: str | None = None
    fits: str | None = None
    own_steps: OwnSteps = field(default_factory=OwnSteps)
    folder: Path = Path()
    """The folder of the rules file, from which the rule's relative paths start."""
    destination: str = "{model}"
    alias: str | None = None
    validation: Validation = field(default_factory=Validation)

    def is_woken_by(self, event: Event) -> bool:
        """Whether the event can trigger this rule.

        A new version counts as a tag event too, since MLflow sends none for the tags that it is created with.
        """
        if event.kind == "tag":
            return self.event == "tag" or event.subject in self.tags
        return self.event == event.kind or (self.event, event.kind) == ("tag", "version")

    def is_for_model(self, name: str) -> bool:
        return fnmatchcase(name, self.model)

    def is_for(self, version: Version, aliases: Collection[str]) -> bool:
        """Whether the rule applies to a version, judging by the registry alone.

        The layout of a version that modelops did not make shows only in its file, so it is checked later.
        """
        known_layout = version.tags.get(LAYOUT)
        subjects = aliases if self.event == "alias" else [key for key in version.tags if not key.startswith(OWN_PREFIX)]
        return (
            self.is_for_model(version.name)
            and self.name not in rules_behind(version)
            and (self.layout in (None, known_layout) or known_layout not in catalogue().layouts)
            and all(_is_value(version.tags.get(key), wanted) for key, wanted in self.tags.items())
            and (self.event == "version" or any(self.subject in (None, subject) for subject in subjects))
        )

    @property
    def has_other_base(self) -> bool:
        return self.base not in (None, VERSION)

    def destination_for(self, name: str) -> str:
        return self.destination.replace("{model}", name)

    @cached_property
    def work_key(self) -> str:
        """A hash of the settings that decide what the rule makes.

        Stored outcomes carry this and `key`, so the inputs of both must never change.
        """
        if isinstance(self.action, ExportAction):
            return _key(self.action.kind, self.action.params, self.file)
        calls = [(call.step, call.params, *["optional"] * call.optional) for call in self.action.calls]
        repack = [] if self.output_format == OutputFormat() else [asdict(self.output_format)]
        plugins = [plugin.identity for plugin in self.own_steps.behind(call.step for call in self.action.calls)]
        later = _those_set(base=self.base, into=self.into, plugins=plugins)
        return _key(self.action.to, calls, self.file, self.destination, *sorted(self.keep_classes), *repack, *later)

    @cached_property
    def key(self) -> str:
        """A hash of everything that could make the rule end differently on a version that it has already seen."""
        checks = self.validation
        # The manifest's folder is left out, because it differs between machines.
        gates: list[object] = [checks.evaluate and checks.evaluate.name, checks.part, checks.drift, checks.samples]
        gates += map(str, checks.requirements)
        script = checks.function.script if checks.function else None
        function = checks.function and script and (checks.function.name, script.text, script.neighbour_hashes)
        gates += _those_set(function=function, fits=self.fits)
        return _key(self.work_key, self.layout, self.drop_unknown, self.alias, gates)


@dataclass(frozen=True)
class Rules:
    by_name: Mapping[str, Rule]
    allow_sources: tuple[str, ...] = ()


def _is_value(found: str | None, wanted: str | bool) -> bool:
    """Whether a tag has the wanted value.

    YAML reads a bare `yes` as true, so a boolean matches any of its spellings.
    """
    return found is not None and (found.lower() in _SPELLINGS[wanted] if isinstance(wanted, bool) else found == wanted)


def _those_set(**settings: object) -> list[tuple[str, object]]:
    """The settings that are in use. Leaving out the others keeps a rule's key as it was before they existed."""
    return [(name, value) for name, value in settings.items() if value]


def _key(*parts: Any) -> str:
    return job_key(json.loads(json.dumps(parts, default=_as_json, skipkeys=True)))[:12]


def _as_json(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, set) else str(value)
