"""`modelops steps`: list the available steps and their parameters."""

from collections.abc import Iterable

from modelops.base.arguments import checked_arguments
from modelops.jobs.plugins.own_steps import OwnSteps, PluginLike
from modelops.jobs.plugins.step_info import StepInfo, describe_step


@checked_arguments
def steps(name: str | None = None, *, plugins: PluginLike | Iterable[PluginLike] = ()) -> list[StepInfo]:
    """Describe every step with its parameters.

    Args:
        name: Describe only this step.
        plugins: Python files whose steps are listed beside the installed ones.

    Raises:
        InputError: There is no such step, or a file cannot be loaded.
    """
    known = OwnSteps.load(plugins).catalogue
    return [describe_step(known.step(item)) for item in (sorted(known.steps) if name is None else [name])]
