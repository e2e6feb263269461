"""`modelops steps`: the catalogue, as users see it."""

from modelops.pipeline.plugins import catalogue
from modelops.pipeline.step_info import StepInfo, describe_step


def steps(name: str | None = None) -> list[StepInfo]:
    """Every installed step, or only the one of that name."""
    chosen = sorted(catalogue().steps) if name is None else [name]
    return [describe_step(catalogue().step(item)) for item in chosen]
