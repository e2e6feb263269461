"""`--as safetensors`: one flat table of weights, for libraries that read nothing else."""

from collections.abc import Iterator, Mapping

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import InputError
from modelops.core.file_formats import Writer
from modelops.core.findings import warning
from modelops.core.streams import Sink
from modelops.core.tensor import Tensor
from modelops.core.tensor_stream import distinct
from modelops.core.text import counted, some
from modelops.core.tree import leaves, path_of
from modelops.families.generic.weights import Place, State, name_of, require_weights
from modelops.formats.safetensors import write_safetensors


def _arrange(checkpoint: Checkpoint) -> Checkpoint:
    chosen = _chosen(checkpoint)
    tensors: dict[str, Tensor] = {}
    written = set()
    for place, state in chosen.items():
        for key, tensor in state.items():
            if isinstance(tensor, Tensor):
                name = ".".join(map(str, (*place, key))) if len(chosen) > 1 else key
                if name in tensors:
                    raise InputError(f"two weights would both be named '{name}'.", "rename one with rename-keys.")
                tensors[name] = tensor
                written.add(path_of(*place, key))
    return checkpoint.with_tree(tensors).with_findings(*map(warning, _warnings(checkpoint, chosen, tensors, written)))


def _write(checkpoint: Checkpoint, sink: Sink) -> list[str]:
    write_safetensors(checkpoint.tree, sink)
    return []


def _chosen(checkpoint: Checkpoint) -> Mapping[Place, State]:
    """The main weights or, where none can be called that, all of them."""
    weights = require_weights(checkpoint)
    main = next(iter(weights))
    return {main: weights[main]} if len(main) == 1 and main[0] in checkpoint.layout.weights else weights


def _warnings(
    checkpoint: Checkpoint, chosen: Mapping[Place, State], tensors: Mapping[str, Tensor], written: set[str]
) -> Iterator[str]:
    homes = {path_of(*place[:1]) for place in chosen}
    left_out = dict.fromkeys(
        path if (entry := path.partition("/")[0]) in homes else entry
        for path, _ in leaves(checkpoint.tree)
        if path not in written
    )
    held = some(map(name_of, chosen))
    if left_out:
        yield f"The safetensors file holds only the tensors of {held}. Left out: {some(left_out, 30)}."
    if len(chosen) > 1:
        yield f"The weights of {held} share one safetensors file, so each key starts with its entry's name."
    if repeats := len(tensors) - len(distinct(tensors.values())):
        yield f"safetensors cannot tie weights, so {counted(repeats, 'tied tensor')} had to be written again as copies."


SAFETENSORS = Writer("safetensors", ".safetensors", _write, _arrange)
