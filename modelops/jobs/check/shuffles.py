"""Whether a step has moved a weight's elements by code of its own, and left its moments or averages where they were.

Keys and shapes cannot show that. A weight that has other bytes, but each byte as often as before, has been shuffled.
"""

from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, StreamCheck, Watcher
from modelops.checkpoint.places import tensors_in
from modelops.checkpoint.tree import path_of
from modelops.checkpoint.weights import is_array
from modelops.engine.parent_parameters import is_foreign
from modelops.engine.runner import Stage
from modelops.general_steps.following.positional import Holder, holders_in
from modelops.tensors.data import Data
from modelops.tensors.tensor import Tensor

_HINT = "Move them with remap, which takes the training state along, or remove that state."


def shuffle_checks(stage: Stage, result: Checkpoint) -> Iterator[StreamCheck]:
    """Check one step of the job that ends in `result`. Only a weight whose state is as it was gets read again."""
    before, old = stage.before, stage.before.tensors()
    if not (rewritten := dict(_rewritten(before, stage.after))):
        return
    kept = {tensor.data for tensor in old.values()} & {tensor.data for tensor in stage.after.tensors().values()}
    lasting = {holder.name for holder in holders_in(result)} | {pair.ema.name for pair in result.anatomy.followers}
    optimizers, averages = dict[str, str](), dict[str, str]()
    for holder in (holder for holder in holders_in(stage.after) if holder.name in lasting):
        behind = (path for path in rewritten if _is_as_it_was(holder, old[path].shape, kept))
        (averages if holder.is_average else optimizers).update(dict.fromkeys(behind, holder.name))
    for pair in (pair for pair in before.anatomy.followers if pair.ema.name in lasting):
        for key, twin in pair.twins.items():
            if (path := path_of(*pair.plain.place, pair.plain.prefix + key)) in rewritten and twin.data in kept:
                averages[path] = pair.ema.name

    def check(name: str, id: str | None, holders: Mapping[str, str]) -> StreamCheck:
        def verdict() -> Check:
            moved = (path for path in holders if _is_shuffled(old[path], rewritten[path]))
            problems = [f"the elements of {path} have moved, but not in '{holders[path]}'" for path in moved]
            return Check.of(name, problems, id=id, hint=_HINT)

        return StreamCheck(name, lambda _: Watcher(verdict))

    if optimizers:
        yield check("the moments lie as the weights do", None, optimizers)
    if averages:
        yield check("the averages lie as the weights do", "ema", averages)


def _rewritten(source: Checkpoint, result: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """The weights that a step has computed anew in the same type and shape, by their paths in `source`."""
    leaders = source.anatomy.leaders.items()
    trained = {path_of(*place, key): net.tensors[key] for place, net in leaders for key in net.trainable}
    for place, network in result.anatomy.leaders.items():
        for key, new in network.tensors.items():
            path = new.origins[0] if new.origins else path_of(*place, key)
            old = trained.get(path)
            if old is None or old.data is new.data or any(map(is_foreign, new.origins)):
                continue
            is_by_rule = new.parts != old.parts and not all(part.is_plain for part in new.parts)
            if (old.dtype, old.shape) == (new.dtype, new.shape) and not is_by_rule:
                yield path, new


def _is_as_it_was(holder: Holder, shape: tuple[int, ...], kept: Set[Data]) -> bool:
    """Whether the holder may have a slot for a weight of this shape, and the step has touched no such slot."""
    if holder.place is None:  # a file, which no step can edit
        return True
    states = [slot.state for group in holder.groups for slot in group if slot.shapes and slot.fits(shape)]
    return bool(states) and all(item.data in kept for item in tensors_in(states, ()).values() if is_array(item))


def _is_shuffled(old: Tensor, new: Tensor) -> bool:
    def counts(tensor: Tensor) -> Any:
        return sum(np.bincount(np.frombuffer(chunk, "u1"), minlength=256) for chunk in tensor.chunks())

    return bool(np.array_equal(counts(old), counts(new))) and not new.equals(old)
