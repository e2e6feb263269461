"""The checks that every v2 checkpoint must pass, and what `inspect` reports for v1 and v2."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from modelops.base.errors import CheckError, InputError
from modelops.base.text import counted, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Finding, Metric, Note, warning
from modelops.checkpoint.training import Optimizer, is_optimizer
from modelops.families.jasper.architecture import Architecture, read_architecture
from modelops.families.jasper.config import SUFFIXES, config_files, read_config
from modelops.families.jasper.keys import is_parameter, v2_name, weight_dicts
from modelops.families.jasper.settings import PUBLISHED_ASSUMED, published_config
from modelops.tensors.tensor import Tensor

_VALID = "the keys and shapes are those of a v2 network"
_MATCHES = "the weights match the config and its labels"


def check_v1(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Count the parameters, and note when the published config is assumed, since a v1 checkpoint can be run as it is.

    Its structure is checked only when it is converted.
    """
    state = _as_in_v2(checkpoint)
    yield Metric("parameters", sum(tensor.numel for tensor in _parameters(state)))
    if not config_files(checkpoint.sidecars) and published_config(state) is not None:
        yield Note(PUBLISHED_ASSUMED)


def check_v2(checkpoint: Checkpoint) -> Iterator[Finding]:
    states = weight_dicts(checkpoint)
    main = next(iter(states.values()))
    try:
        architecture = read_architecture(main)
    except CheckError as error:
        yield Check(_VALID, "failed", error.message)
        return
    yield Check.of(
        _VALID,
        _mismatches(architecture, states) or architecture.faults(),
        f"{counted(len(architecture.blocks), 'block')}, {counted(len(main), 'key')}",
    )
    if (config := read_config(checkpoint.sidecars)) is None:
        yield from _without_config(checkpoint, main)
    else:
        yield Check.of(_MATCHES, config.mismatches(main), counted(len(config.labels), "label"))
    parameters = _parameters(main)
    yield Metric("parameters", sum(tensor.numel for tensor in parameters))
    if (optimizer := checkpoint.get("optimizer")) is not None:
        yield from _optimizer_findings(optimizer, parameters)
        if checkpoint.get("scaler") is None or checkpoint.get("epoch") is None:
            yield warning("v2 training resumes only from a checkpoint that has both 'scaler' and 'epoch'.")


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    state = _as_in_v2(checkpoint)
    architecture = read_architecture(state)
    facts = {
        "weights": [entry or "a bare state dict" for entry in weight_dicts(checkpoint)],
        "parameters": sum(tensor.numel for tensor in _parameters(state)),
        "features": architecture.inputs,
        "classes": architecture.classes,
    }
    try:
        config = read_config(checkpoint.sidecars)
        problems = ["none"] if config is None else config.mismatches(state)
    except InputError as error:
        config, problems = None, [error.message]
    if config is None or problems:
        shown = ("filters", "kernel", "repeat", "residual", "dense")
        blocks = [{key: getattr(block, key) for key in shown} for block in architecture.blocks]
        return facts | {"config": some(problems, 3), "blocks": blocks}
    return facts | {
        "config": some(config_files(checkpoint.sidecars)),
        "activation": config.activation,
        "masking": config.masking,
        "labels": "".join(config.labels),
        "blocks": [asdict(block) for block in config.architecture.blocks],
    }


def _as_in_v2(checkpoint: Checkpoint) -> dict[str, Any]:
    main = next(iter(weight_dicts(checkpoint).values()))
    return {name: tensor for key, tensor in main.items() if (name := v2_name(key)) is not None}


def _without_config(checkpoint: Checkpoint, state: Mapping[str, Any]) -> Iterator[Finding]:
    yield Check(_MATCHES, "not run", "there is no config sidecar; give one with --with")
    if others := [name for name in checkpoint.sidecars if name.lower().endswith(SUFFIXES)]:
        yield warning(f"There is no 'jasper' section in {some(others)}, so this checkpoint has no config.")
    if published_config(state) is not None:
        yield Note(PUBLISHED_ASSUMED)


def _parameters(state: Mapping[str, Any]) -> list[Tensor]:
    return [tensor for key, tensor in state.items() if is_parameter(key) and isinstance(tensor, Tensor)]


def _mismatches(architecture: Architecture, states: Mapping[str | None, Mapping[str, Any]]) -> list[str]:
    return [
        problem if entry is None else f"{entry}/{problem}"
        for entry, state in states.items()
        for problem in architecture.mismatches(state)
    ]


def _optimizer_findings(optimizer: Any, parameters: list[Tensor]) -> Iterator[Finding]:
    """Check that the optimizer's state fits the parameters.

    It knows them only by position, so a slot matches if its moments have the shape of the parameter at that position.
    """
    if not (isinstance(optimizer, dict) and is_optimizer(optimizer) and isinstance(slots := optimizer["state"], dict)):
        yield warning("The 'optimizer' entry is not a torch optimizer's state, so v2 cannot resume from it.")
        return
    listed = Optimizer((), (), optimizer).slots
    pairs = zip(listed, parameters, strict=True) if len(listed) == len(parameters) else ()
    fitting = [slot.id for slot, parameter in pairs if slot.fits(parameter.shape)]
    strays = [number for number in slots if number not in fitting]
    yield Metric("optimizer.slots", len(slots))
    yield Metric("optimizer.slots_matched", len(slots) - len(strays))
    if len(listed) != len(parameters):
        yield warning(
            f"The optimizer has {len(listed)} parameters and the network {len(parameters)}, so v2 cannot resume."
        )
    elif strays:
        yield warning(f"The optimizer's slots {some(strays)} do not fit their parameters, so v2 cannot resume from it.")
