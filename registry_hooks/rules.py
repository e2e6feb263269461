"""Rules: which versions each one is for, and what it does to them."""

import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PrivateAttr, ValidationInfo

from modelops.base.errors import InputError
from modelops.base.forms import Text, checked_by, read_by
from modelops.base.refs import FileRef, check_alias, check_model_name, parse_ref
from modelops.base.text import suggest
from modelops.base.yaml_text import YamlMap, parsed
from modelops.checkpoint.checkpoint import UNKNOWN
from modelops.engine.calls import Call
from modelops.engine.family import is_called
from modelops.jobs.plugins.recipes import Parameters, PathLike, Surroundings, known_in
from modelops.jobs.spec import CallSpec, JobSpec
from modelops.records.job_key import job_key
from modelops.registry.client.hook_tags import OWN_PREFIX, output_tags, rules_behind
from modelops.registry.client.tags import LAYOUT
from modelops.registry.client.versions import Version
from registry_hooks.events import KINDS, Event, Kind
from registry_hooks.exports import ExportAction, export_of, known_export

VERSION = "{version}"
"""The placeholder that a rule writes instead of a ref to mean the version that triggered it."""
_SPELLINGS = {True: ("true", "yes", "on"), False: ("false", "no", "off")}
_EVENT_HINT = "write `event: version`, `event: {alias: champion}` or `event: {tag: reviewed}`."
_EXPORT_KEYS = ("name", "model", "layout", "tags", "event", "file", "export", "with")


@dataclass(frozen=True, kw_only=True)
class RulesFolder(Surroundings):
    """The folder of a rules file, from which its relative paths start."""

    folder: Path
    names: set[str] = field(default_factory=set)
    """The names of the rules that have been read so far, in lower case."""

    def path(self, given: PathLike) -> Path:
        return self.folder / os.path.expanduser(given)

    def code(self, given: PathLike) -> Path:
        if not (path := Path(os.path.normpath(self.path(given)))).is_relative_to(os.path.normpath(self.folder)):
            raise InputError(f"a rule runs only code from the rules file's folder, not {given}.", "copy it there.")
        return path


def _name(name: str, info: ValidationInfo) -> str:
    assert isinstance(info.context, RulesFolder)
    if not re.fullmatch(r"\w[\w.\-]{0,99}", name, re.ASCII):
        raise InputError(f"'{name}' cannot be a rule's name.", "use up to 100 letters, digits, dots, _ and -.")
    if name.lower() in info.context.names:
        raise InputError(f"two rules are named '{name}'.", "rename one of them.")
    info.context.names.add(name.lower())
    return name


def _layout(given: str, info: ValidationInfo) -> str:
    if (layout := given.strip().lower()) not in (known := [*known_in(info).layouts, UNKNOWN.name]):
        raise InputError(f"there is no layout '{given}'.", suggest(given, known))
    return layout


def _tags(tags: Any, _: ValidationInfo) -> dict[str, str | bool]:
    if not isinstance(tags, YamlMap):
        raise InputError("`tags` must be a mapping.", "write it as `tags: {team: speech}`.")
    for key, value in tags.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise InputError(f"{tags.where(key)}: a tag's key and value are text.", "put them in quotes.")
    return {str(key): parsed(value) if isinstance(parsed(value), bool) else str(value) for key, value in tags.items()}


def _trigger(value: Any, _: ValidationInfo) -> tuple[Kind, str | None]:
    subject = None
    if isinstance(value, YamlMap) and len(value) == 1:
        [(value, subject)] = value.items()
        subject = subject or ""  # an empty name must not come to mean any
    kind = next((kind for name, kind in KINDS.items() if str(value).strip().lower() in (name, kind)), None)
    if kind is None or not (subject is None or (kind != "version" and isinstance(subject, str) and subject)):
        raise InputError("this is not an event.", _EVENT_HINT)
    if subject and kind == "alias":
        check_alias(subject)
    elif subject and subject.startswith(OWN_PREFIX):
        raise InputError("events for modelops' own tags are ignored, so this rule would never run.")
    return kind, subject


def _check_destination(name: str) -> None:
    check_model_name(name)
    if re.search("[{}]", name.replace("{model}", "")):
        raise InputError(f"'{name}' has an unknown placeholder.", "the only one is {model}, the source's name.")


class Rule(JobSpec):
    """A job description, with the versions that it is for."""

    name: Annotated[str, read_by(_name, Text)]
    model: Annotated[str, checked_by(str)]
    layout: Annotated[str | None, read_by(_layout, Text)] = None
    tags: Annotated[Mapping[str, str | bool], read_by(_tags)] = Field(default_factory=dict)
    trigger: Annotated[tuple[Kind, str | None], read_by(_trigger)] = Field(("version", None), alias="event")
    base: Text = None
    """The ref to transform, when the version that triggered the rule is only another parent."""
    destination: Annotated[str, checked_by(_check_destination)] = "{model}"
    export_kind: Annotated[str | None, read_by(known_export, Text)] = Field(None, alias="export")
    export_settings: Parameters = Field(default_factory=YamlMap, alias="with")
    _folder: Path = PrivateAttr()

    def model_post_init(self, context: RulesFolder) -> None:
        self._folder = context.folder

    def check(self) -> None:
        if self.export_kind is None:
            self._check_transform()
            return
        for key in self._written:
            if key not in _EXPORT_KEYS:
                self.complain(key, f"an export makes no version, so `{key}` cannot go with it.", "write two rules.")
        with self.about("export"):
            _ = self.export

    def _check_transform(self) -> None:
        super().check()
        if "with" in self._written:
            self.complain("with", "here `with` is for an export.", "a step's `with` goes beside its `step`.")
        if self.steps and self.recipe.text is not None:
            self.complain("recipe", "both the rule and its recipe say what to do.", "keep the steps in one place.")
        if not (self.has_steps or self.has_work_without_steps):
            raise InputError("this rule does nothing.", "give it `to`, `steps`, `recipe`, `as`, `eval` or `export`.")
        # A rule's `layout` describes the version that triggers it, so it says nothing about another base.
        refs = self.foresee(self.layout if self.base is None else None)
        if self._problems:
            return
        if not self.has_other_base:
            if VERSION in refs:
                raise InputError(f"{VERSION} is this rule's base already.", "name what it is to transform with `base`.")
        elif VERSION not in refs:
            hint = f'give it to a step or to `into` as "{VERSION}", in quotes.'
            self.complain("base", "with this base, the rule does not use the version that wakes it.", hint)
        elif "destination" not in self._written:
            self.complain("base", "a rule with a base must say which model gets its results.", "add `destination`.")

    @cached_property
    def export(self) -> ExportAction | None:
        return None if self.export_kind is None else export_of(self.export_kind, self.export_settings)

    @property
    def event(self) -> Kind:
        return self.trigger[0]

    @property
    def subject(self) -> str | None:
        """The alias or tag that `event` is about. None for any."""
        return self.trigger[1]

    def path(self, ref: str) -> str | None:
        """The local path that a ref of this rule names, or None if it names something else."""
        is_path = ref != VERSION and isinstance(parse_ref(ref), FileRef) and "://" not in ref
        return str(self._folder / os.path.expanduser(ref)) if is_path else None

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
            and (self.layout in (None, known_layout) or known_layout not in self.plugins.catalogue.layouts)
            and all(_is_value(version.tags.get(key), wanted) for key, wanted in self.tags.items())
            and (self.event == "version" or any(self.subject in (None, subject) for subject in subjects))
        )

    @property
    def has_other_base(self) -> bool:
        return self.base not in (None, VERSION)

    def call_for(self, version: Version) -> CallSpec:
        """The job that this rule asks for on `version`."""
        check_model_name(name := self.destination.replace("{model}", version.name))
        baseline = self.baseline and self.baseline.replace("{model}", version.name)
        own: dict[str, Any] = {"name": name, "baseline": baseline, "hook_tags": output_tags(version, self.name)}
        return CallSpec.model_construct(**{key: getattr(self, key) for key in JobSpec.model_fields} | own)

    @cached_property
    def work_key(self) -> str:
        """A hash of the settings that decide what the rule makes.

        Stored outcomes carry this and `key`, so the inputs of both must never change.
        """
        if self.export is not None:
            return _key(self.export.kind, self.export.params, self.file)
        recipe = self.whole_recipe
        calls = [
            (call.step, call.params, *["optional"] * call.optional, *["reverse"] * call.reverse)
            for call in recipe.calls
        ]
        repack = [{"format": self.output_format, "max_shard_bytes": self.max_shard_size}] if self.written_as else []
        hops = self._hops()
        plugins = [plugin.identity for plugin in self.plugins.behind(call.step for call in (*recipe.calls, *hops))]
        later = _those_set(
            base=self.base, into=self.into, plugins=plugins, hops=[(call.step, call.params, call.to) for call in hops]
        )
        return _key(recipe.to, calls, self.file, self.destination, *sorted(self.keep_classes), *repack, *later)

    def _hops(self) -> list[Call]:
        """The declared steps that lead to the rule's layout. Later layouts count only if the rule starts from one."""
        to, hops = self.whole_recipe.to, list[Call]()
        for family in self.plugins.families if to or (self.has_steps and not self.whole_recipe.calls) else ():
            goals = [name for name in family.layouts if to is None or is_called(name, to)]
            starts = [self.layout] if self.layout in family.layouts else family.layouts[:1]
            hops += family.route(starts[0], goals[-1]) if goals else ()
        return hops

    @cached_property
    def key(self) -> str:
        """A hash of everything that could make the rule end differently on a version that it has already seen."""
        checks = self.validation
        # The manifest's folder is left out, because it differs between machines.
        gates: list[object] = [checks.evaluate and checks.evaluate.name, checks.part, checks.drift, checks.samples]
        gates += map(str, checks.requirements)
        script = checks.function.script if checks.function else None
        function = checks.function and script and (checks.function.name, script.text, script.neighbour_hashes)
        gates += _those_set(function=function, fits=self.fits, accept=sorted(self.whole_recipe.accept))
        gates += _those_set(baseline=self.baseline)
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
