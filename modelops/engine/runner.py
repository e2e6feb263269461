"""Running a plan's steps, and checking that each does only what it declared."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

from modelops.base.errors import CheckError, IdleStepError, ModelopsError, NothingToDoError
from modelops.base.step_errors import running
from modelops.checkpoint.checkpoint import UNKNOWN, Checkpoint
from modelops.checkpoint.findings import (
    Check,
    Finding,
    Headline,
    Metric,
    Note,
    failures_in,
    headline_in,
    metrics_in,
    warning,
)
from modelops.checkpoint.tree import value_sha256
from modelops.engine.catalogue import Catalogue
from modelops.engine.ledger import Contents, Ledger, build_ledger, with_own_origins
from modelops.engine.non_finite import non_finite_findings
from modelops.engine.parent_parameters import parents_in
from modelops.engine.plan import Planned, not_for_layout
from modelops.tensors.data import Data
from modelops.tensors.scanning import distinct

_EMPTIED = frozenset(map(value_sha256, (None, [], {})))


@dataclass(frozen=True)
class Stage:
    """One step's input and its result, which has its findings. The origins in both are paths in the input."""

    step: str
    before: Checkpoint
    after: Checkpoint


@dataclass(frozen=True)
class Outcome:
    """A source and its lazy result, whose tensors' origins are paths in the source."""

    before: Contents
    after: Contents
    result: Checkpoint
    findings: tuple[Finding, ...]
    has_steps: bool
    borrowed: Set[Data] = frozenset()
    """The tensor data of the other parents. A NaN in data that is copied from them unchanged is not a new NaN."""
    skipped: Mapping[int, Note] = field(default_factory=dict)
    """Why each optional step that had nothing to do was skipped, by its place in the plan."""
    stages: Sequence[Stage] = ()

    @property
    def traced(self) -> Checkpoint:
        """The result, with origins in the job's parents instead of in the last step's input."""
        return self.result.map_tensors(lambda path, _: self.after.tensors[path])

    def findings_about(self, result: Contents) -> tuple[Finding, ...]:
        """Return the findings, except notes about entries that `result` no longer has."""
        return tuple(finding for finding in self.findings if not _is_outdated(finding, self.before, result))

    @cached_property
    def planned_ledger(self) -> Ledger:
        """The ledger as inferred from the tensors' origins, without reading any tensor."""
        return build_ledger(self.before, self.after, by_hash=False)

    @cached_property
    def ledger(self) -> Ledger:
        return build_ledger(self.before, self.after, by_hash=True)


def apply_plan(
    catalogue: Catalogue,
    name: str,
    source: Checkpoint,
    plan: Sequence[Planned],
    given: Mapping[str, bytes] | None = None,
) -> Outcome:
    """Add the `given` sidecars, then run the steps and the structural checks.

    A failed check ends the run, and is among the findings.
    """
    before = Contents.of(source)
    checkpoint, findings = source.without_unknown().with_sidecars(given or {}), list(source.findings)
    contents = before if checkpoint is source else Contents.of(checkpoint)
    roots: dict[str, tuple[str, ...]] = {path: (path,) for path in before.tensors}
    skipped: dict[int, Note] = {}
    stages: list[Stage] = []
    for index, planned in enumerate(plan):
        step = planned.step
        marked = replace(with_own_origins(checkpoint), findings=())
        try:
            if not step.works_on(checkpoint.layout.name):
                raise not_for_layout(step, name, checkpoint.layout.name)
            with running(step.name):
                effects = step.effects_on(marked, planned.params)
                result = step(marked, planned.params)
            if not isinstance(result, Checkpoint):
                raise CheckError(f"it returned {type(result).__name__}, not a Checkpoint")
            ledger = build_ledger(contents, new_contents := Contents.of(result), by_hash=False)
            # Rules may permute values, after which the same keys no longer mean the same layout.
            is_moved = step.reverse and any(item.kind == "tensor" and item.action != "kept" for item in ledger.entries)
            result = catalogue.classify(result, UNKNOWN if is_moved else checkpoint.layout)
            if planned.to is not None and [planned.to] != [later.to for later in plan[index + 1 : index + 2]]:
                result = _arrived(catalogue, result, planned.to)
            new_contents = replace(new_contents, checkpoint=result)
            is_idle = ledger.is_all_kept and not _is_reordered(contents, new_contents)
            if planned.optional and is_idle and not failures_in(result.findings):
                raise NothingToDoError("it matched nothing.")
            checkpoint = result
        except ModelopsError as error:
            if planned.optional and isinstance(error, IdleStepError):
                skipped[index] = Note(f"Skipped the optional step {step.name}: {' '.join(error.message.split())}")
                continue
            if not isinstance(error, CheckError):
                raise
            findings.append(Check(step.name, "failed", " ".join(filter(None, [error.message, error.hint]))))
            break
        problems = [f"undeclared: {effect}" for effect in ledger.undeclared(effects)]
        if is_idle:
            problems.append("the step matched nothing")
        if step.to not in (None, checkpoint.layout.name):
            problems.append(f"the result is {checkpoint.layout.name}, not {step.to}")
        if not headline_in(checkpoint.findings):
            findings.append(Headline(f"Converted to {step.to}" if step.to else f"Applied {step.name}"))
        findings += [*checkpoint.findings, Check.of(f"{step.name} did only what it declares", problems)]
        if not (step.to or planned.to) and marked.layout.name not in (checkpoint.layout.name, "unknown"):
            findings.append(warning(f"After {step.name} this is {checkpoint.layout.name}, not {marked.layout.name}."))
        contents = new_contents
        stages.append(Stage(step.name, marked, checkpoint))
        roots = {
            path: tuple(dict.fromkeys(root for origin in tensor.origins for root in roots.get(origin, (origin,))))
            for path, tensor in contents.tensors.items()
        }
        if problems or (planned.to and any(check.id is None for check in failures_in(checkpoint.findings))):
            break
    else:
        findings += layout_findings(checkpoint)

    traced = {path: replace(tensor, origins=roots[path]) for path, tensor in contents.tensors.items()}
    parents = [parent for planned in plan for parent in parents_in(planned.params)]
    borrowed = {tensor.data for parent in parents for tensor in parent.checkpoint.tensors().values()}
    after = replace(contents, tensors=traced)
    outcome = Outcome(before, after, checkpoint, tuple(findings), len(skipped) < len(plan), borrowed, skipped, stages)
    return replace(outcome, findings=outcome.findings_about(after))


def _is_reordered(before: Contents, after: Contents) -> bool:
    return list(before.tensors) != list(after.tensors)


def _arrived(catalogue: Catalogue, checkpoint: Checkpoint, layout: str) -> Checkpoint:
    """The result of a hop between a family's layouts, which must have the keys of the one that it leads to."""
    generations = catalogue.families[layout.partition(":")[0]].generations
    misfits = next(each for each in generations if each.name == layout).misfits(checkpoint)
    check = Check.of(f"the result has the layout {layout}", misfits, hint="Correct the family's file.")
    return replace(checkpoint, layout=catalogue.layouts[layout]).with_findings(
        check, Headline(f"Converted to {layout}")
    )


def _is_outdated(finding: Finding, source: Contents, result: Contents) -> bool:
    """Whether a note is about an entry that has lost its tensors or, if it never had any, all that it held."""
    if not isinstance(finding, Note) or finding.about is None:
        return False

    def is_inside(path: str) -> bool:
        return f"{path}/".startswith(f"{finding.about}/")

    if any(map(is_inside, result.tensors)):
        return False
    values = {sha256 for path, sha256 in result.values.items() if is_inside(path)}
    return any(map(is_inside, source.tensors)) or values <= _EMPTIED


def layout_findings(checkpoint: Checkpoint) -> list[Finding]:
    check = checkpoint.layout.check
    return [] if check is None else list(check(checkpoint))


def size_metrics(contents: Contents, known: Iterable[Finding] = ()) -> list[Metric]:
    """Return the size metrics that every version logs, so that any two can be compared.

    A metric that a family has already reported in `known` is left out.
    """
    sizes = {
        "tensors": len(contents.tensors),
        "tensor_bytes": sum(tensor.nbytes for tensor in distinct(contents.tensors.values())),
        "parameters": contents.checkpoint.anatomy.parameters,
    }
    taken = metrics_in(known)
    return [Metric(name, value) for name, value in sizes.items() if name not in taken]


def measure(outcome: Outcome, as_stored: Outcome | None = None) -> list[Finding]:
    """Return the metrics and checks that need the tensors' hashes, and so come after the tensors are read.

    `as_stored` is the result as its output format holds it.
    """
    findings = _measure(as_stored or outcome)
    if outcome.has_steps and outcome.ledger.is_all_kept and not _is_reordered(outcome.before, outcome.after):
        findings.append(Check("something changed", "failed", "the result is identical to the source"))
    return findings


def _measure(outcome: Outcome) -> list[Finding]:
    before, after, ledger = outcome.before.tensors, outcome.after.tensors, outcome.ledger
    findings: list[Finding] = [Metric(name, count) for name, count in ledger.counts().items()]
    findings += [*size_metrics(outcome.after, outcome.findings), *non_finite_findings(outcome.after)]
    if not outcome.has_steps:
        return findings

    new, identical = [], set()
    for entry in ledger.entries:
        if entry.kind != "tensor" or entry.action == "dropped":
            continue
        tensor, sources = after[entry.path], [before[origin] for origin in entry.origins if origin in before]
        if sources and tensor.equals(sources[0]):
            identical.add(entry.path)
        elif tensor.data in outcome.borrowed:
            continue
        elif (found := tensor.data.facts().non_finite) > (had := sum(t.data.facts().non_finite for t in sources)):
            new.append(f"{entry.path} gained {found - had:,}")
    findings.append(Check.of("no new NaN or infinity", new))
    weights = outcome.result.anatomy.weights
    if total := sum(tensor.numel for tensor in weights.values()):
        same = sum(tensor.numel for path, tensor in weights.items() if path in identical)
        findings.append(Metric("weights.identical_share", same / total))
    return findings
