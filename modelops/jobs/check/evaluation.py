"""Measuring a result beside its parent and its baseline, and holding it to its gates. Every result takes this path."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from modelops.base.errors import InputError
from modelops.base.text import ended
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Finding, Note, checks_in, failures_in, metrics_in
from modelops.engine.gates import BASELINE, DRIFT, PARENT, Requirement, role_of
from modelops.engine.ledger import Contents
from modelops.engine.non_finite import non_finite_findings
from modelops.engine.runner import layout_findings, size_metrics
from modelops.formats.containers.container import Package
from modelops.jobs.check.behaviour import NoParent, Validation, behaviour, runnable, sample
from modelops.jobs.check.copies import copy_verified
from modelops.jobs.check.own_metrics import Evaluator, Measurement
from modelops.jobs.source.source import Source
from modelops.storage.files import Files
from modelops.storage.local import LocalLocation
from modelops.storage.scratch import scratch_folder

THE_BASELINE_IS = "The baseline is "


@dataclass(frozen=True)
class Subject:
    """A model to measure. A user's function gets a copy of it, so nothing that it does can harm a version."""

    network: Callable[[], Checkpoint]
    copy_into: Callable[[Path], Path]
    """Puts what `pull` would give into a folder, and returns the path to load."""
    source: Source | None = None
    """None for a result that has only just been written."""

    @classmethod
    def written(cls, network: Checkpoint, files: Files, package: Package) -> "Subject":
        def copy_into(folder: Path) -> Path:
            for path in files.paths:
                files.copy(path, LocalLocation(folder).child(path))
            return package.path_to_load(folder)

        return cls(lambda: network, copy_into)

    @classmethod
    def stored(cls, source: Source) -> "Subject":
        def copy_into(folder: Path) -> Path:
            copy_verified(source, LocalLocation(folder))
            return source.container.path_to_load(folder)

        return cls(lambda: source.usable.without_unknown(), copy_into, source)

    def measured_by(self, function: Evaluator, taken: Collection[str]) -> Measurement:
        with scratch_folder() as scratch:
            return function.measure(self.copy_into(scratch), taken)


def evaluate(
    validation: Validation, subject: Subject, base: Source, known: Mapping[str, float], taken: Collection[str]
) -> list[Finding]:
    """Measure what was asked for, and check the gates.

    `base` is the job's source. Gates may also use the `known` metrics, and no function may replace the `taken` ones.
    """
    others: dict[str, Source | NoParent] = {PARENT: validation.parent or base}
    findings: list[Finding] = []
    if isinstance(parent := others[PARENT], NoParent) and (validation.evaluate or validation.function):
        findings.append(Note(f"No parent was evaluated: {parent.reason}"))
    if validation.baseline is not None:
        others[BASELINE] = baseline = validation.baseline.source
        findings.append(Note(f"{THE_BASELINE_IS}{baseline.label}, whose figures start with 'baseline'."))
        if subject.source and subject.source.origin.ref == baseline.origin.ref:
            others[BASELINE] = NoParent(f"{baseline.label} is the baseline itself.", skips_gates=True)
    if validation.samples or subject.source is None:
        findings += sample(subject.network(), validation.samples)
    if validation.evaluate or validation.drift:
        findings += behaviour(validation, subject.network(), others)
    if validation.function is not None:
        findings += _by_function(validation.function, subject, others, {*taken, *metrics_in(findings)})
    metrics = {**known, **metrics_in(findings)}
    for role, other in others.items():
        wanted = {name for name in validation.gated_metrics if name.lower().startswith(role)}
        if isinstance(other, Source) and not wanted <= metrics.keys():
            metrics = {role + name: value for name, value in _structural_metrics(other.checkpoint).items()} | metrics
    return [*findings, *(_check(gate, metrics, others, checks_in(findings)) for gate in validation.requirements)]


def _by_function(
    function: Evaluator, subject: Subject, others: Mapping[str, Source | NoParent], taken: Collection[str]
) -> Iterator[Finding]:
    own = subject.measured_by(function, taken)
    yield from own.findings
    if failures_in(own.findings):
        return
    for role, other in others.items():
        theirs = Subject.stored(other).measured_by(function, taken) if isinstance(other, Source) else Measurement([])
        yield from theirs.as_of(role)
        if role == PARENT:
            yield from own.drift_from(theirs)


def _structural_metrics(checkpoint: Checkpoint) -> dict[str, float]:
    findings = list(non_finite_findings(contents := Contents.of(checkpoint)))
    with suppress(InputError):
        findings += layout_findings(checkpoint.without_unknown())
    with suppress(InputError):  # an old layout may be measured only as the one that it converts to
        findings = [*layout_findings(runnable(checkpoint)[0]), *findings]
    return metrics_in([*size_metrics(contents), *findings])


def _check(
    gate: Requirement, metrics: Mapping[str, float], others: Mapping[str, Source | NoParent], checks: Sequence[Check]
) -> Check:
    """Check a gate, and say why if the model that it compares with could not be measured."""
    not_run = {check.name: check.detail.partition("\n")[0] for check in checks if check.outcome == "not run"}
    for name in gate.names:
        role = role_of(name) or ""
        reason = not_run.get(f"evaluation of the {role.rstrip('.')}") or not_run.get(f"metric {name}")
        if isinstance(other := others.get(role), NoParent):
            if other.skips_gates:
                return Check(gate.title, "not run", other.reason)
            reason = ended(other.reason) + " Use a gate with a number as its bound." * (not name.startswith(DRIFT))
        if reason and name not in metrics and name.lower() not in metrics:
            return Check(gate.title, "failed", f"{name} was not measured: {reason}")
    check = gate.check(metrics)
    if isinstance(baseline := others.get(BASELINE), Source) and BASELINE in map(role_of, gate.names):
        return replace(check, detail=f"{check.detail} (the baseline is {baseline.label})")
    return check
