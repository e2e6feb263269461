"""The step that merges an adapter."""

import shlex
from collections.abc import Iterator
from typing import Annotated

from pydantic import BeforeValidator, Field

from modelops.base.errors import InputError, listed
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import dump_json
from modelops.checkpoint.findings import Finding, Headline, Metric, Note, warning
from modelops.checkpoint.places import name_of, patterns_for
from modelops.checkpoint.state_dicts import rename_keys
from modelops.checkpoint.tree import like
from modelops.checkpoint.weights import State
from modelops.engine.parent_parameters import Parent
from modelops.engine.step import Effects, Params, sidecar_patterns, step
from modelops.general_steps.lora.adapter import CONFIG, Adapter, read_adapter
from modelops.general_steps.lora.arithmetic import change_measure
from modelops.general_steps.lora.merge import Merge
from modelops.general_steps.lora.model_config import Model
from modelops.general_steps.lora.placement import Placement, best_placements
from modelops.general_steps.lora.tokenizer import tokenizer_files, tokenizer_paths, with_tokenizer_of
from modelops.general_steps.reach import optimizer_warnings, require_networks
from modelops.general_steps.rename import checked_rules, parse_rule


class MergeAdapter(Params):
    adapter: Parent = Field(description="The folder that PEFT saved, or a version of it.")
    adapter_rule: Annotated[tuple[str, ...], BeforeValidator(checked_rules)] = Field(
        (), description="'PATTERN -> REPLACEMENT' for the adapter's keys, such as 'q_proj -> query'. Repeatable."
    )


def _effects(checkpoint: Checkpoint, params: MergeAdapter) -> Effects:
    weights = patterns_for(*checkpoint.anatomy.networks)
    configs = sidecar_patterns(checkpoint.anatomy.configs.named("config.json"))
    tokenizer = sidecar_patterns(tokenizer_paths(checkpoint, params.adapter.checkpoint))
    both = (*weights, *tokenizer)
    return Effects(changes=(*both, *configs), adds=both, drops=both, renames=weights)


@step("merge-adapter", revision=1, effects=_effects)
def merge_adapter(checkpoint: Checkpoint, params: MergeAdapter) -> Checkpoint:
    """Merge a PEFT LoRA adapter into the weights, as PEFT's merge_and_unload does.

    Every tensor of the adapter must find exactly one weight. The weights keep their types, and a model folder's config
    follows a resized vocabulary, an untied head or a new one.
    """
    if own := checkpoint.anatomy.configs.named(CONFIG):
        raise InputError(
            f"the model is an adapter, or has one that would be applied on top of the merge: it holds {some(own)}.",
            "give --model the base alone, without adapter files, and --adapter the adapter.",
        )
    adapter = read_adapter(params.adapter, list(map(parse_rule, params.adapter_rule)))
    merge, model = _only_fit(checkpoint, adapter, params.adapter.ref)
    placement = merge.placement

    result = checkpoint.with_change(placement.place, lambda _: _merged_state(merge, model, adapter))
    path, config = checkpoint.anatomy.configs.of(name_of(placement.place))
    if path is not None and model.config != config:
        result = result.with_sidecar(path, dump_json(model.config))
    if model.has_new_vocabulary:
        result = with_tokenizer_of(result, params.adapter)
    elif tokenizer_files(params.adapter.checkpoint):
        result = result.with_findings(Note("The vocabulary keeps its size, so the adapter's tokenizer was not taken."))
    return result.with_findings(
        Headline(f"Merged {params.adapter.ref.rpartition('/')[2]}"),
        Metric("adapter.layers_merged", len(merge.merged)),
        Metric("adapter.tensors_replaced", len(merge.replaced)),
        *([change_measure(merge.merged)] if merge.merged else []),
        *merge.findings,
        *model.findings,
        *_remarks(checkpoint, placement, adapter, params.adapter),
    )


def _only_fit(checkpoint: Checkpoint, adapter: Adapter, ref: str) -> tuple[Merge, Model]:
    attempts, weights = [], {place: checkpoint.anatomy.stored[place] for place in require_networks(checkpoint)}
    for placement in best_placements(weights, adapter.names):
        path, config = checkpoint.anatomy.configs.of(name_of(placement.place))
        if config.get("quantization_config"):
            raise InputError(
                f"the base is quantised: {path} has a quantization_config.",
                "merge into the model that it was made from, and quantise the result.",
            )
        merge = Merge(adapter, placement, config)
        attempts.append((merge, Model(merge, config, adapter.settings)))
    fitting = [(merge, model) for merge, model in attempts if not (merge.problems or model.problems)]
    if len(fitting) > 1:
        places = [merge.placement for merge, _ in fitting]
        entry = f"{name_of(places[0].place)}/" * (places[0].place != places[1].place)
        rule = shlex.quote(f"^ -> {entry}{places[0].added}")
        raise InputError(
            f"{ref} fits in several places: {some(places, 10)}.",
            f"choose one with a rule such as --adapter-rule {rule}.",
        )
    if not fitting:
        merge, model = attempts[0]
        problems, trained_on = merge.problems or model.problems, adapter.settings.base_model_name_or_path
        raise InputError(
            listed(f"{ref} does not fit the base", problems, limit=len(problems)),
            f"check that this is the model that it was trained on{f', {trained_on}' * bool(trained_on)}. If only the "
            "names differ, rename the adapter's with --adapter-rule 'PATTERN -> REPLACEMENT'. "
            f"The base has keys such as {some(_samples(merge), 4)}.",
        )
    return fitting[0]


def _samples(merge: Merge) -> list[str]:
    matrices = [key for key, tensor in merge.before.items() if len(tensor.shape) > 1]
    return [key for key in matrices if ".0." in key] or matrices or list(merge.before)


def _merged_state(merge: Merge, model: Model, adapter: Adapter) -> State:
    placement = merge.placement
    kept = {key: item for key, item in placement.state.items() if key in model.tensors or key not in merge.before}
    state = like(placement.state, {**kept, **model.tensors})
    if not placement.dropped or model.tensors.keys() <= merge.before.keys():
        return state
    # A loader adds the prefix to all keys or to none, so a file that gains a head needs it on the rest.
    outside = {placement.without_entry(name) for name in adapter.names} | set(merge.vocabulary.names).difference(
        merge.vocabulary.embeddings
    )
    return rename_keys(state, lambda key: key if key in outside else placement.dropped + key)


def _remarks(checkpoint: Checkpoint, placement: Placement, adapter: Adapter, parent: Parent) -> Iterator[Finding]:
    if trained_on := adapter.settings.base_model_name_or_path:
        yield Note(f"The adapter names its base as {trained_on}. Only its keys and shapes can be checked.")
    if placement.dropped or placement.added:
        lacking = "base" if placement.dropped else "adapter"
        yield Note(f"The {lacking}'s keys lack the prefix '{placement.dropped or placement.added}'.")
    if adapter.unused:
        yield warning(f"{parent} also holds these networks, which were not merged: {some(adapter.unused)}.")
    others = [place for place in checkpoint.anatomy.networks if place != placement.place]
    if others and not checkpoint.configs:
        yield warning(f"The adapter went into {name_of(placement.place)}, and not into {some(map(name_of, others))}.")
    yield from optimizer_warnings(checkpoint, "belongs to the weights as they were before the merge.")
