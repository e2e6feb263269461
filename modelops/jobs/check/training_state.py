"""Whether a result's training state still belongs to its weights, whichever steps made it."""

from collections.abc import Iterator, Mapping

from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Finding
from modelops.checkpoint.network import Copy, Network
from modelops.checkpoint.tree import path_of
from modelops.engine.fitting import shapes_of
from modelops.engine.runner import Outcome
from modelops.general_steps.following.audit import left_behind
from modelops.general_steps.following.positional import holders_in
from modelops.jobs.check.shuffles import shuffle_checks
from modelops.tensors.tensor import Tensor

_SETTINGS = {
    "like": "use remap with `like`, a checkpoint of the new code, which gives the order",
    "untrained": "name the buffers and frozen weights in the step's `untrained`",
    "slots": "give the step `slots: declared` or `slots: sorted` (--slots), as the training code lists its parameters",
}
_STRIP = "remove the optimizer with --apply strip-training-state"
_REMAP = "make the change with remap, rename-keys or drop-keys, which take the training state along"


def training_state_findings(outcome: Outcome) -> list[Finding]:
    if not outcome.stages:
        return []
    findings: list[Finding] = []
    for holder, problem, is_by_hand in left_behind(outcome.stages, outcome.result):
        ways = [_REMAP] if is_by_hand else [_SETTINGS[name] for name in problem.settings]
        ways.append("drop it with drop-keys --entry" if holder.is_average else _STRIP)
        hint = f"You can {', or '.join(ways)}."
        name, id = ("the averages fit the weights", "ema") if holder.is_average else ("the optimizer lines up", None)
        findings.append(Check.of(name, [f"'{holder.name}' would be misaligned: {problem}"], id=id, hint=hint))
    source = outcome.before.checkpoint
    if source.anatomy.followers:
        result = outcome.traced
        if stale := [problem for pair in source.anatomy.followers for problem in _stale(pair, source, result)]:
            hint = "Change the copy in the same way, as remap and rename-keys can, or remove it with drop-keys."
            findings.append(Check.of("the averages fit the weights", stale, id="ema", hint=hint))
    if source.anatomy.followers or holders_in(source):
        findings += [check for stage in outcome.stages for check in shuffle_checks(stage, outcome.result)]
    return findings


def _stale(old: Copy, source: Checkpoint, result: Checkpoint) -> Iterator[str]:
    """Say how a copy that is still there has come to differ from its network, unless only the copy was changed."""
    anatomy, plain = result.anatomy, source.anatomy.networks[old.plain.place]
    keys = {path_of(*plain.place, key): key for key in old.whole_keys}
    twins = {path_of(*old.ema.place, twin): key for key, twin in old.whole_keys.items()}
    copy = anatomy.networks.get(old.ema.place) or anatomy.others.get(old.ema.place) or Network((), {})
    heir = next((net for net in anatomy.leaders.values() if any(_from(it, keys) for it in net.tensors.values())), None)
    if not heir or not any(_from(it, twins) for key, it in copy.tensors.items() if key.startswith(old.ema.prefix)):
        return
    is_moved = any(_from(tensor, keys) not in (key, None) or _moves(tensor) for key, tensor in heir.tensors.items())
    if not is_moved and shapes_of(heir.state) == shapes_of(plain.state):
        return
    pairs = (it for it in anatomy.followers if (it.ema.place, it.ema.prefix) == (old.ema.place, old.ema.prefix))
    if (new := next(pairs, None)) is None:
        yield f"{old.ema.name} no longer has the keys and shapes of {heir.name}"
    elif len(new.unused) > len(old.unused):
        yield f"{old.ema.name} still has {some(new.unused, 3)}"
    elif not old.lacking and new.lacking and new.plain.prefix == old.plain.prefix:
        yield f"{old.ema.name} lacks {some(new.lacking, 3)}"
    else:
        origins = {key: {_from(new.plain.tensors[key], keys), _from(twin, twins)} for key, twin in new.twins.items()}
        if crossed := [key for key, both in origins.items() if len(both - {None}) > 1]:
            yield f"{old.ema.name} has the average of another weight under {some(crossed, 3)}"
        elif unlike := [key for key, twin in new.twins.items() if _moves(twin) != _moves(new.plain.tensors[key])]:
            yield f"{old.ema.name} has its elements in another order in {some(unlike, 3)}"


def _moves(tensor: Tensor) -> set[tuple[str, str, str]]:
    return {(part.taken, part.placed, part.how) for part in tensor.parts if not part.is_plain}


def _from(tensor: Tensor, keys: Mapping[str, str]) -> str | None:
    """The key of the tensor's main origin, if that is among these paths."""
    return keys.get(tensor.origins[0]) if tensor.origins else None
