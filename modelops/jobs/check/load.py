"""The load check: whether transformers would find every weight that a folder's class needs, in its shape."""

from collections.abc import Iterator
from contextlib import suppress

from modelops.base.text import counted, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import is_for_transformers
from modelops.checkpoint.findings import Check, Finding, Metric
from modelops.checkpoint.library import EXTRA, CannotAskError, Loading, is_installed, loading
from modelops.checkpoint.network import Network
from modelops.checkpoint.ties import find_vocabulary
from modelops.formats.containers.stated_dtype import without_dtype


def load_findings(result: Checkpoint, parent: Checkpoint | None = None) -> Iterator[Finding]:
    """Check each transformers network of a model folder. `parent` is the folder that a transform started from."""
    networks = result.anatomy.networks if result.configs else {}
    answers = []
    for place, network in networks.items():
        if not is_for_transformers(network.config):
            continue
        name = f"transformers loads {network.name if len(networks) > 1 else 'the model'}"
        before = parent.anatomy.networks.get(place) if parent else None
        try:
            answers.append(answer := loading(network.config, network.tensors))
        except CannotAskError as error:
            yield _not_run(name, str(error), network, before)
            continue
        if answer.problems and before and (earlier := _problems(before)):
            yield _not_run(name, f"the parent fails this check too ({some(earlier, 2)})", network, before)
        else:
            yield _verdict(name, answer)
    if answers:
        yield Metric("load.missing", sum(len(answer.missing) for answer in answers))
        yield Metric("load.unexpected", sum(len(answer.unexpected) for answer in answers))
        yield Metric("load.mismatched", sum(len(answer.mismatched) for answer in answers))


def _verdict(name: str, answer: Loading) -> Check:
    ignored = f" It would ignore {some(answer.unexpected, 4)}." * bool(answer.unexpected)
    if not answer.problems:
        return Check(name, "passed", f"{answer.model_class} finds all of its weights.{ignored}", "load")
    count = counted(len(answer.problems), "weight")
    detail = f"{answer.model_class} could not load {count}: {some(answer.problems, 8)}.{ignored}"
    return Check(name, "failed", f"{detail} Make the weights and the config agree.", "load")


def _problems(network: Network) -> list[str]:
    with suppress(CannotAskError):
        return loading(network.config, network.tensors).problems
    return []


def _not_run(name: str, why: str, network: Network, before: Network | None) -> Check:
    """Without an answer, keys or shapes that change under the same config must be taken not to load."""
    if before is None or without_dtype(network.config) != without_dtype(before.config):
        return Check(name, "not run", why, "load")
    old, new = ({key: tensor.shape for key, tensor in each.tensors.items()} for each in (before, network))
    # The class has a tied name whether or not the file does.
    words = find_vocabulary(before.tensors, before.config, new.keys() - old.keys())
    for key in new.keys() & words.names - old.keys():
        old[key] = old.get(words.embeddings[0], ())[: len(new[key])] if words.embeddings else ()
    if not (changed := [key for key in {**old, **new} if old.get(key) != new.get(key)]):
        return Check(name, "not run", why, "load")
    way_out = "Change the config to match" + f", or let transformers decide: {EXTRA}" * (
        not is_installed("transformers")
    )
    detail = f"The job changes keys or shapes ({some(changed, 4)}) but not the config, and the check cannot run: {why}."
    return Check(name, "failed", f"{detail} {way_out}.", "load")
