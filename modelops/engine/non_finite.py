"""Counting NaN and infinity where they break a model: in its weights and its optimizer's state."""

from modelops.base.text import counted, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Finding, Metric, Note, warning
from modelops.checkpoint.places import children, containers, tensors_in, words_in
from modelops.checkpoint.training import is_optimizer, is_training_state
from modelops.engine.ledger import Contents
from modelops.tensors.data import Data
from modelops.tensors.scanning import distinct

_OPTIMIZER_WORDS = frozenset({"optim", "optimizer", "optimizers", "optimiser", "optimisers"})


def non_finite_findings(contents: Contents) -> list[Finding]:
    """Return the metric `non_finite`, a warning that names the tensors it counts, and a note on any others."""
    faulty = {path: tensor for path, tensor in contents.tensors.items() if tensor.data.facts().non_finite}
    vital = _vital_data(contents.checkpoint) if faulty else set()
    broken = {path: tensor for path, tensor in faulty.items() if tensor.data in vital}
    count = sum(tensor.data.facts().non_finite for tensor in distinct(broken.values()))
    findings: list[Finding] = [Metric("non_finite", count)]
    if broken:
        total = counted(count, "value")
        findings.append(warning(f"The checkpoint holds {total} of NaN or infinity, in {some(broken, 20)}."))
    if others := {path: tensor for path, tensor in faulty.items() if path not in broken}:
        text = f"non_finite counts only weights and optimizer state, and not the NaN or infinity in {some(others)}."
        # A best score starts at infinity, which is no cause for alarm.
        findings.append(Note(text, warning=any(tensor.numel > 1 for tensor in others.values())))
    return findings


def _vital_data(checkpoint: Checkpoint) -> set[Data]:
    """Return the data of the weights and optimizer state, or of every tensor if no weights can be identified."""
    anatomy = checkpoint.anatomy
    vital = [anatomy.weights, [net.state for net in anatomy.networks.values()], list(anatomy.loose_averages.values())]
    for place, node in containers(checkpoint.tree):
        for key, _, value in children(node, place):
            is_entry = key in checkpoint.layout.weights and isinstance(value, list | tuple)
            is_named_so = is_training_state(key, value) and not _OPTIMIZER_WORDS.isdisjoint(words_in(key))
            vital += [value] if is_entry or is_named_so or is_optimizer(value) else []
    return {tensor.data for tensor in tensors_in(vital, ()).values()}
