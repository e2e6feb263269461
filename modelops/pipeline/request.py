"""One transform, from its plan to one of its four endings: rehearsed, written, unchanged or registered."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from modelops.core.checkpoint import UNKNOWN
from modelops.core.errors import InputError
from modelops.core.findings import (
    Check,
    Finding,
    StreamCheck,
    checks_in,
    failures_in,
    metrics_in,
    notes_in,
    pictures_in,
    warning,
)
from modelops.core.keys import job_key
from modelops.core.manifest import Manifest
from modelops.core.plan import Planned, make_plan
from modelops.core.record import Record
from modelops.core.refs import check_alias, check_model_name
from modelops.core.runner import Outcome, apply_plan, measure
from modelops.pipeline import register
from modelops.pipeline.behaviour import Validation, bundle_of
from modelops.pipeline.output import Output
from modelops.pipeline.plugins import catalogue
from modelops.pipeline.recipes import Recipe
from modelops.pipeline.results import Result, Status, require_passed
from modelops.pipeline.source import Source
from modelops.pipeline.write import write_checked
from modelops.registry.provenance import provenance
from modelops.registry.publish import Job, Staged
from modelops.registry.runs import Run
from modelops.registry.store import Store
from modelops.registry.versions import Version, find_job
from modelops.storage.location import Location

_NOT_TORCH_SUFFIXES = (".safetensors", ".pt2", ".pkl", ".pickle")


@dataclass(frozen=True)
class Request:
    """One transform, apart from its source."""

    recipe: Recipe
    settings: Mapping[str, Any] = field(default_factory=dict)
    given: Mapping[str, bytes] = field(default_factory=dict)
    name: str | None = None
    alias: str | None = None
    output: Output | None = None
    dry_run: bool = False
    force: bool = False
    validation: Validation = field(default_factory=Validation)
    tags: Mapping[str, str] = field(default_factory=dict)
    """For the new version, from its creation."""

    def __post_init__(self) -> None:
        if self.name is not None:
            check_model_name(self.name)
        if self.alias is not None:
            check_alias(self.alias)


def run_request(store: Store, source: Source, request: Request) -> Result:
    transformation = _Transformation(store, source, request, _plan(source, request))
    if request.dry_run:
        result = transformation.dry_run()
    elif request.output is not None:
        result = transformation.write(request.output)
    elif transformation.changes_nothing:
        result = transformation.leave_unchanged()
    else:
        result = transformation.register()
    return replace(result, warnings=[*result.warnings, *(text[0].upper() + text[1:] for text in catalogue().problems)])


def _plan(source: Source, request: Request) -> tuple[Planned, ...]:
    recipe = request.recipe
    if source.recorded_layout == UNKNOWN.name and recipe.calls and recipe.to is None:
        # General steps need no layout, so a rerun need not fetch the file to see whether a plug-in knows it by now.
        with suppress(InputError):
            return make_plan(catalogue(), source.label, UNKNOWN.name, None, recipe.calls, request.settings)
    layout = source.layout
    is_only_carried = request.given or source.drop_unknown or (request.output and request.output.writer.name != "torch")
    if layout == UNKNOWN.name and is_only_carried and not (recipe.to or recipe.calls or request.settings):
        return ()
    plan = make_plan(catalogue(), source.label, layout, recipe.to, recipe.calls, request.settings)
    if layout != UNKNOWN.name:
        request.validation.require_possible(layout)
    return plan


@dataclass
class _Transformation:
    """A planned transform."""

    store: Store
    source: Source
    request: Request
    plan: tuple[Planned, ...]

    @property
    def name(self) -> str | None:
        return self.request.name or (self.source.version.name if self.source.version else None)

    @property
    def steps(self) -> tuple[dict[str, Any], ...]:
        return tuple(planned.as_json() for planned in self.plan)

    @property
    def changes_nothing(self) -> bool:
        if self.plan:
            return False
        checkpoint = self.source.checkpoint
        return not checkpoint.has_unknown and self.request.given.items() <= checkpoint.sidecars.items()

    def dry_run(self) -> Result:
        outcome = self._apply()
        unmeasured = [finding.name for finding in outcome.findings if isinstance(finding, StreamCheck)]
        unmeasured += [f"requires {requirement}" for requirement in self.request.validation.requirements]
        findings = [*outcome.findings, *(Check(name, "not run", "a dry run reads no data") for name in unmeasured)]
        findings += map(warning, self.source.flavour_warnings())
        result = self._result("unchanged" if self.changes_nothing else "planned", outcome, findings)
        ledger = outcome.planned_ledger
        return replace(result, name=self.name, metrics={**ledger.counts(), **result.metrics}, ledger=ledger.groups())

    def write(self, output: Output) -> Result:
        outcome = self._apply()
        written = output.write(self.source, outcome, self.request.validation)
        result = self._result("unchanged" if self.changes_nothing else "written", outcome, written.findings)
        assert written.manifest is not None
        return replace(result, digest=written.manifest.digest, ledger=written.ledger.groups(), output=output.path)

    def leave_unchanged(self) -> Result:
        source, alias, outcome = self.source, self.request.alias, self._apply()
        findings, digest = list(outcome.findings), source.recorded_digest
        version = source.version if source.version and source.version.name == self.name else None
        if version is None:
            how = f"to register it as it is, use `modelops import {source.label} --name {self.name or 'NAME'}`."
            if alias is not None:
                raise InputError(f"{source.label} needs no change, so there is no version to take the alias.", how)
            findings.append(warning(f"{source.label} needs no change, so nothing was registered; {how}"))
        # An alias must not move to bytes that nobody has checked.
        if digest is None or alias is not None:
            findings += [source.check_intact(outcome.before), *measure(outcome)]
            digest = Manifest.of(outcome.before).digest
        result = replace(self._result("unchanged", outcome, findings), digest=digest)
        run = Run.find(self.store, source.version.run_id) if source.version and source.version.is_ours else None
        result = register.revalidate(result, run, source, lambda: None, self.request.validation)
        if version is None:
            return result
        result = replace(result, name=version.name, version=version.number, run_id=version.run_id)
        return register.with_alias(self.store, version, result, alias)

    def register(self) -> Result:
        store, source, request, name = self.store, self.source, self.request, self.name
        if name is None:
            raise InputError(
                f"{source.label} is not in the registry, so the result needs a place.",
                "add --name NAME to register it, or --output PATH to write a file.",
            )
        # A recorded digest covers the source's own sidecars. Any other identity is of the one file.
        sidecars = {**({} if source.recorded_digest else source.checkpoint.sidecars), **request.given}
        hashes = {file: hashlib.sha256(content).hexdigest() for file, content in sidecars.items()}
        work = job_key("transform", source.ref, source.identity, source.file, self.steps, hashes, name)
        version = None if request.force else find_job(store, name, work)
        if version is None:
            version, result = self._create(name, work, job_key(work, uuid.uuid4().hex) if request.force else work)
        else:
            result = register.reuse(store, source, version, work, request.validation)
        return register.with_alias(store, version, result, request.alias)

    def _create(self, name: str, work: str, key: str) -> tuple[Version, Result]:
        source, request, outcome = self.source, self.request, self._apply()
        record = Record(
            operation="transform",
            name=name,
            job=key,
            ancestors=source.ancestors(),
            parent_file=source.file,
            parent_identity=source.identity,
            steps=self.steps,
            given_sidecars=tuple(request.given),
            recipe=request.recipe.text,
            layout=outcome.result.layout.name,
            provenance=provenance(),
        )

        def write(target: Location) -> Staged:
            written = write_checked(source, outcome, request.validation, target)
            findings, manifest, bundle = list(written.findings), written.manifest, None
            complete = record.with_findings(findings)
            if manifest is not None and not complete.failures:
                bundle, note = bundle_of(outcome.result)
                ancestors = source.ancestors(Manifest.of(outcome.before).digest)
                complete = replace(record.with_findings([*findings, note]), digest=manifest.digest, ancestors=ancestors)
            return Staged(complete, written.ledger, manifest, pictures_in(findings), bundle)

        file_name = PurePosixPath(source.location.name)
        if file_name.suffix.lower() in _NOT_TORCH_SUFFIXES and not source.is_torch_file:
            file_name = file_name.with_suffix(".pt")
        job = Job(
            record,
            work,
            source.version,
            file_name.name,
            outcome.result.sidecars,
            request.given,
            outcome.planned_ledger,
            request.tags,
        )
        return register.create(self.store, source, job, write)

    def _apply(self) -> Outcome:
        outcome = apply_plan(catalogue(), self.source.label, self.source.checkpoint, self.plan, self.request.given)
        if not failures_in(outcome.findings):
            self.request.validation.require_ready(outcome.result)
        return outcome

    def _result(self, status: Status, outcome: Outcome, findings: Sequence[Finding]) -> Result:
        require_passed(checks_in(findings), f"{self.source.label} did not pass", "nothing was written.")
        return Result(
            status=status,
            layout=outcome.result.layout.name,
            metrics=metrics_in(findings),
            warnings=notes_in(findings, warnings=True),
            notes=notes_in(findings, warnings=False),
            checks=checks_in(findings),
            source=self.source.label,
            source_layout=self.source.layout,
            steps=self.steps,
        )
