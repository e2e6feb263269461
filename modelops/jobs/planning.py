"""Planning a transform: its steps, its other parents, and the key by which its result is found again."""

import logging
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from modelops.base.errors import InputError
from modelops.checkpoint.checkpoint import UNKNOWN
from modelops.checkpoint.findings import Note, failures_in
from modelops.checkpoint.library import is_installed
from modelops.checkpoint.tree import require_distinct_paths
from modelops.engine.fitting import Fit
from modelops.engine.ledger import sidecar_hashes
from modelops.engine.plan import Planned, make_plan
from modelops.engine.runner import Outcome
from modelops.formats.containers.container import TORCH
from modelops.formats.containers.output_format import OutputFormat
from modelops.jobs.check.behaviour import NoParent, Validation
from modelops.jobs.check.load import load_findings
from modelops.jobs.check.losses import with_losses_checked
from modelops.jobs.check.training_state import training_state_findings
from modelops.jobs.comparands import open_baseline, recorded_parent
from modelops.jobs.known_order import with_known_order
from modelops.jobs.merged_adapters import refuse_second_merge
from modelops.jobs.register import Registration
from modelops.jobs.source.layouts import require_told_apart
from modelops.jobs.source.other_parents import Opener
from modelops.jobs.source.source import Source
from modelops.jobs.spec import CallSpec
from modelops.jobs.write.derivation import Derivation, Derived
from modelops.records.job_key import job_key
from modelops.records.manifest import Manifest
from modelops.registry.client.store import Store
from modelops.tensors.scanning import scan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Transform:
    """A planned transform."""

    store: Store
    spec: CallSpec
    validation: Validation
    """The spec's, with the models that it compares with."""
    derivation: Derivation
    skipped: Sequence[Note]
    """A note for each optional step that has nothing to do. Those are not in the plan, the key or the record."""

    @property
    def source(self) -> Source:
        return self.derivation.source

    @property
    def name(self) -> str | None:
        return self.spec.name or (version.name if (version := self.source.origin.version) else None)

    @cached_property
    def _settled(self) -> Derivation:
        """Asking a library takes seconds, so it waits until the job is known not to be reused."""
        return self.derivation.settled()

    @property
    def steps(self) -> tuple[dict[str, Any], ...]:
        return tuple(planned.as_json() for planned in self._settled.plan)

    @property
    def changes_nothing(self) -> bool:
        spec, source = self.spec, self.source
        if self.derivation.plan or self.derivation.into or source.checkpoint.has_unknown:
            return False
        is_repacked = source.container.is_changed_by(spec.written_as, as_output=spec.output is not None)
        return not is_repacked and spec.sidecars.items() <= source.checkpoint.sidecars.items()

    @property
    def writes_one_file(self) -> bool:
        output = self.spec.output
        return output is not None and not output.is_folder(self.derivation.packed_like, self.spec.written_as)

    def apply(self) -> Outcome:
        require_distinct_paths(self.source.checkpoint.tree, self.source.label)
        outcome = self._settled.apply()
        if not failures_in(outcome.findings):
            self.validation.require_ready(outcome.result)
        return outcome

    def pack(self, outcome: Outcome) -> Derived:
        """Choose the result's files, after the last checks that need no tensor data."""
        spec, wanted = self.spec, self.spec.written_as
        if not failures_in(outcome.findings):
            findings = [*self.skipped, *self.validation.structure(outcome.result), *training_state_findings(outcome)]
            if spec.output is not None and self.writes_one_file:
                findings += spec.output.neighbour_checks(self.source, outcome)
            outcome = self.derivation.with_findings(outcome, *findings)
        if spec.output is not None and wanted.format is None and spec.output.names_a_file:
            wanted = replace(wanted, format=TORCH.name)
        derived = with_losses_checked(self._settled.pack(outcome, wanted, as_one_file=self.writes_one_file))
        if derived.package is None or self.changes_nothing:
            return derived
        return derived.with_findings(*load_findings(derived.outcome.result, self.derivation.packed_like.checkpoint))

    @cached_property
    def registration(self) -> Registration:
        if self.name is None:
            raise InputError(
                f"{self.source.label} is not in the registry, so the result needs a place.",
                "add --name NAME to register it, or --output PATH to write a file.",
            )
        others = self.derivation.others
        return Registration(self.store, self.source, self.spec, self.name, self._key(), others, self.validation)

    def _key(self) -> str:
        """The job key: a hash of everything that decides the result."""
        source, spec, derivation = self.source, self.spec, self.derivation
        # A recorded digest covers the source's own sidecars. Any other identity is of the one file.
        sidecars = {**({} if source.origin.recorded_digest else source.checkpoint.sidecars), **spec.sidecars}
        plugins = spec.plugins.behind(planned.step.name for planned in derivation.plan)
        hops = [planned.to for planned in derivation.plan if planned.to]
        parts = {
            "name": self.name,
            "source": (source.origin.ref, source.file, source.identity, source.newly_kept),
            "others": [(other.ancestors()[0].key, other.identity, other.newly_kept) for other in derivation.others],
            "into": derivation.into and derivation.into.origin.ref,
            "steps": tuple(planned.as_json() for planned in derivation.plan),
            "plugins": [plugin.identity or self._digest() for plugin in plugins],
            "layouts": hops or (source.recorded_layout, source.told_layout),
            "sidecars": sidecar_hashes(sidecars),
            "format": asdict(spec.written_as),
        }
        if libraries := self._libraries():
            parts["libraries"] = libraries
        return job_key("transform", parts)

    def _libraries(self) -> list[str]:
        """The libraries that the steps could ask. A result that was made without one may not be the same."""
        if not any(planned.step.settle for planned in self.derivation.plan):
            return []
        stored = self.source.origin.stored
        paths = [*(stored.manifest.sidecars if stored else self.source.checkpoint.sidecars), *self.spec.sidecars]
        has_config = any(posixpath.basename(path) == "config.json" for path in paths)
        return [name for name in ("transformers", "diffusers") if has_config and is_installed(name)]

    def _digest(self) -> str:
        """Compute the result's digest, which is the only way to identify what a step object does."""
        outcome = self.pack(self.apply()).outcome
        if failures_in(outcome.findings):
            return ""
        scan(outcome.after.tensors.values(), "Computing")
        return Manifest.of(outcome.after).digest


def planned(store: Store, source: Source, spec: CallSpec, opener: Opener, fit: Fit | None) -> Transform:
    """Plan a transform, and refuse one that could not end well."""
    source = source.knowing(spec.plugins.catalogue, spec.layout)
    validation = replace(spec.validation, fit=fit, baseline=open_baseline(spec, source, opener))
    job = Transform(store, spec, validation, *_derivation(source, spec, opener))
    log.info("planned: %s", ", ".join(each.step.name for each in job.derivation.plan) or "no step")
    if not spec.force:
        refuse_second_merge(store, job.derivation, opener.locate)
    if spec.output is not None:
        spec.output.require_free(not job.writes_one_file, source, job.derivation.others)
    if not (validation.compares and job.changes_nothing) or spec.dry_run:
        return job
    is_asked_for_steps = spec.whole_recipe.to or spec.whole_recipe.calls
    idle = NoParent(f"{source.label} needs none of the steps that were asked for.", skips_gates=True)
    parent = idle if is_asked_for_steps else recorded_parent(store, source, opener)
    return replace(job, validation=replace(validation, parent=parent))


def _derivation(source: Source, spec: CallSpec, opener: Opener) -> tuple[Derivation, list[Note]]:
    steps = with_known_order(_steps(source, spec), source)
    whole = Derivation(spec.plugins.catalogue, source, steps, spec.sidecars, accept=spec.whole_recipe.accept)
    if not any(step.optional for step in whole.plan):
        return whole.with_parents(opener, spec.into), []
    skipped = whole.with_parents(opener, None).settled().apply().skipped
    plan = tuple(replace(step, optional=False) for index, step in enumerate(whole.plan) if index not in skipped)
    return replace(whole, plan=plan).with_parents(opener, spec.into), list(skipped.values())


def _steps(source: Source, spec: CallSpec) -> tuple[Planned, ...]:
    recipe, known = spec.whole_recipe, spec.plugins.catalogue
    if source.recorded_layout == UNKNOWN.name and recipe.calls and recipe.to is None:
        # General steps need no layout, so a rerun need not fetch the file to see whether a plug-in knows it by now.
        with suppress(InputError):
            return make_plan(known, source.label, UNKNOWN.name, None, recipe.calls, spec.params)
    layout = source.layout
    if layout == UNKNOWN.name and (recipe.to or not recipe.calls):
        require_told_apart(known, source.checkpoint, source.label)
    has_work = spec.has_work_without_steps or source.container.is_changed_by(OutputFormat(), as_output=False)
    if layout not in known.layouts and has_work and not (recipe.to or recipe.calls or spec.params):
        return ()
    plan = make_plan(known, source.label, layout, recipe.to, recipe.calls, spec.params)
    if layout != UNKNOWN.name:
        spec.validation.require_possible(layout)
    return plan
