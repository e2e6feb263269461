"""What every v2 checkpoint is held to, and what `inspect` says of either version."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import CheckError
from modelops.core.findings import Check, Finding, Metric, warning
from modelops.core.tensor import Tensor
from modelops.core.text import counted, some
from modelops.families.jasper.architecture import Architecture, read_architecture
from modelops.families.jasper.config import Config, read_config
from modelops.families.jasper.keys import is_parameter, v2_name, weight_dicts

_VALID = "the keys and shapes are those of a v2 network"
_MATCHES = "the weights match the config and its labels"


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
        _mismatches(architecture, states),
        f"{counted(len(architecture.blocks), 'block')}, {counted(len(main), 'key')}",
    )
    if (config := read_config(checkpoint.sidecars)) is None:
        yield Check(_MATCHES, "not run", "there is no config sidecar; give one with --with")
    else:
        yield Check.of(_MATCHES, _against_config(config, architecture, main), counted(len(config.labels), "label"))
    parameters = _parameters(main)
    yield Metric("parameters", sum(tensor.numel for tensor in parameters))
    if (optimizer := checkpoint.get("optimizer")) is not None:
        yield from _optimizer_findings(optimizer, parameters)
        if checkpoint.get("scaler") is None or checkpoint.get("epoch") is None:
            yield warning("v2 training resumes only from a checkpoint that has both 'scaler' and 'epoch'.")


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    main = next(iter(weight_dicts(checkpoint).values()))
    state = {name: tensor for key, tensor in main.items() if (name := v2_name(key)) is not None}
    config = read_config(checkpoint.sidecars)
    architecture = read_architecture(state) if config is None else config.architecture
    blocks = [asdict(block) for block in architecture.blocks]
    facts = {
        "parameters": sum(tensor.numel for tensor in _parameters(state)),
        "features": architecture.inputs,
        "classes": architecture.classes,
    }
    if config is None:
        return facts | {
            "blocks": [{key: block[key] for key in block if key not in ("stride", "dilation")} for block in blocks]
        }
    return facts | {
        "activation": config.activation,
        "masking": config.masking,
        "labels": "".join(config.labels),
        "blocks": blocks,
    }


def _parameters(state: Mapping[str, Any]) -> list[Tensor]:
    return [tensor for key, tensor in state.items() if is_parameter(key) and isinstance(tensor, Tensor)]


def _mismatches(architecture: Architecture, states: Mapping[str | None, Mapping[str, Any]]) -> list[str]:
    return [
        problem if entry is None else f"{entry}/{problem}"
        for entry, state in states.items()
        for problem in architecture.mismatches(state)
    ]


def _against_config(config: Config, found: Architecture, state: Mapping[str, Any]) -> list[str]:
    wanted = config.architecture
    if wanted.classes != found.classes:
        return [f"the config has {len(config.labels)} labels and a blank, but the decoder has {found.classes} classes"]
    if len(wanted.blocks) != len(found.blocks):
        return [f"the config has {counted(len(wanted.blocks), 'block')}, but the weights have {len(found.blocks)}"]
    return wanted.mismatches(state)


def _optimizer_findings(optimizer: Any, parameters: list[Tensor]) -> Iterator[Finding]:
    """The optimizer knows parameters only by position, so a slot matches if its moments have that one's shape."""
    try:
        ids = [number for group in optimizer["param_groups"] for number in group["params"]]
        slots, positions = dict(optimizer["state"]), {number: position for position, number in enumerate(ids)}
    except (KeyError, TypeError, ValueError, IndexError):
        yield warning("The 'optimizer' entry is not a torch optimizer's state, so v2 cannot resume from it.")
        return

    def fits(number: Any, slot: Any) -> bool:
        if len(ids) != len(parameters) or number not in positions or not isinstance(slot, Mapping):
            return False
        # Novograd's second moment and Adam's step are scalars.
        shapes = {value.shape for value in slot.values() if isinstance(value, Tensor)} - {()}
        return shapes <= {parameters[positions[number]].shape}

    strays = [number for number, slot in slots.items() if not fits(number, slot)]
    yield Metric("optimizer.slots", len(slots))
    yield Metric("optimizer.slots_matched", len(slots) - len(strays))
    if len(ids) != len(parameters):
        yield warning(
            f"The optimizer has {len(ids)} parameters and the network {len(parameters)}, so v2 cannot resume from it."
        )
    elif strays:
        yield warning(f"The optimizer's slots {some(strays)} do not fit their parameters, so v2 cannot resume from it.")
