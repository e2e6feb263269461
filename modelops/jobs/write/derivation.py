"""From a job's parents and its plan to its result, ready to be written. A transform and its replay share this."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from modelops.base.errors import CheckError, InputError
from modelops.checkpoint.acceptance import accepting
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Finding, failures_in, observers_of, start_watchers, warning
from modelops.engine.catalogue import Catalogue
from modelops.engine.ledger import Contents
from modelops.engine.plan import Planned
from modelops.engine.runner import Outcome, apply_plan, layout_findings
from modelops.formats.containers.container import FileTable, Package
from modelops.formats.containers.output_format import OutputFormat
from modelops.jobs.source.other_parents import Opener, as_parent, bind_parents
from modelops.jobs.source.source import Source, kept_classes
from modelops.jobs.write.into import check_name, filled
from modelops.storage.location import Location

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Derivation:
    catalogue: Catalogue
    source: Source
    plan: tuple[Planned, ...]
    given: Mapping[str, bytes]
    others: Sequence[Source] = ()
    """The parents besides `source`, in the order of their numbers."""
    into: Source | None = None
    unseen: Collection[str] = ()
    """For a replay: sidecars of `source` that the job did not read."""
    accept: Collection[str] = ()
    """The ids of the checks that may fail."""

    def with_parents(self, opener: Opener, into: str | None) -> "Derivation":
        """This derivation with its other parents pinned and opened: those that steps name, and the `--into` model."""
        plan, others = bind_parents(self.plan, opener)
        target = None if into is None else opener.open(into)
        if target is not None and not target.container.packs_as_folder:
            raise InputError(
                f"--into takes a model folder or an MLflow model, but {target.label} is only a checkpoint.",
                "to check that the result has its keys and shapes, use --fits.",
            )
        if target is not None and not any(other is target for other in others):
            others.append(target)
        return replace(self, plan=plan, others=others, into=target)

    @property
    def packed_like(self) -> Source:
        """The parent whose file layout the result is written in: the `--into` model, or else the source."""
        return self.into or self.source

    def settled(self) -> "Derivation":
        """This derivation with the libraries' answers among its steps' parameters. A replay has them already."""
        plan = list(self.plan)
        has_config = self.source.checkpoint.configs or "config.json" in {*self.source.usable.sidecars, *self.given}
        for index, planned in enumerate(self.plan):
            if planned.step.settle is not None and has_config:
                earlier = replace(self, plan=tuple(plan[:index]), into=None).apply()
                if not failures_in(earlier.findings):
                    plan[index] = replace(planned, params=planned.step.settled(earlier.result, planned.params))
        return replace(self, plan=tuple(plan))

    def apply(self) -> Outcome:
        """Apply the steps, and then `--into`."""
        source, stored = self.source, self.source.checkpoint
        sidecars = {name: content for name, content in stored.sidecars.items() if name not in self.unseen}
        apart = {name: content for name, content in source.usable.sidecars.items() if name not in stored.sidecars}
        given = {**apart, **self.given}
        outcome = apply_plan(self.catalogue, source.label, replace(stored, sidecars=sidecars), self.plan, given)
        doubts = (check for other in self.others for check in failures_in(other.checkpoint.findings))
        outcome = self.with_findings(outcome, *doubts)
        if self.into is None or failures_in(outcome.findings):
            return outcome
        return self.with_findings(self._put_into(self.into, outcome))

    def with_findings(self, outcome: Outcome, *findings: Finding) -> Outcome:
        """The outcome with more findings, and with the checks that may fail marked as accepted."""
        return replace(outcome, findings=accepting((*outcome.findings, *findings), self.accept))

    def pack(self, outcome: Outcome, wanted: OutputFormat, *, as_one_file: bool = False) -> "Derived":
        if failures_in(outcome.findings):
            return Derived(self, outcome, None)
        # A step that builds a new checkpoint loses how its source was read.
        reading = replace(self.source.checkpoint.reading, kept_classes=kept_classes([self.source, *self.others]))
        result = replace(outcome.traced, reading=reading, findings=())
        package = self.packed_like.container.pack(result, wanted, as_one_file=as_one_file)
        outcome = self.with_findings(_ending_in(outcome, package.checkpoint))
        return Derived(self, outcome, None if failures_in(outcome.findings) else package)

    def _put_into(self, into: Source, outcome: Outcome) -> Outcome:
        target = as_parent(into, [other is into for other in self.others].index(True) + 1).checkpoint
        try:
            result = filled(target, into.label, outcome.traced).with_sidecars(self.given)
            result = self.catalogue.classify(result, outcome.result.layout)
        except CheckError as error:
            failure = Check(check_name(into.label), "failed", " ".join(filter(None, [error.message, error.hint])))
            return replace(outcome, findings=(*outcome.findings, failure))
        findings = (*into.checkpoint.findings, *into.warnings(), *result.findings, *layout_findings(result))
        borrowed = outcome.borrowed | {tensor.data for tensor in target.tensors().values()}
        return replace(_ending_in(outcome, replace(result, findings=findings)), has_steps=True, borrowed=borrowed)


def _ending_in(outcome: Outcome, result: Checkpoint) -> Outcome:
    after = Contents.of(result)
    return replace(outcome, result=result, after=after, findings=(*outcome.findings_about(after), *result.findings))


@dataclass(frozen=True)
class Derived:
    """A result that has not been written yet."""

    derivation: Derivation
    outcome: Outcome
    package: Package | None
    """None if a check has failed already."""

    def with_findings(self, *findings: Finding) -> "Derived":
        outcome = self.derivation.with_findings(self.outcome, *findings)
        return Derived(self.derivation, outcome, None if failures_in(outcome.findings) else self.package)

    def write(self, folder: Location) -> tuple[FileTable, list[Finding]]:
        """Stream the result into `folder`, with the steps' checks watching. Nothing is written after a failed check."""
        if self.package is None:
            return {}, []
        watchers = start_watchers(self.outcome.findings, self.outcome.after.tensors)
        log.info("writing the result of %s to %s", self.derivation.source.label, folder)
        table, warnings = self.package.write(folder, observers_of(watchers))
        return table, [
            *map(warning, warnings),
            *accepting((watcher.verdict() for watcher in watchers), self.derivation.accept),
        ]
