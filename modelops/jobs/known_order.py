"""Letting a reverse go without `--like`, where the source's lineage shows that it restores the old order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from modelops.base.errors import InputError
from modelops.engine.plan import Planned, parse_params
from modelops.general_steps.remap.step import Remap, promise_the_order
from modelops.jobs.source.source import Source

_SETTINGS = {"untrained", "slots", "was_like"}
"""Parameters that have no bearing on the order of keys."""


def with_known_order(plan: Sequence[Planned], source: Source) -> tuple[Planned, ...]:
    """Mark the first steps of `plan` as needing no `like`, as far as they undo the last ones that made `source`."""
    stored, marked = None if source.is_part else source.origin.stored, list(plan)
    if stored is None or stored.record.into or not promise_the_order(stored.record.notes):
        return tuple(plan)
    for index, (planned, forward) in enumerate(zip(plan, reversed(stored.record.steps), strict=False)):
        if not _undoes(planned, forward):
            break
        if isinstance(planned.params, Remap):
            marked[index] = replace(planned, params=planned.params.model_copy(update={"needs_like": "never"}))
    return tuple(marked)


def _undoes(planned: Planned, forward: Mapping[str, Any]) -> bool:
    step = planned.step
    if step.reverse is None or (forward["step"], forward["revision"]) != (step.name, step.revision):
        return False
    if forward["params"].get("needs_like"):  # a step that was itself a reverse has not tried its way back
        return False
    try:
        back = step.reverse(parse_params(step, forward["params"]))
    except InputError:
        return False
    return back.model_dump(mode="json", exclude=_SETTINGS) == planned.params.model_dump(mode="json", exclude=_SETTINGS)
