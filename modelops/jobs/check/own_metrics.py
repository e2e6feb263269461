"""`--eval FILE.py:FUNCTION`: metrics that a user's function takes from a copy of a model's files."""

import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

from modelops.base.errors import InputError
from modelops.base.text import some, suggest
from modelops.checkpoint.findings import Check, Finding, Metric, Note, failures_in, is_too_large, warning
from modelops.engine.gates import DRIFT, PARENT
from modelops.engine.ledger import ACTIONS
from modelops.jobs.plugins.scripts import Script, failure_text
from modelops.jobs.plugins.working_folder import visiting
from modelops.registry.runs import safe_key

EvalFunction: TypeAlias = Callable[[str], Mapping[str, Any]]
FUNCTION_FORM = re.compile(r"(.+\.py)(?:::?(\w*))?", re.IGNORECASE | re.DOTALL)
STRUCTURAL = frozenset(
    {"non_finite", "parameters", "tensor_bytes", "tensors", "weights.identical_share"}
    | {f"tensors.{action}" for action in ACTIONS}
)
"""The metrics that modelops takes from the tensors of any checkpoint."""
_RESERVED = STRUCTURAL | {f"{DRIFT}max_abs", f"{DRIFT}mean_abs"}


@dataclass(frozen=True)
class Evaluator:
    name: str
    function: EvalFunction
    script: Script | None = None

    @classmethod
    def parse(cls, given: str | os.PathLike[str] | EvalFunction) -> "Evaluator | None":
        """Load the function that `given` is or names. Returns None if `given` names a manifest instead."""
        if callable(given):
            return cls(getattr(given, "__name__", type(given).__name__), given)
        if not (found := FUNCTION_FORM.fullmatch(os.fspath(given).strip())):
            return None
        script, name = Script.load(found[1]), found[2]
        if not callable(function := getattr(script.module, name or "", None)):
            own = script.module.__name__
            names = [key for key, item in vars(script.module).items() if getattr(item, "__module__", None) == own]
            if name:
                raise InputError(f"{found[1]} has no function '{name}'.", suggest(name, names))
            example = shlex.quote(f"{found[1]}:{(names or ['FUNCTION'])[0]}")
            raise InputError(f"--eval {given} names no function.", f"write {example}.")
        return cls(f"{script.path.name}:{name}", function, script)

    @property
    def check_name(self) -> str:
        return f"evaluation by {self.name}"

    def measure(self, path: Path, taken: Collection[str]) -> list[Finding]:
        """The metrics of the model at `path`, or a failed check. None may have a name in `taken`."""
        with self.script.running() if self.script else visiting():
            try:
                returned = self.function(str(path))
            except (Exception, SystemExit) as error:
                return [Check(self.check_name, "failed", f"it raised {failure_text(error)}")]
        if not isinstance(returned, Mapping):
            return [Check(self.check_name, "failed", f"it returned {type(returned).__name__}, not a dict of numbers")]
        numbers = {str(key): number for key, value in returned.items() if (number := _number(value)) is not None}
        problems = list(_problems(numbers, taken))
        if not numbers:
            problems.append("the dict that it returned has no numbers")
        findings: list[Finding] = [Check.of(self.check_name, problems, some(numbers, 8))]
        if self.script:
            findings.append(Note(f"Evaluated by {self.name}, from the file with SHA-256 {self.script.sha256}."))
        if others := [str(key) for key in returned if str(key) not in numbers]:
            findings.append(warning(f"{self.name} returned values that are not single numbers: {some(others)}."))
        return findings if problems else [*findings, *(Metric(key, number) for key, number in numbers.items())]

    def as_of_the_parent(self, findings: list[Finding]) -> Iterator[Finding]:
        """Turn the parent's findings into `parent.*` metrics.

        A failure becomes a warning, since the parent may be the faulty checkpoint that this job mends.
        """
        for failure in failures_in(findings):
            yield Check("evaluation of the parent", "not run", failure.detail)
            yield warning(f"The parent was not evaluated by {self.name}: {failure.detail.splitlines()[0]}")
        yield from (Metric(PARENT + item.name, item.value) for item in findings if isinstance(item, Metric))


def _problems(numbers: Mapping[str, float], taken: Collection[str]) -> Iterator[str]:
    # Gates ignore case, and MLflow stores `a@b` as `a_b`.
    ours = {safe_key(name).lower(): name for name in (*taken, *_RESERVED)}
    for name, number in numbers.items():
        if name.lower().startswith(PARENT):
            yield f"it returned {name}, a name that is kept for the parent; rename it"
        elif clash := ours.get(safe_key(name).lower()):
            yield f"it returned {name}, which would replace the metric {clash} of modelops or a step; rename it"
        elif is_too_large(number):
            yield f"it returned a value for {name} that is too large for a 64-bit float; return its logarithm"


def _number(value: Any) -> float | None:
    try:
        value = value.item() if hasattr(value, "item") else value  # NumPy's and torch's numbers
    except (ValueError, RuntimeError, TypeError):
        return None
    if not isinstance(value, Real):
        return None
    number: Any = value
    return int(number) if isinstance(number, int) or is_too_large(number) else float(number)
