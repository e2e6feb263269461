"""Gates on metrics, such as `wer<=0.05` or `accuracy>=parent.accuracy-0.01`."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from modelops.base.errors import InputError
from modelops.base.text import number_text, suggest
from modelops.checkpoint.findings import Check

PARENT = "parent."
"""What the names of the parent's metrics start with."""
BASELINE = "baseline."
"""What the names of the metrics of `--baseline` start with."""
DRIFT = "drift."
"""What the names of the differences from the parent's outputs start with."""
_COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_NAME = r"[\w.\-/@]+"
# A name may contain a dash, as in `top-1`, so the text after `parent.` is first tried as the gated metric's own name.
_FORM = re.compile(
    rf"\s*(?P<metric>{_NAME})\s*(?P<comparison><=|>=|==|!=|<|>)\s*(?:(?P<bound>{_NUMBER})"
    rf"|(?P<role>(?i:parent|baseline)\.)(?P<other>(?P=metric)|{_NAME}?)"
    rf"(?:\s*(?P<sign>[-+*])\s*(?P<operand>{_NUMBER}))?)\s*"
)


def role_of(metric: str) -> str | None:
    """`PARENT` or `BASELINE` if the metric cannot be measured without that model, and otherwise None."""
    return {PARENT: PARENT, DRIFT: PARENT, BASELINE: BASELINE}.get("".join(metric.lower().partition(".")[:2]))


def is_gate(check: Check) -> bool:
    return check.name.startswith("requires ")


@dataclass(frozen=True)
class Requirement:
    """A gate: `metric comparison bound`, or `metric comparison reference sign bound` if it compares two models."""

    metric: str
    comparison: str
    bound: float
    reference: str | None = None
    sign: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        found = _FORM.fullmatch(text)
        if found is None:
            raise InputError(
                f"'{text}' is not a requirement.",
                "write a metric, one of <= >= < > == !=, and a number or a metric of the parent or the baseline, "
                "quoted for the shell: 'wer<=0.05', 'wer<=parent.wer*1.02'.",
            )
        bound = float(found["bound"] or found["operand"] or 0)
        reference = found["role"] and found["role"].lower() + found["other"]
        return cls(found["metric"], found["comparison"], bound, reference, found["sign"])

    def __str__(self) -> str:
        short = f"{self.bound:g}"
        number = short if float(short) == self.bound else f"{self.bound:.15g}"
        number = number if self.sign or not self.reference else ""
        return f"{self.metric}{self.comparison}{self.reference or ''}{self.sign or ''}{number}"

    @property
    def names(self) -> list[str]:
        return [name for name in (self.metric, self.reference) if name]

    @property
    def title(self) -> str:
        return f"requires {self}"

    def check(self, metrics: Mapping[str, float]) -> Check:
        """Test the gate against `metrics`. It fails if a metric was not measured or is NaN."""
        title, values = self.title, {}
        for name in self.names:
            if (value := metrics.get(name, metrics.get(name.lower()))) is None:
                return Check(title, "failed", f"{name} was not measured; {suggest(name, metrics)}")
            values[name] = value
        value, bound = values[self.metric], values[self.reference] if self.reference else self.bound
        if self.sign:
            bound = _ARITHMETIC[self.sign](bound, self.bound)
            bound = value if math.isclose(value, bound, rel_tol=1e-14) else bound  # in binary, 0.8 - 0.1 > 0.7
        holds = value == value and bound == bound and _COMPARISONS[self.comparison](value, bound)
        detail = ", and ".join(f"{name} is {number_text(number)}" for name, number in values.items())
        return Check(title, "passed" if holds else "failed", detail)
