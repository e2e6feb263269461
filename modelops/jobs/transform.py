"""One transform, from its plan to one of its four endings: a dry run, written, unchanged or registered."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from modelops.base.errors import InputError
from modelops.base.text import command
from modelops.checkpoint.checkpoint import UNKNOWN
from modelops.checkpoint.findings import (
    Check,
    Finding,
    Note,
    StreamCheck,
    checks_in,
    failures_in,
    metrics_in,
    notes_in,
    require_passed,
    warning,
)
from modelops.checkpoint.tree import require_distinct_paths
from modelops.engine.ledger import Ledger, sidecar_hashes
from modelops.engine.left_out import with_left_out
from modelops.engine.plan import Planned, make_plan
from modelops.engine.runner import Outcome, measure
from modelops.formats.containers.container import TORCH
from modelops.formats.containers.folders.finding import DISTRIBUTED
from modelops.formats.containers.output_format import OutputFormat
from modelops.jobs.check.behaviour import NoParent
from modelops.jobs.check.integrity import check_source
from modelops.jobs.check.recorded_parent import recorded_parent
from modelops.jobs.merged_adapters import refuse_second_merge
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.register import Registration, with_alias
from modelops.jobs.request import Request
from modelops.jobs.results import Result, Status
from modelops.jobs.revalidation import revalidate
from modelops.jobs.source.other_parents import Opener, opening_parents
from modelops.jobs.source.source import Source
from modelops.jobs.write.derivation import Derivation
from modelops.jobs.write.output import Output
from modelops.jobs.write.packing import Package, repacks
from modelops.jobs.write.write import with_loading_note, write_checked
from modelops.records.job_key import job_key
from modelops.records.manifest import Manifest
from modelops.registry.client.store import Store
from modelops.registry.publish.drafts import draft_version
from modelops.registry.runs import Run
from modelops.tensors.scanning import scan

log = logging.getLogger(__name__)


def run_request(store: Store, source: Source, request: Request, opener: Opener | None = None) -> Result:
    """Transform `source`. Pass an `opener` to control where the other parents may be read from."""
    with ExitStack() as stack:
        opener = opener or stack.enter_context(opening_parents(store, source.drop_unknown, source.keep_classes))
        derivation, skipped = _derivation(source, request, opener)
        if not request.force:
            refuse_second_merge(store, derivation, opener.locate)
        transformation = _Transformation(store, request, derivation, skipped)
        log.info("planned: %s", ", ".join(planned.step.name for planned in derivation.plan) or "no step")
        if request.output is not None:
            request.output.require_free(not transformation.writes_one_file, source, derivation.others)
        if request.validation.compares and not request.dry_run and transformation.changes_nothing:
            parent: Source | NoParent
            if request.recipe.to or request.recipe.calls:
                parent = NoParent(f"{source.label} needs none of the steps that were asked for.", skips_gates=True)
            else:
                parent = stack.enter_context(recorded_parent(store, source, opener.locate))
            transformation.request = replace(request, validation=replace(request.validation, parent=parent))
        if request.dry_run:
            result = transformation.dry_run()
        elif request.output is not None:
            result = transformation.write(request.output)
        elif transformation.changes_nothing:
            result = transformation.leave_unchanged()
        else:
            result = transformation.register()
    problems = (text[0].upper() + text[1:] for text in catalogue().problems)
    notes = dict.fromkeys([*(note.text for note in skipped), *result.notes])
    named = dict.fromkeys([*request.validation.gated_metrics, *result.asked_for])
    asked_for = [name for name in named if name in result.metrics]
    return replace(result, warnings=[*result.warnings, *problems], notes=list(notes), asked_for=asked_for)


def _derivation(source: Source, request: Request, opener: Opener) -> tuple[Derivation, list[Note]]:
    """Plan the job, and return it with a note for each optional step that has nothing to do.

    Those steps are left out of the plan, and so of the job's key and record.
    """
    whole = Derivation(request.own_steps.catalogue, source, _plan(source, request), request.given)
    if not any(planned.optional for planned in whole.plan):
        return whole.with_parents(opener, request.into), []
    skipped = whole.with_parents(opener, None).apply().skipped
    plan = tuple(replace(planned, optional=False) for index, planned in enumerate(whole.plan) if index not in skipped)
    return replace(whole, plan=plan).with_parents(opener, request.into), list(skipped.values())


def _plan(source: Source, request: Request) -> tuple[Planned, ...]:
    recipe, known, validation = request.recipe, request.own_steps.catalogue, request.validation
    if source.recorded_layout == UNKNOWN.name and recipe.calls and recipe.to is None:
        # General steps need no layout, so a rerun need not fetch the file to see whether a plug-in knows it by now.
        with suppress(InputError):
            return make_plan(known, source.label, UNKNOWN.name, None, recipe.calls, request.settings)
    layout = source.layout
    is_distributed = source.model is not None and source.model.kind == DISTRIBUTED
    is_carried = request.given or source.drop_unknown or source.keep_classes or request.output_format != OutputFormat()
    has_other_work = is_carried or is_distributed or request.into or validation.function or validation.fit
    if layout == UNKNOWN.name and has_other_work and not (recipe.to or recipe.calls or request.settings):
        return ()
    plan = make_plan(known, source.label, layout, recipe.to, recipe.calls, request.settings)
    if layout != UNKNOWN.name:
        validation.require_possible(layout)
    return plan


@dataclass
class _Transformation:
    """A planned transform."""

    store: Store
    request: Request
    derivation: Derivation
    skipped: Sequence[Note]

    @property
    def source(self) -> Source:
        return self.derivation.source

    @property
    def name(self) -> str | None:
        return self.request.name or (version.name if (version := self.source.origin.version) else None)

    @property
    def steps(self) -> tuple[dict[str, Any], ...]:
        return tuple(planned.as_json() for planned in self.derivation.plan)

    @property
    def changes_nothing(self) -> bool:
        if self.derivation.plan or self.derivation.into:
            return False
        checkpoint = self.source.checkpoint
        # A lone file that --output merely writes in another format counts as unchanged.
        is_repacked = (self.source.model or not self.request.output) and repacks(
            self.source, self.request.output_format
        )
        return not (checkpoint.has_unknown or is_repacked) and self.request.given.items() <= checkpoint.sidecars.items()

    @property
    def writes_one_file(self) -> bool:
        output = self.request.output
        return output is not None and not output.is_folder(self.derivation.packed_like, self.request.output_format)

    def dry_run(self) -> Result:
        outcome = self._package().outcome
        unmeasured = [finding.name for finding in outcome.findings if isinstance(finding, StreamCheck)]
        unmeasured += [own.check_name] if (own := self.request.validation.function) else []
        unmeasured += [requirement.title for requirement in self.request.validation.requirements]
        findings = [*outcome.findings, *(Check(name, "not run", "a dry run reads no data") for name in unmeasured)]
        findings += self.source.warnings()
        result = self._result("unchanged" if self.changes_nothing else "planned", outcome, findings)
        ledger = self._planned_ledger(outcome)
        return replace(result, name=self.name, metrics={**ledger.counts(), **result.metrics}, ledger=ledger.overview)

    def write(self, output: Output) -> Result:
        packaged, write = self._package(), output.write_file if self.writes_one_file else output.write_folder
        outcome, written = packaged.outcome, write(self.source, packaged, self.request.validation)
        result = self._result("unchanged" if self.changes_nothing else "written", outcome, written.findings)
        assert written.manifest is not None and written.ledger is not None
        return replace(
            result,
            digest=written.manifest.digest,
            ledger=written.ledger.overview,
            output=output.path,
            asked_for=written.evaluated,
        )

    def leave_unchanged(self) -> Result:
        source, alias, outcome = self.source, self.request.alias, self.derivation.apply()
        self._package()  # refuses a --max-shard-size or an evaluation that means nothing here
        findings, digest = list(outcome.findings), source.origin.recorded_digest
        validation = self.request.validation
        is_ungated = isinstance(validation.parent, NoParent) and validation.parent.skips_gates
        if alias is not None and is_ungated and validation.refers_to_parent:
            findings.append(warning(f"The alias {alias} was not moved: no step ran, so no gate on the parent did."))
            alias = None
        own = source.origin.version
        version = own if own and own.name == self.name else None
        if version is None:
            how = f"to register it as it is, use {command('import', source.label, '--name', self.name or 'NAME')}."
            if alias is not None and not self.request.offers_alias:
                raise InputError(f"{source.label} needs no change, so there is no version to take the alias.", how)
            findings.append(warning(f"{source.label} needs no change, so nothing was registered; {how}"))
        if digest is None or alias is not None or validation.runs_the_network:
            findings += [check_source(source, outcome.before), *measure(outcome)]
            digest = digest or Manifest.of(outcome.before).digest
        result = replace(self._result("unchanged", outcome, findings), digest=digest)
        run = Run.find(self.store, own.run_id) if own and own.is_ours else None
        result = revalidate(self.store, result, run, source, source, validation)
        if version is None:
            return result
        result = replace(result, name=version.name, version=version.number, run_id=version.run_id)
        return with_alias(self.store, version, result, replace(self.request, alias=alias), file=source.file)

    def register(self) -> Result:
        store, source, request, name = self.store, self.source, self.request, self.name
        if name is None:
            raise InputError(
                f"{source.label} is not in the registry, so the result needs a place.",
                "add --name NAME to register it, or --output PATH to write a file.",
            )
        registration = Registration(store, source, request, name, self._key(name), self.derivation.others)
        if reused := registration.reuse():
            return reused
        if corrections := source.checkpoint.reading.corrections:
            # The first key may belong to a version that release 1 made from its wrong reading.
            registration = replace(registration, work=job_key(registration.work, "corrected", corrections))
            if reused := registration.reuse():
                return reused
        packaged = self._package()
        outcome, like, entry = packaged.outcome, packaged.like, packaged.container.entry_for(packaged.like)
        job = registration.job("transform", entry, outcome.result, like, self.steps, self.derivation.into)
        with draft_version(store, replace(job, planned_ledger=self._planned_ledger(outcome))) as draft:
            written = write_checked(source, packaged, request.validation, draft.folder)
            is_torch_file = request.output_format.format in (None, TORCH.name)
            version = draft.commit(with_loading_note(written, outcome.result, like, is_torch_file=is_torch_file))
        return replace(registration.finish(draft, version, written.ledger), asked_for=written.evaluated)

    def _key(self, name: str) -> str:
        """The job key. A feature adds to it only when it is used, so that a job of release 1 keeps its key."""
        source, request, others, into = self.source, self.request, self.derivation.others, self.derivation.into
        # A recorded digest covers the source's own sidecars. Any other identity is of the one file.
        sidecars = {**({} if source.origin.recorded_digest else source.checkpoint.sidecars), **request.given}
        parts: list[Any] = [
            "transform",
            source.origin.ref,
            source.identity,
            source.file,
            self.steps,
            sidecar_hashes(sidecars),
            name,
        ]
        is_folder = self.derivation.packed_like.model is not None  # a lone file is written as torch's in any case
        if request.output_format != OutputFormat() and (is_folder or request.output_format != OutputFormat(TORCH.name)):
            parts.append(asdict(request.output_format))
        if kept := source.newly_kept:
            parts.append({"kept": kept})
        if others:
            parents = [(other.ancestors()[0].key, other.identity, other.newly_kept) for other in others]
            parts.append({"parents": parents, "into": into.origin.ref if into else None})
        if plugins := request.own_steps.behind(planned.step.name for planned in self.derivation.plan):
            parts.append({"plugins": [plugin.identity or self._digest() for plugin in plugins]})
        return job_key(*parts)

    def _digest(self) -> str:
        """Compute the result's digest, which is the only way to identify what a step object does."""
        outcome = self._package().outcome
        if failures_in(outcome.findings):
            return ""
        scan(outcome.after.tensors.values(), "Computing")
        return Manifest.of(outcome.after).digest

    def _package(self) -> Package:
        require_distinct_paths(self.source.checkpoint.tree, self.source.label)
        packaged, validation = (
            self.derivation.package(self.request.output_format, as_one_file=self.writes_one_file),
            self.request.validation,
        )
        outcome = packaged.outcome
        if not failures_in(outcome.findings):
            validation.require_ready(
                outcome.result.with_sidecars(self.source.lent_sidecars) if packaged.is_folder else outcome.result
            )
            outcome = replace(
                outcome, findings=(*self.skipped, *outcome.findings, *validation.structure(outcome.result))
            )
        return replace(packaged, outcome=outcome)

    def _planned_ledger(self, outcome: Outcome) -> Ledger:
        return with_left_out(outcome.planned_ledger, self.source.checkpoint.reading.left_out)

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
