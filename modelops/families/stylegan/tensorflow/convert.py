"""Converting TensorFlow's three networks."""

from collections.abc import Iterator

from modelops.base.errors import InputError, listed
from modelops.base.text import counted
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check
from modelops.families.stylegan.converted import Part, assemble
from modelops.families.stylegan.ignored import ignored_notes
from modelops.families.stylegan.tensorflow.file import HEADERS, NAMES, variables_of
from modelops.families.stylegan.tensorflow.options import translate
from modelops.families.stylegan.tensorflow.variables import (
    growth_problems,
    is_left_behind,
    state_dict,
    variable_problems,
)

_NEW_NAMES = {"G": "G", "D": "D", "Gs": "G_ema"}


def refusals(checkpoint: Checkpoint) -> list[str]:
    """Every reason why the file cannot be converted. One that holds for several networks is given once."""
    headers = checkpoint.get(HEADERS)
    owners: dict[str, list[str]] = {}
    for name in headers:
        for problem in _problems(checkpoint, name):
            owners.setdefault(problem, []).append(str(name))
    reasons = [f"{', '.join(names)}: {problem}" for problem, names in owners.items()]
    if set(headers) != set(NAMES):
        found = "a single network" if len(headers) == 1 else counted(len(headers), "network")
        reasons.insert(0, f"it holds {found} instead of the three G, D and Gs")
    return reasons


def from_tf(checkpoint: Checkpoint) -> Checkpoint:
    if reasons := refusals(checkpoint):
        raise InputError(
            listed("this TensorFlow pickle cannot be converted", reasons),
            "modelops converts fully grown, square StyleGAN2 and StyleGAN2-ADA networks, saved as (G, D, Gs).",
        )
    parts, ignored, total, dropped = [], {}, 0, 0
    for name, new_name in _NEW_NAMES.items():
        found, variables = translate(checkpoint.get(HEADERS)[name]), variables_of(checkpoint, name)
        assert found.settings is not None and found.dialect is not None
        parts.append(Part.of(new_name, found.settings, state_dict(variables, found.settings, found.dialect)))
        ignored[name] = found.ignored
        total += len(variables)
        dropped += sum(is_left_behind(variable, found.dialect) for variable in variables)
    detail = f"{total - dropped:,} used, and {dropped:,} dropped that only progressive growing needs"
    check = Check("every variable is accounted for", "passed", detail)
    return checkpoint.with_tree(assemble(parts, {})).with_findings(check, *ignored_notes(ignored))


def _problems(checkpoint: Checkpoint, name: str) -> Iterator[str]:
    found, variables = translate(checkpoint.get(HEADERS)[name]), variables_of(checkpoint, name)
    yield from found.problems
    if found.dialect is None:
        return
    if name in NAMES and found.dialect.role != name[0]:
        yield "the networks are not in the order G, D, Gs"
    yield from growth_problems(variables, found.dialect)
    if found.settings is not None:
        yield from variable_problems(variables, found.settings, found.dialect)
