"""Whether a result, as its files will hold it, has lost something that its weights cannot do without."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from modelops.base.errors import InputError
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, failures_in
from modelops.checkpoint.places import name_of, tensors_in
from modelops.checkpoint.reading import ClassPolicy
from modelops.checkpoint.training import Optimizer, is_optimizer_file, optimizers_in
from modelops.checkpoint.tree import path_of
from modelops.formats.containers.container import has_checkpoint_suffix
from modelops.jobs.source.source import Source
from modelops.jobs.write.derivation import Derived


def with_losses_checked(derived: Derived) -> Derived:
    if derived.package is None:
        return derived
    source, result = derived.derivation.source, derived.package.held or derived.package.checkpoint
    hint = "Keep the optimizer, or save the checkpoint again after calling optimizer.eval()."
    stranded = Check.of(
        "the weights are those to evaluate", [*_stranded(source, result)], id="training-mode", hint=hint
    )
    return derived.with_findings(*failures_in([stranded, lost_tensors_check(source.checkpoint)]))


def lost_tensors_check(checkpoint: Checkpoint) -> Check:
    lost = [f"{name} would be lost" for name in checkpoint.reading.lost_tensors]
    hint = "Make each a buffer with register_buffer, and pickle the networks again."
    return Check.of("the networks keep every tensor", lost, id="values", hint=hint)


def _stranded(source: Source, result: Checkpoint) -> Iterator[str]:
    """Name each schedule-free optimizer that is gone without a trace, while the weights that it trained are there."""
    anatomy = source.checkpoint.anatomy
    optimizers = [it for it in (*anatomy.optimizers, *_in_files_left_out(source, result)) if it.is_in_training_mode]
    if not optimizers:
        return
    used = {origin for tensor in result.tensors().values() for origin in tensor.origins}
    weights = {tensor.origins[0] for tensor in result.anatomy.weights.values() if tensor.origins}
    trained = {path_of(*place, key) for place, network in anatomy.leaders.items() for key in network.trainable}
    for optimizer in optimizers:
        if weights & trained and used.isdisjoint(tensors_in(optimizer.saved, optimizer.place)):
            yield (
                f"the schedule-free optimizer in '{name_of(optimizer.place)}' was saved in training mode, "
                "so the weights to evaluate can only be worked out from its state"
            )


def _in_files_left_out(source: Source, result: Checkpoint) -> Iterator[Optimizer]:
    """The optimizers in a Trainer's files that the result does not carry. Only their structure is read."""
    lenient = replace(source.container.decoder, policy=ClassPolicy(drop_unknown=True))
    for path, data in source.checkpoint.carried.items():
        if is_optimizer_file(path) and has_checkpoint_suffix(path) and data not in result.carried.values():
            with suppress(InputError):  # what torch did not save is no schedule-free optimizer
                saved, _ = lenient.read(source.container.files.open(path))
                yield from optimizers_in({path: saved.tree}, ())
