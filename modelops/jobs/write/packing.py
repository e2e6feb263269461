"""Choosing how a result is packed: as one file or as its source's kind of folder, and with which MLflow flavours."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Finding, Note, failures_in, warning
from modelops.engine.ledger import main_origin, sidecar_hashes
from modelops.engine.runner import Outcome, weights_of
from modelops.formats.containers.container import TORCH, Container, Packing, has_checkpoint_suffix
from modelops.formats.containers.folders.configs import is_training_file, model_class, model_config, stated_sizes
from modelops.formats.containers.folders.finding import CHECKPOINT, DISTRIBUTED, FolderPacking
from modelops.formats.containers.folders.folder import PatchedProgram
from modelops.formats.containers.mlmodel import MLMODEL
from modelops.formats.containers.output_format import OutputFormat
from modelops.formats.torch.patching import why_not_patchable
from modelops.jobs.plugins.installed import catalogue, container, folder_container
from modelops.jobs.source.source import Source
from modelops.tensors.data import Data

FOLDER_FORMATS = (TORCH.name, "safetensors")
"""The formats in which a model folder or a registry version can be written."""
T = TypeVar("T")


@dataclass(frozen=True)
class Package:
    """A result that is ready to be written."""

    outcome: Outcome
    """The steps' outcome, with only the files that will be written, and with warnings about those left out."""
    container: Container
    like: Packing
    other_parents: Sequence[Source] = ()
    """The parents besides the source. They are checked against their digests when the result is written."""

    @property
    def is_folder(self) -> bool:
        return isinstance(self.like, FolderPacking)


def package(source: Source, outcome: Outcome, repack: OutputFormat, *, as_one_file: bool = False) -> Package:
    model = source.packing
    is_folder = isinstance(model, FolderPacking) and model.kind != DISTRIBUTED and not as_one_file
    networks = model.networks if isinstance(model, FolderPacking) and is_folder else ()
    if repack.max_shard_bytes is not None and not any(network.can_be_sharded for network in networks):
        raise InputError(
            "--max-shard-size is for a model folder whose library reads shards, and the result is none.",
            "leave it out.",
        )
    if not isinstance(model, FolderPacking):
        return Package(outcome, container(repack.format or TORCH.name), model)
    if not is_folder:
        return _as_one_file(source, model, outcome, repack)
    if failures_in(outcome.findings):
        return Package(outcome, folder_container(repack), model)
    if model.flavours and (why := _why_untrue(source, model, outcome, repack)):
        text = f"The result loses the MLflow flavour {some(model.flavours)}, because {why}."
        outcome = _with_files(outcome, outcome.result, warning(text))
        if model.kind == CHECKPOINT:
            return _as_one_file(source, model, outcome, repack)
        outcome, model = _out_of_mlflow(outcome, model)
    outcome = _with_files(outcome, _with_lent_sidecars_back(source, outcome.result), *_findings(source, model, outcome))
    if source.checkpoint.is_program and model.kind == CHECKPOINT:
        readers, archive = catalogue().readers.values(), source.files.open(source.entry)
        return Package(outcome, PatchedProgram(readers, archive=archive, before=outcome.before.tensors), model)
    writer = folder_container(None if model.kind == CHECKPOINT else repack)
    return Package(_with_files(outcome, writer.arrange(outcome.result, model)), writer, model)


def repacks(source: Source, repack: OutputFormat) -> bool:
    """Whether `repack` would change the source's format or sharding, even in a job without steps."""
    model = source.packing
    if not isinstance(model, FolderPacking):
        return repack.format is not None and not _has_format(model.format, repack.format)
    if model.kind in (DISTRIBUTED, CHECKPOINT):
        return model.kind == DISTRIBUTED or _changes_format(source, repack)
    planned = folder_container(repack).plan(source.checkpoint, model)
    return any(
        new.entry != old.entry or (old.is_sharded and new.shards != old.shards)
        for old, new in zip(model.networks, planned, strict=True)
    )


def _has_format(found: str | None, wanted: str) -> bool:
    return str(found).startswith(wanted)


def _changes_format(source: Source, repack: OutputFormat) -> bool:
    """Whether `--as` changes the format of an MLflow model's one checkpoint.

    There, `torch` means a plain state dict.
    """
    return repack.format is not None and (
        source.checkpoint.is_program or not _has_format(source.packing.format, repack.format)
    )


def _why_untrue(source: Source, model: FolderPacking, outcome: Outcome, repack: OutputFormat) -> str | None:
    """Why the MLflow flavours' loaders could not be trusted to load the result, or None if they can."""
    checkpoint = source.checkpoint
    if model.kind == CHECKPOINT:
        if checkpoint.has_unknown:
            return "--drop-unknown left values out"
        if _changes_format(source, repack) or not (
            checkpoint.is_program or str(model.format).startswith(FOLDER_FORMATS)
        ):
            return "its checkpoint is written in another format"
        if checkpoint.is_program:
            if outcome.before.values != outcome.after.values:
                return "values other than its weights changed"
            return why_not_patchable(source.files.open(source.entry), outcome.before.tensors, outcome.after.tensors)
    before, after = weights_of(checkpoint), weights_of(outcome.result)
    if model_class(checkpoint) != model_class(outcome.result):
        return "its config names another class"
    # transformers builds the model from the config, and takes a head that is no longer tied from the file.
    follows_config = model.kind == "transformers"
    resizes = list(zip(stated_sizes(checkpoint), stated_sizes(outcome.result), strict=True)) if follows_config else []

    def fits(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
        return len(old) == len(new) and all(a == b or (a, b) in resizes for a, b in zip(old, new, strict=True))

    moved = [path for path in before if path not in after or not fits(before[path].shape, after[path].shape)]
    moved += [path for path in after if path not in before and not follows_config]
    return f"its weights no longer have the same names and shapes ({some(moved, 3)})" if moved else None


def _as_one_file(source: Source, model: FolderPacking, outcome: Outcome, repack: OutputFormat) -> Package:
    result, own = outcome.result, source.checkpoint
    sidecars = {name: content for name, content in result.sidecars.items() if name not in own.sidecars}
    lent = {source.family_files[name] for name in source.lent_sidecars}
    left = [path for path in (*own.sidecars, *result.carried, *model.stale) if path not in lent]
    said = (
        [warning(f"The result is one file, without these files of {source.label}: {some(left, 30)}.")] if left else []
    )
    outcome = _with_files(outcome, replace(result, sidecars=sidecars, carried={}, configs={}), *said)
    if model.kind == DISTRIBUTED:
        like = Packing(f"{source.files.root.name}.pt")
    else:
        like = Packing("model.pt" if model.networks[0].is_sharded else posixpath.basename(model.entry), model.format)
    return Package(outcome, container(repack.format or TORCH.name), like)


def _out_of_mlflow(outcome: Outcome, model: FolderPacking) -> tuple[Outcome, FolderPacking]:
    """Unwrap the model folder that an MLflow model holds, and move its tokenizer and other components into it."""
    result, start = outcome.result, f"{model.root}/" if model.root else ""

    def inside(files: Mapping[str, T]) -> dict[str, T]:
        return {
            path.removeprefix(start): item for path, item in files.items() if path.startswith(start) and path != MLMODEL
        }

    components = {
        path.split("/", 2)[-1]: data for path, data in result.carried.items() if path.startswith("components/")
    }
    given = {name: content for name, content in result.sidecars.items() if "/" not in name and name != MLMODEL}
    sidecars = inside(result.sidecars) | given
    carried: dict[str, Data] = {
        path: data for path, data in (components | inside(result.carried)).items() if path not in sidecars
    }
    networks = tuple(
        replace(
            network,
            entry=network.entry.removeprefix(start),
            shards={key: path.removeprefix(start) for key, path in network.shards.items()},
            metadata=inside(network.metadata),
        )
        for network in model.networks
    )
    left = [MLMODEL, *(path for path, data in result.carried.items() if data not in carried.values())]
    said = warning(f"The result is the {model.kind} folder alone, without {some(left, 30)}.")
    moved = replace(result, sidecars=sidecars, carried=carried, configs=inside(result.configs))
    return _with_files(outcome, moved, said), replace(
        model, entry=networks[0].entry, root="", networks=networks, flavours=()
    )


def _with_lent_sidecars_back(source: Source, result: Checkpoint) -> Checkpoint:
    """Move the sidecars that steps saw under bare file names back to their paths in the model folder."""
    for name in source.lent_sidecars:
        if (path := source.family_files[name]) != name and name in result.sidecars:
            others = {other: content for other, content in result.sidecars.items() if other != name}
            result = replace(result, sidecars=others).with_sidecar(path, result.sidecars[name])
    return result


def _findings(source: Source, model: FolderPacking, outcome: Outcome) -> Iterator[Finding]:
    if model.stale:
        yield warning(f"These weights would not follow the change, so they were left behind: {some(model.stale, 30)}.")
    if others := [path for path in outcome.result.carried if may_be_weights(path)]:
        yield warning(f"These files may hold weights too, and were copied as they are: {some(others, 30)}.")
    heirs: dict[Data, dict[Data, str]] = {}
    for path, tensor in outcome.after.tensors.items():
        if (origin := main_origin(tensor)) is not None:
            heirs.setdefault(outcome.before.tensors[origin].data, {})[tensor.data] = path
    says_untied = model_config(outcome.result, "model")[1].get("tie_word_embeddings") is False
    if (
        model.kind != CHECKPOINT
        and not says_untied
        and (untied := [paths for paths in heirs.values() if len(paths) > 1])
    ):
        yield warning(
            f"{some(untied[0].values())} came from one tensor, and are now apart. If the model's class ties them "
            "and they differ, set tie_word_embeddings to false in its config."
        )
    if source.checkpoint.is_program and model.flavours:
        yield Note(
            f"Its archive is that of {source.label} with new weights, so it is exactly as safe to load as that one."
        )


def may_be_weights(path: str) -> bool:
    return has_checkpoint_suffix(path) and not (is_training_file(path) or path.endswith(("training_args.bin", ".pkl")))


def _with_files(outcome: Outcome, result: Checkpoint, *findings: Finding) -> Outcome:
    """The outcome with the sidecars and carried files of `result`."""
    after = replace(outcome.after, sidecars=sidecar_hashes(result.sidecars), carried=result.carried)
    return replace(outcome, result=result, after=after, findings=outcome.findings + findings)
