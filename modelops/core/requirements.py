"""Gates on metrics, such as `wer<=0.05`."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from modelops.core.errors import InputError
from modelops.core.findings import Check
from modelops.core.text import number_text, suggest

_COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_FORM = re.compile(r"\s*([\w.\-/]+)\s*(<=|>=|==|!=|<|>)\s*([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)\s*")


@dataclass(frozen=True)
class Requirement:
    metric: str
    comparison: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        found = _FORM.fullmatch(text)
        if found is None:
            raise InputError(
                f"'{text}' is not a requirement.",
                "write a metric, one of <= >= < > == !=, and a number, quoted for the shell: 'wer<=0.05'.",
            )
        return cls(found[1], found[2], float(found[3]))

    def __str__(self) -> str:
        return f"{self.metric}{self.comparison}{self.bound:g}"

    def check(self, metrics: Mapping[str, float]) -> Check:
        """A metric that was not measured, or is NaN, fails."""
        name = f"requires {self}"
        value = metrics.get(self.metric, metrics.get(self.metric.lower()))
        if value is None:
            return Check(name, "failed", f"{self.metric} was not measured; {suggest(self.metric, metrics)}")
        holds = value == value and _COMPARISONS[self.comparison](value, self.bound)
        return Check(name, "passed" if holds else "failed", f"{self.metric} is {number_text(value)}")
