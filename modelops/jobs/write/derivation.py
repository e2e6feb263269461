"""From a job's parents and its plan to its result, ready to be written. A transform and its replay share this."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from modelops.base.errors import CheckError, InputError
from modelops.checkpoint.findings import Check, failures_in
from modelops.engine.catalogue import Catalogue
from modelops.engine.ledger import Contents, with_own_origins
from modelops.engine.plan import Planned
from modelops.engine.runner import Outcome, apply_plan, layout_findings
from modelops.formats.containers.folders.finding import DISTRIBUTED
from modelops.formats.containers.output_format import OutputFormat
from modelops.jobs.plugins.installed import container
from modelops.jobs.source.other_parents import Opener, as_parent, bind_parents
from modelops.jobs.source.source import Source
from modelops.jobs.write.into import check_name, filled
from modelops.jobs.write.packing import Package, package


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

    def with_parents(self, opener: Opener, into: str | None) -> "Derivation":
        """This derivation with its other parents pinned and opened: those that steps name, and the `--into` model."""
        plan, others = bind_parents(self.plan, opener)
        target = None if into is None else opener.open(into)
        if target is not None and (target.model is None or target.model.kind == DISTRIBUTED):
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

    def apply(self) -> Outcome:
        """Apply the steps, without `--into` and without packing the result."""
        source = self.source
        given = {**source.lent_sidecars, **self.given}
        sidecars = {name: content for name, content in source.checkpoint.sidecars.items() if name not in self.unseen}
        return apply_plan(self.catalogue, source.label, replace(source.checkpoint, sidecars=sidecars), self.plan, given)

    def package(self, repack: OutputFormat, *, as_one_file: bool = False) -> Package:
        outcome = self.apply()
        if self.into is None:
            packaged = package(self.source, outcome, repack, as_one_file=as_one_file)
        else:
            packaged = self._package_into(self.into, outcome, repack, as_one_file)
        return replace(packaged, other_parents=self.others)

    def _package_into(self, into: Source, outcome: Outcome, repack: OutputFormat, as_one_file: bool) -> Package:
        if failures_in(outcome.findings):
            return Package(outcome, container(), self.source.found)
        target = as_parent(into, [other is into for other in self.others].index(True) + 1).checkpoint
        try:
            result = filled(target, into.label, outcome.traced).with_sidecars(self.given)
        except CheckError as error:
            failure = Check(check_name(into.label), "failed", " ".join(filter(None, [error.message, error.hint])))
            return Package(replace(outcome, findings=(*outcome.findings, failure)), container(), self.source.found)
        # The result is packed as an edit of the target, but its ledger compares it with the base.
        result = self.catalogue.classify(result)
        edited = with_own_origins(result)
        findings = (*into.checkpoint.findings, *into.warnings(), *result.findings, *layout_findings(result))
        as_an_edit = Outcome(Contents.of(into.checkpoint), Contents.of(edited), edited, findings, has_steps=True)
        packaged = package(into, as_an_edit, repack, as_one_file=as_one_file)
        after = replace(packaged.outcome.after, tensors=result.tensors())
        accounted = Outcome(
            outcome.before,
            after,
            packaged.outcome.result,
            (*outcome.findings_about(after), *packaged.outcome.findings),
            has_steps=True,
            borrowed=outcome.borrowed | {tensor.data for tensor in target.tensors().values()},
        )
        return replace(packaged, outcome=accounted)
