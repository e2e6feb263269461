"""`--eval FILE.py:FUNCTION`: metrics and outputs that a user's function takes from a copy of a model's files."""

import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from modelops.base.errors import InputError
from modelops.base.text import some, suggest
from modelops.checkpoint.findings import Check, Finding, Metric, Note, failures_in, is_too_large, metrics_in, warning
from modelops.engine.gates import BASELINE, DRIFT, PARENT
from modelops.engine.ledger import ACTIONS
from modelops.jobs.plugins.scripts import Script, failure_text
from modelops.jobs.plugins.working_folder import callers_folder, visiting
from modelops.registry.runs import safe_key

EvalFunction: TypeAlias = Callable[[str], Mapping[str, Any]]
FUNCTION_FORM = re.compile(r"(.+\.py)(?:::?(\w*))?", re.IGNORECASE | re.DOTALL)
STRUCTURAL = frozenset(
    {"non_finite", "parameters", "tensor_bytes", "tensors", "weights.identical_share"}
    | {f"tensors.{action}" for action in ACTIONS}
    | {"elements.discarded", "elements.filled", "load.missing", "load.unexpected", "load.mismatched"}
)
"""The metrics that modelops takes from the tensors of any checkpoint."""
_RESERVED = STRUCTURAL | {f"{DRIFT}max_abs", f"{DRIFT}mean_abs"}


@dataclass(frozen=True)
class Measurement:
    """What the function gave for one model."""

    findings: list[Finding]
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    def as_of(self, role: str) -> list[Finding]:
        """The findings as `parent.*` or `baseline.*` metrics.

        A failure stops only the gates that need them, since that model may be the faulty one that this job replaces.
        """
        if failures := failures_in(self.findings):
            return not_measured(f"evaluation of the {role.rstrip('.')}", failures[0].detail)
        return [Metric(role + name, value) for name, value in metrics_in(self.findings).items()]

    def drift_from(self, parent: "Measurement") -> Iterator[Finding]:
        """The largest absolute difference of each array from the parent's."""
        for name, after in self.arrays.items():
            if (before := parent.arrays.get(name)) is None:
                yield from not_measured(f"metric {DRIFT}{name}", "there is no such array from a parent.")
            elif before.shape != after.shape:
                shapes = f"its shape is {list(after.shape)}, and the parent's is {list(before.shape)}."
                yield from not_measured(f"metric {DRIFT}{name}", shapes)
            else:
                differs = before != after  # equal infinities, as in masked logits, are no drift, but NaN is
                yield Metric(DRIFT + name, float(np.abs(after[differs] - before[differs]).max(initial=0)))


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

    @property
    def label(self) -> str:
        if self.script is None:
            return self.name
        return data_label(self.script.path, self.script.sha256, self.name.removeprefix(self.script.path.name))

    def measure(self, path: Path, taken: Collection[str]) -> Measurement:
        """Call the function on the model at `path`. No metric may have a name in `taken`."""
        with self.script.running() if self.script else visiting():
            try:
                returned = self.function(str(path))
            except (Exception, SystemExit) as error:
                return Measurement([Check(self.check_name, "failed", f"it raised {failure_text(error)}")])
        if not isinstance(returned, Mapping):
            problem = f"it returned {type(returned).__name__}, not a dict of numbers and arrays"
            return Measurement([Check(self.check_name, "failed", problem)])
        numbers = {str(key): number for key, value in returned.items() if (number := _number(value)) is not None}
        arrays = {str(key): array for key, value in returned.items() if (array := _array(value)) is not None}
        drifts, usable = [DRIFT + name for name in arrays], numbers | arrays
        problems = [*_problems(numbers, [*taken, *drifts]), *_problems(dict.fromkeys(drifts, 0), taken)]
        if not usable:
            problems.append("the dict that it returned has no numbers and no arrays")
        findings: list[Finding] = [Check.of(self.check_name, problems, some(usable, 8))]
        if self.script:
            findings.append(Note(f"Evaluated by {self.name}, from the file with SHA-256 {self.script.sha256}."))
        if others := [str(key) for key in returned if str(key) not in usable]:
            findings.append(warning(f"{self.name} returned values that are not numbers or arrays: {some(others)}."))
        if problems:
            return Measurement(findings)
        return Measurement([*findings, *(Metric(key, number) for key, number in numbers.items())], arrays)


def data_label(file: Path, sha256: str, suffix: str = "") -> str:
    """Name a manifest or a script so that no other has the same name: by its path from here, and by its contents."""
    path = os.path.abspath(file).removeprefix(os.path.join(callers_folder(), ""))
    return f"{path[-100:]}{suffix} (SHA-256 {sha256[:12]})"


def not_measured(name: str, reason: str) -> list[Finding]:
    return [Check(name, "not run", reason), warning(f"The {name} was not measured: {reason.splitlines()[0]}")]


def _problems(numbers: Mapping[str, float], taken: Collection[str]) -> Iterator[str]:
    # Gates ignore case, and MLflow stores `a@b` as `a_b`.
    ours = {safe_key(name).lower(): name for name in (*taken, *_RESERVED)}
    for name, number in numbers.items():
        if name.lower().startswith((PARENT, BASELINE)):
            yield f"it returned {name}, a name that is kept for the {name.lower().partition('.')[0]}; rename it"
        elif clash := ours.get(safe_key(name).lower()):
            yield f"it returned {name}, which would replace the metric {clash} of modelops or a step; rename it"
        elif is_too_large(number):
            yield f"it returned a value for {name} that is too large for a 64-bit float; return its logarithm"


def _array(value: Any) -> NDArray[Any] | None:
    """A wide copy of an array, a tensor or a list of numbers. The function may use the original's memory again."""
    try:
        if hasattr(value, "detach"):  # NumPy cannot read a tensor that has a gradient, is on a GPU or is bfloat16
            value = value.detach().cpu()
            value = (value.double() if value.is_floating_point() else value).numpy()
        array = np.asarray(value)
    except (ValueError, RuntimeError, TypeError):
        return None
    is_usable = array.ndim and array.size and array.dtype.kind in "biufc"
    return array.astype(np.result_type(array, np.float64)) if is_usable else None


def _number(value: Any) -> float | None:
    try:
        value = value.item() if hasattr(value, "item") else value  # NumPy's and torch's numbers
    except (ValueError, RuntimeError, TypeError):
        return None
    if not isinstance(value, Real):
        return None
    number: Any = value
    return int(number) if isinstance(number, int) or is_too_large(number) else float(number)
