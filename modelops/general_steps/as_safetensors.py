"""`--as safetensors`: one flat table of weights, for libraries that read nothing else."""

from collections.abc import Iterator, Mapping
from typing import Any

from modelops.base.errors import InputError, listed
from modelops.base.text import some
from modelops.checkpoint.checkpoint import USUAL_WEIGHTS, Checkpoint
from modelops.checkpoint.file_formats import Writer
from modelops.checkpoint.findings import Check, warning
from modelops.checkpoint.places import Place, children, is_within, keys_of, name_of, opened
from modelops.checkpoint.training import is_training_state
from modelops.checkpoint.tree import holds_tensor, leaves, path_of
from modelops.checkpoint.weights import State, is_array, is_named_average, is_weight
from modelops.formats.safetensors import tie_warnings, write_safetensors
from modelops.general_steps.reach import require_networks
from modelops.tensors.streams import Sink
from modelops.tensors.tensor import Tensor


def _arrange(checkpoint: Checkpoint) -> Checkpoint:
    chosen = _chosen(checkpoint)
    if unwritable := _unwritable(checkpoint, chosen):
        raise InputError(
            listed("safetensors holds only plain, named tensors, and would lack these weights", unwritable),
            "keep the checkpoint in torch's format, which holds them all.",
        )
    tensors: dict[str, Tensor] = {}
    written = set()
    for place, state in chosen.items():
        for key, tensor in state.items():
            if isinstance(tensor, Tensor):
                name = ".".join(map(str, (*keys_of(place), key))) if len(chosen) > 1 else key
                if name in tensors:
                    raise InputError(f"two weights would both be named '{name}'.", "rename one with rename-keys.")
                tensors[name] = tensor
                written.add(path_of(*place, key))
    warnings = map(warning, _warnings(checkpoint, chosen, tensors, written))
    return checkpoint.with_tree(tensors).with_findings(*warnings, *_lost_networks(checkpoint, chosen, tensors))


def _lost_networks(
    checkpoint: Checkpoint, chosen: Mapping[Place, State], tensors: Mapping[str, Tensor]
) -> Iterator[Check]:
    """Fail if a network is left out that is no copy of the main one. A family knows which of its own are needed."""
    known = () if checkpoint.layout.weights is USUAL_WEIGHTS else checkpoint.layout.weights
    held = {tensor.data for tensor in tensors.values()}
    lost = [
        f"{network.name} would be left out"
        for place, network in checkpoint.anatomy.networks.items()
        if place not in chosen and keys_of(place)[0] not in known
        if not (network.is_named_raw or is_named_average(*place))
        if any(tensor.data not in held for tensor in network.tensors.values())
    ]
    if lost:
        hint = "Keep torch's format, or remove it first with --apply drop-keys --entry NAME."
        yield Check.of("the file holds every network", lost, id="networks", hint=hint)


def _write(checkpoint: Checkpoint, sink: Sink) -> list[str]:
    write_safetensors(checkpoint.tree, sink, checkpoint.reading.metadata or None)
    return []


def _chosen(checkpoint: Checkpoint) -> Mapping[Place, State]:
    """Return the weights in the main entry, or all networks if there is none."""
    networks, anatomy = require_networks(checkpoint), checkpoint.anatomy
    return {place: network.state for place, network in (anatomy.main if anatomy.has_main_entry else networks).items()}


def _unwritable(checkpoint: Checkpoint, chosen: Mapping[Place, State]) -> list[str]:
    """The weights in the chosen state dicts, or beside them in the main entry, that would not be in the file."""
    found = [
        name_of(inner)
        for place, state in chosen.items()
        for _, inner, value in children(state, place)
        if not isinstance(value, Tensor) and _has_weights(value)
    ]
    top, tree = opened(checkpoint.tree)
    entries = {key: (place, value) for key, place, value in children(tree, top) if not isinstance(value, Tensor)}
    usual = (entries[key] for key in checkpoint.layout.weights if key in entries)
    main = next(((place, value) for place, value in usual if _has_weights(value)), None)
    return found if main is None or top in chosen else [*found, *_beside(*main, chosen)]


def _beside(place: Place, node: Any, chosen: Mapping[Place, State]) -> Iterator[str]:
    if place in chosen:
        return
    if any(is_within(state, place) for state in chosen):
        for key, inner, value in children(node, place):
            if not is_training_state(key, value):
                yield from _beside(inner, value, chosen)
    elif is_array(node) if isinstance(node, Tensor) else _has_weights(node):
        yield name_of(place)


def _has_weights(value: Any) -> bool:
    return holds_tensor(value) or any(is_weight(leaf) for _, leaf in leaves(value))


def _warnings(
    checkpoint: Checkpoint, chosen: Mapping[Place, State], tensors: Mapping[str, Tensor], written: set[str]
) -> Iterator[str]:
    top, tree = opened(checkpoint.tree)
    left_out = dict.fromkeys(_left_out(top, tree, chosen, written))
    held = some(map(name_of, chosen))
    if left_out:
        yield f"The safetensors file holds only the tensors of {held}. Left out: {some(left_out, 30)}."
    if len(chosen) > 1:
        yield f"The weights of {held} share one safetensors file, so each key starts with its entry's name."
    yield from tie_warnings(tensors)


def _left_out(place: Place, node: Any, chosen: Mapping[Place, State], written: set[str]) -> Iterator[str]:
    for _, inner, value in children(node, place):
        if any(is_within(state, inner) for state in chosen):
            yield from _left_out(inner, value, chosen, written)
        elif path_of(*inner) not in written:
            yield name_of(inner)


SAFETENSORS = Writer("safetensors", ".safetensors", _write, _arrange)
