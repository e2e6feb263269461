"""The step that merges an adapter."""

import glob
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator

from modelops.base.errors import InputError, listed
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import dump_json
from modelops.checkpoint.findings import Check, Finding, Headline, Metric, Note, warning
from modelops.checkpoint.known_classes import LANGUAGE_HEAD, LOGITS_BIAS
from modelops.checkpoint.library import EXTRA, is_installed
from modelops.checkpoint.places import name_of
from modelops.checkpoint.state_dicts import rename_keys
from modelops.checkpoint.tree import like, path_of
from modelops.checkpoint.weights import State
from modelops.engine.parent_parameters import Parent
from modelops.engine.step import Effects, sidecar_patterns, step
from modelops.general_steps.lora.adapter import CONFIG, Adapter, read_adapter
from modelops.general_steps.lora.arithmetic import change_measure
from modelops.general_steps.lora.asking import answers
from modelops.general_steps.lora.beside import Beside
from modelops.general_steps.lora.merge import Merge
from modelops.general_steps.lora.model_config import Model
from modelops.general_steps.lora.parameters import MergeAdapter
from modelops.general_steps.lora.placement import Placement, best_placements
from modelops.general_steps.numbered import renamed
from modelops.general_steps.reach import optimizer_warnings, require_networks
from modelops.general_steps.rename import parse_rule

_WRAPPER = re.compile(r"^((module|_orig_mod)\.)+|(?<=\.)(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def _settle(checkpoint: Checkpoint, params: MergeAdapter) -> MergeAdapter:
    adapter = _read(checkpoint, params)
    found = [said for network in checkpoint.anatomy.networks.values() if (said := answers(network, adapter))]
    if not found or any(said != found[0] for said in found):
        return params
    return params.model_copy(update={key: item for key, item in found[0].items() if getattr(params, key) in (None, {})})


def _effects(checkpoint: Checkpoint, params: MergeAdapter) -> Effects:
    adapter = _read(checkpoint, params)
    merge, _ = _only_fit(checkpoint, adapter, params)
    place, beside = merge.placement.place, _beside(checkpoint, params, adapter, merge.placement)

    def paths(keys: Iterable[str]) -> tuple[str, ...]:
        return tuple(glob.escape(path_of(*place, key)) for key in keys)

    replaces, prefix = bool(adapter.copies or adapter.originals), _prefix_to_add(merge.placement, adapter)
    reach = sorted(merge.reach | {LOGITS_BIAS} if replaces else merge.reach)
    config = filter(None, [checkpoint.anatomy.configs.of(name_of(place))[0]])
    files = sidecar_patterns([*beside.taken, *(config if replaces or params.untie or beside.config else ())])
    new = [key for key in reach if key not in merge.before]
    old_head = filter(LANGUAGE_HEAD.fullmatch, merge.before if adapter.copies else ())
    return Effects(
        changes=(*paths(reach), *files),
        adds=(*paths(new), *paths(prefix + key for key in new if prefix), *files),
        drops=(*paths(old_head), *sidecar_patterns(beside.dropped)),
        renames=paths(merge.placement.state if prefix else ()),
    )


@step("merge-adapter", revision=2, effects=_effects, settle=_settle)
def merge_adapter(checkpoint: Checkpoint, params: MergeAdapter) -> Checkpoint:
    """Merge a PEFT LoRA adapter into the weights, as PEFT's merge_and_unload does.

    Every tensor of the adapter must find exactly one weight. The weights keep their types, and a model folder's config
    follows a resized vocabulary, an untied head or a new one.
    """
    adapter = _read(checkpoint, params)
    merge, model = _only_fit(checkpoint, adapter, params)
    placement = merge.placement
    beside = _beside(checkpoint, params, adapter, placement)

    result = beside.put_into(checkpoint.with_change(placement.place, lambda _: _merged_state(merge, model, adapter)))
    path, config = checkpoint.anatomy.configs.of(name_of(placement.place))
    if path is not None and (edited := beside.with_settings(model.config)) != config:
        result = result.with_sidecar(path, dump_json(edited))
    return result.with_findings(
        Headline(f"Merged {params.adapter.ref.rpartition('/')[2]}"),
        Metric("adapter.layers_merged", len(merge.merged)),
        Metric("adapter.tensors_replaced", len(merge.replaced)),
        *([change_measure(merge.merged)] if merge.merged else []),
        *merge.findings,
        *model.findings,
        *_about_files(beside, model),
        *_remarks(checkpoint, placement, adapter, params.adapter),
    )


def _read(checkpoint: Checkpoint, params: MergeAdapter) -> Adapter:
    """Read the adapter, with its names as `stored_as` has them and without those of torch's wrappers."""
    if own := checkpoint.anatomy.configs.named(CONFIG):
        raise InputError(
            f"the model is an adapter, or has one that would be applied on top of the merge: it holds {some(own)}.",
            "give --model the base alone, without adapter files, and --adapter the adapter.",
        )
    adapter = read_adapter(params.adapter, list(map(parse_rule, params.adapter_rule)))
    keys = [key for network in checkpoint.anatomy.networks.values() for key in network.state]
    if not any(map(_WRAPPER.search, keys)):
        adapter = adapter.renamed(lambda name: _WRAPPER.sub("", name))
    return adapter.renamed(lambda name: renamed(name, params.stored_as))


def _beside(checkpoint: Checkpoint, params: MergeAdapter, adapter: Adapter, placement: Placement) -> Beside:
    config = checkpoint.anatomy.configs.of(name_of(placement.place))[0]
    return Beside(checkpoint, params.adapter.checkpoint, adapter.folder, posixpath.dirname(config or ""))


def _about_files(beside: Beside, model: Model) -> Iterator[Finding]:
    if beside.taken:
        yield Note(f"These files come from the adapter's folder: {some(beside.taken, 10)}.")
    if unused := list(beside.unused(beside.with_settings(model.config))):
        hint = "Merge into a base that has these already, or take them out of the adapter's folder."
        yield Check.of("all that is beside the adapter is used", unused, id="adapter", hint=hint)
    if model.has_new_vocabulary and beside.leaves_old_tokenizer:
        problem = "the adapter changes the number of tokens, but brings no tokenizer to replace the base's"
        hint = "Save the one that it was trained with in its folder, or give that one's files by --with."
        yield Check.of("the tokenizer follows the vocabulary", [problem], id="adapter", hint=hint)
    elif model.has_new_vocabulary and not beside.gives_tokenizer:
        yield warning("The result has no tokenizer. Use it with the one that the adapter was trained with.")


def _only_fit(checkpoint: Checkpoint, adapter: Adapter, params: MergeAdapter) -> tuple[Merge, Model]:
    ref = params.adapter.ref
    attempts, weights = [], {place: checkpoint.anatomy.stored[place] for place in require_networks(checkpoint)}
    for placement in best_placements(weights, adapter.names):
        path, config = checkpoint.anatomy.configs.of(name_of(placement.place))
        if config.get("quantization_config"):
            raise InputError(
                f"the base is quantised: {path} has a quantization_config.",
                "merge into the model that it was made from, and quantise the result.",
            )
        merge = Merge(adapter, placement, config, params)
        attempts.append((merge, Model(merge, config, adapter.settings, params.architecture)))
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
        asking = f", or let transformers match them ({EXTRA})" * (not is_installed("transformers"))
        raise InputError(
            listed(f"{ref} does not fit the base", problems, limit=len(problems)),
            f"check that this is the model that it was trained on{f', {trained_on}' * bool(trained_on)}. If only the "
            f"names differ, rename the adapter's with --adapter-rule 'PATTERN -> REPLACEMENT'{asking}. "
            f"The base has keys such as {some(_samples(merge), 4)}.",
        )
    return fitting[0]


def _samples(merge: Merge) -> list[str]:
    matrices = [key for key, tensor in merge.before.items() if len(tensor.shape) > 1]
    return [key for key in matrices if ".0." in key] or matrices or list(merge.before)


def _prefix_to_add(placement: Placement, adapter: Adapter) -> str:
    """The prefix that the base lacks, if the adapter has a head outside it. One around the head too is a wrapper's."""
    is_outside = any(not placement.without_entry(name).startswith(placement.dropped) for name in adapter.names)
    return placement.dropped * is_outside


def _merged_state(merge: Merge, model: Model, adapter: Adapter) -> State:
    placement = merge.placement
    kept = {key: item for key, item in placement.state.items() if key in model.tensors or key not in merge.before}
    state = like(placement.state, {**kept, **model.tensors})
    if not _prefix_to_add(placement, adapter) or model.tensors.keys() <= merge.before.keys():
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
        yield warning(f"{parent} also holds these adapters, which were not merged: {some(adapter.unused)}.")
    others = [place for place in checkpoint.anatomy.networks if place != placement.place]
    if others and not checkpoint.configs:
        yield warning(f"The adapter went into {name_of(placement.place)}, and not into {some(map(name_of, others))}.")
    yield from optimizer_warnings(checkpoint, "belongs to the weights as they were before the merge.")
