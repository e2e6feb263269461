"""What a job is asked to measure, and running a family's network to measure it."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from modelops.base.errors import CannotRunError, InputError
from modelops.base.text import counted
from modelops.checkpoint.bundle import Bundle
from modelops.checkpoint.checkpoint import UNKNOWN, Checkpoint, Runtime
from modelops.checkpoint.findings import Check, Finding, Metric, Note, failures_in, metrics_in, warning
from modelops.engine.fitting import Fit
from modelops.engine.gates import BASELINE, DRIFT, PARENT, Requirement, role_of
from modelops.engine.plan import make_plan
from modelops.engine.runner import apply_plan
from modelops.formats.pickles.write import Pickler
from modelops.jobs.check.own_metrics import Evaluator, data_label, not_measured
from modelops.jobs.check.token_drift import USE_EVAL, has_transformers, outputs_on_tokens
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.source.source import Source
from modelops.storage.local import LocalLocation
from modelops.storage.transfer import sha256_of
from modelops.tensors.dtypes import Array

DEFAULT_SAMPLES = 4
_OWN_FUNCTION = "leave --eval out, or give it a function of your own as FILE.py:FUNCTION."
_DRIFT = "drift from the parent"
_DRIFTS = ("drift.max_abs", "drift.mean_abs")
_IDENTICAL = "The weights and settings are bit-identical to the parent's, so its outputs are too."


@dataclass(frozen=True)
class NoParent:
    """Why there is nothing to compare a result with."""

    reason: str
    skips_gates: bool = False
    """Whether a gate that needs a parent is not run. Otherwise it fails."""


@dataclass(frozen=True)
class Baseline:
    """The model that `--baseline` named when the job started."""

    source: Source
    alias: str | None = None
    """The alias by which it was named."""

    def holder_of(self, name: str, alias: str) -> int | None:
        """The baseline's number, if it was named as the holder of that model's alias."""
        version = self.source.origin.version
        return version.number if version and (version.name, self.alias) == (name, alias) else None


@dataclass(frozen=True)
class Validation:
    """What to measure beyond the structural checks, and the bounds that the metrics must keep."""

    evaluate: Path | None = None
    part: str | None = None
    drift: bool = False
    samples: int | None = None
    """How many samples to generate. With None, a new result gets the default number and an existing one gets none."""
    requirements: tuple[Requirement, ...] = ()
    function: Evaluator | None = None
    """The user's own evaluation function, which runs instead of the family's evaluation on a manifest."""
    fit: Fit | None = None
    parent: Source | NoParent | None = None
    """What the result is compared with if it is the job's source itself. With None, it is compared with the source."""
    baseline: Baseline | None = None

    def __post_init__(self) -> None:
        if self.evaluate is not None and not self.evaluate.is_file():
            problem = "is not a file" if self.evaluate.exists() else "does not exist"
            raise InputError(
                f"the manifest {self.evaluate} {problem}.",
                "--eval takes the path of a local manifest, or FILE.py:FUNCTION.",
            )
        if self.part is not None and self.evaluate is None and not self.drift:
            raise InputError("--eval-part chooses the weights for --eval MANIFEST or --drift, and neither was given.")
        if self.samples is not None and not 0 <= self.samples <= 64:
            raise InputError(f"--samples is from 0 to 64, not {self.samples}.")

    @property
    def runs_the_network(self) -> bool:
        """Whether the network must be run even if the result already exists."""
        return bool(self.evaluate or self.function or self.drift or self.samples)

    def has_gate_on(self, role: str) -> bool:
        return role in map(role_of, self.gated_metrics)

    @property
    def compares(self) -> bool:
        """Whether anything is measured on the parent."""
        return bool(self.evaluate or self.function or self.drift or self.has_gate_on(PARENT))

    @property
    def gated_metrics(self) -> list[str]:
        """The names of the metrics that the requirements mention."""
        return [name for gate in self.requirements for name in gate.names]

    @property
    def label(self) -> str:
        """What the figures depend on, besides the model. Those with the same label can be compared."""
        measured_by = self.function.label if self.function else "drift" * self.drift
        if self.evaluate is not None:
            with closing(LocalLocation(self.evaluate).open()) as file:
                measured_by = data_label(self.evaluate, sha256_of(file))
        return f"{measured_by}, part {self.part}" if self.part else measured_by

    def describe(self) -> str:
        """All that is measured, in a few words."""
        parts: list[object] = [self.label, self.drift and (self.evaluate or self.function) and "drift"]
        parts += [self.samples and counted(self.samples, "sample"), self.fit and f"fit to {self.fit.label}"]
        parts.append(self.baseline and f"against {self.baseline.source.label}")
        return ", ".join(str(part) for part in parts if part) or "gates"

    def structure(self, result: Checkpoint) -> list[Check]:
        return [] if self.fit is None else [self.fit.check(result)]

    def require_possible(self, layout: str) -> None:
        """Refuse, before any copying, an evaluation that could never run."""
        target = catalogue().layouts.get(catalogue().newest(layout))
        if self.evaluate is not None and not (target and target.runtime and target.runtime.evaluate):
            raise CannotRunError(f"modelops has no evaluation for a checkpoint of layout {layout}.", _OWN_FUNCTION)

    def require_ready(self, result: Checkpoint) -> None:
        """Refuse, before any copying, a manifest or a part that `result` could not be measured with."""
        if self.evaluate is None and self.part is None:
            return
        try:
            result, runtime = runnable(result)
            if runtime.prepare is not None:
                runtime.prepare(result, self.evaluate, self.part)
        except CannotRunError:
            # Drift that cannot be measured is reported as not run.
            if self.evaluate is not None:
                raise

    def standing(self, recorded: Mapping[str, float]) -> dict[str, float]:
        """The recorded metrics, without an earlier baseline's and those comparisons that are about to be made again."""
        stale = (BASELINE,) + (PARENT,) * bool(self.evaluate or self.function) + (DRIFT,) * self.drift
        return {name: value for name, value in recorded.items() if not name.startswith(stale)}


def runnable(checkpoint: Checkpoint) -> tuple[Checkpoint, Runtime]:
    """The checkpoint with its runtime, after converting it in memory if only a later layout has one."""
    layout = checkpoint.layout.name
    if checkpoint.layout.runtime is None and catalogue().newest(layout) != layout:
        outcome = apply_plan(catalogue(), "it", checkpoint, make_plan(catalogue(), "it", layout, None, (), {}))
        if failures := [check for check in failures_in(outcome.findings) if check.id is None]:
            raise CannotRunError(f"this {layout} checkpoint cannot be converted to be run: {failures[0].detail}")
        checkpoint = outcome.result
    if checkpoint.layout.runtime is None:
        raise CannotRunError(f"modelops has no network for a checkpoint of layout {layout}.")
    return checkpoint.without_unknown(), checkpoint.layout.runtime


def bundle_of(checkpoint: Checkpoint, opens_with_torch_load: bool) -> tuple[Bundle | None, Note]:
    """The code that makes a version a pyfunc (or None), and a note that says how it loads or why it has no pyfunc."""
    runtime = checkpoint.layout.runtime
    try:
        if runtime is None or runtime.bundle is None:
            raise CannotRunError(_why_no_bundle(checkpoint.layout.name))
        if not opens_with_torch_load or checkpoint.has_unknown or Pickler(checkpoint.tree).not_weights_only:
            raise CannotRunError("its file does not open with torch.load(weights_only=True).")
        return runtime.bundle(checkpoint), Note("This version loads with mlflow.pyfunc.load_model.")
    except CannotRunError as error:
        return None, Note(f"This version holds weights only, and has no pyfunc flavour: {error.message}")


def _why_no_bundle(layout: str) -> str:
    newest = catalogue().layouts.get(catalogue().newest(layout))
    if newest and newest.runtime and newest.runtime.bundle:
        return f"a {layout} checkpoint runs once it is converted to {newest.name}."
    return f"modelops has no network for {'it' if layout == UNKNOWN.name else f'layout {layout}'}."


def sample(checkpoint: Checkpoint, count: int | None) -> Iterator[Finding]:
    runtime = checkpoint.layout.runtime
    if runtime is None or runtime.sample is None:
        if count:
            yield warning(f"--samples does nothing for layout {checkpoint.layout.name}.")
    elif count == 0:
        yield Check("the network runs", "not run", "--samples 0")
    else:
        try:
            yield from runtime.sample(checkpoint, count or DEFAULT_SAMPLES)
        except CannotRunError as error:
            yield Check("the network runs", "not run", error.message)


def _beside(parent: Source, child: Checkpoint) -> Checkpoint:
    """The parent as it can be run beside `child`. Without sidecars of its own, it borrows the child's."""
    checkpoint = parent.usable
    return checkpoint if checkpoint.sidecars else replace(checkpoint, sidecars=child.sidecars)


def behaviour(validation: Validation, result: Checkpoint, others: Mapping[str, Source | NoParent]) -> Iterator[Finding]:
    """Run the family's evaluation and measure drift, as requested. `others` has the parent and the baseline by role."""
    try:
        child = runnable(result)[0]
    except CannotRunError as error:
        if validation.evaluate is not None:
            raise
        yield from _drift_on_tokens(others[PARENT], result, validation, error.message)
        return
    measured = [] if validation.evaluate is None else list(_evaluate(child, validation, ""))
    yield from measured
    if validation.evaluate is not None and isinstance(baseline := others.get(BASELINE), Source):
        try:
            yield from _evaluate(baseline.usable, validation, BASELINE)
        except InputError as error:
            yield from not_measured("evaluation of the baseline", error.message)
    if isinstance(base := others[PARENT], NoParent):
        yield from not_measured(_DRIFT, base.reason) if validation.drift else ()
        return
    is_evaluated = False
    try:
        parent = runnable(_beside(base, result))[0]
        if _same_network(parent, child, validation.part):
            yield Note(_IDENTICAL)
            if validation.has_gate_on(PARENT):
                yield from (Metric(PARENT + name, value) for name, value in metrics_in(measured).items())
            if validation.drift:
                yield Check(_DRIFT, "not run", "there can be none: the ledger proves the weights identical")
            return
        if validation.evaluate is not None:
            yield from _evaluate(parent, validation, PARENT)
            is_evaluated = True
        if validation.drift:
            yield from _drift(parent, child, validation.part)
    except InputError as error:
        # The parent may be the faulty checkpoint that this job mends, which is no reason to refuse the child.
        if validation.evaluate is not None and not is_evaluated:
            yield from not_measured("evaluation of the parent", error.message)
        if validation.drift:
            yield from not_measured(_DRIFT, error.message)


def _evaluate(checkpoint: Checkpoint, validation: Validation, prefix: str) -> Iterator[Finding]:
    checkpoint, runtime = runnable(checkpoint)
    if runtime.evaluate is None or validation.evaluate is None:
        raise CannotRunError(f"modelops has no evaluation for layout {checkpoint.layout.name}.", _OWN_FUNCTION)
    for finding in runtime.evaluate(checkpoint, validation.evaluate, validation.part):
        if isinstance(finding, Metric):
            yield Metric(prefix + finding.name, finding.value)
        elif not prefix:
            yield finding


def _drift(parent: Checkpoint, child: Checkpoint, part: str | None) -> Iterator[Finding]:
    outputs = []
    for checkpoint in (parent, child):
        runtime = checkpoint.layout.runtime
        if runtime is None or runtime.probe is None:
            raise CannotRunError(f"modelops has no fixed input for layout {checkpoint.layout.name}.")
        outputs.append(np.asarray(runtime.probe(checkpoint, part), np.float64))
    yield from _differences(*outputs)


def _drift_on_tokens(base: Source | NoParent, child: Checkpoint, validation: Validation, why: str) -> Iterator[Finding]:
    """Measure the drift of a transformers model. `why` is the reason that no family can run the child."""
    if isinstance(base, NoParent):
        yield from not_measured(_DRIFT, base.reason)
    elif not (has_transformers(child) or has_transformers(base.usable)):
        yield from not_measured(_DRIFT, f"{why} {USE_EVAL}")
    else:
        try:
            yield from _differences(*outputs_on_tokens(base.usable, child, validation.part))
        except InputError as error:
            # A gate quotes the check that is named after its metric.
            gated = [f"metric {name}" for name in _DRIFTS if name in validation.gated_metrics]
            for name in gated or [_DRIFT]:
                yield from not_measured(name, error.message)


def _differences(before: Array, after: Array) -> Iterator[Finding]:
    if before.shape != after.shape:
        raise CannotRunError(f"the outputs have shapes {list(before.shape)} and {list(after.shape)}.")
    with np.errstate(invalid="ignore"):
        difference = np.abs(after - before)
    yield Metric("drift.max_abs", float(difference.max()))
    yield Metric("drift.mean_abs", float(difference.mean()))


def _same_network(parent: Checkpoint, child: Checkpoint, part: str | None) -> bool:
    """Whether hashes prove that the parent and the child run the same weights with the same settings."""
    runtime = child.layout.runtime
    if runtime is None or runtime.in_use is None or parent.layout.runtime is not runtime:
        return False
    (before, old_settings), (after, new_settings) = runtime.in_use(parent, part), runtime.in_use(child, part)
    same_outline = old_settings == new_settings and before.keys() == after.keys()
    return same_outline and all(tensor.equals(before[key]) for key, tensor in after.items())
