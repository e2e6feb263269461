"""`import --task`: making a transformers folder an MLflow model that serves one of transformers' pipelines."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from modelops.base import limits
from modelops.base.errors import InputError
from modelops.base.text import suggest
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import class_name, is_for_transformers
from modelops.checkpoint.library import EXTRA, PIPELINES, CannotAskError, is_installed, pipelines_of, require_tokenizer
from modelops.formats.containers.container import Arrangement, Container, has_checkpoint_suffix
from modelops.formats.containers.finding import is_variant
from modelops.jobs.source.source import Source
from modelops.registry.artifacts.transformers_flavour import FLAVOURS, MODEL, flavour_files
from modelops.storage.local import LocalLocation
from modelops.storage.scratch import scratch_folder

_LEAVE_OUT = "leave --task out."


@dataclass(frozen=True)
class Wrapping:
    """How an import is stored: where the source's files go, and the files that are added around them."""

    arrangement: Arrangement
    folder: str = ""
    files: Mapping[str, bytes] = field(default_factory=dict)


def check_task(task: str) -> None:
    if task not in PIPELINES:
        raise InputError(f"modelops cannot serve the task '{task}'.", suggest(task, PIPELINES))
    if not is_installed("transformers"):
        raise InputError("--task needs transformers, which is not installed.", f"{EXTRA}.")


def wrapping_for(task: str | None, source: Source, checkpoint: Checkpoint, name: str) -> Wrapping:
    """Wrap a source for `task`, or not at all. `checkpoint` is the source's, with the sidecars that were given."""
    container, config = source.container, checkpoint.anatomy.configs.of()[1]
    if task is None:
        return Wrapping(container)
    if container.flavours:
        raise InputError(f"{source.label} is an MLflow model already, and keeps its flavours.", _LEAVE_OUT)
    if not (container.is_folder and len(checkpoint.anatomy.networks) == 1 and is_for_transformers(config)):
        raise InputError(
            f"--task is for a folder with one transformers network, and {source.label} is none.", _LEAVE_OUT
        )
    if is_variant(container.entry):
        raise InputError(f"MLflow would not find {container.entry}, since it loads no variant.", _LEAVE_OUT)
    try:
        if task not in (served := pipelines_of(config)):
            hint = f"use --task {' or '.join(served)}." if served else _LEAVE_OUT
            raise InputError(f"{source.label} is a {class_name(config)}, which is not a class for {task}.", hint)
        with scratch_folder() as stub:
            _write_stub(container, checkpoint, LocalLocation(stub))
            require_tokenizer(stub)
            files = flavour_files(stub, task, name)
    except CannotAskError as error:
        raise InputError(f"{source.label} cannot be served: {error}.", _LEAVE_OUT) from None
    entry = f"{MODEL}/{container.entry}"
    return Wrapping(Arrangement(entry=entry, kind=container.kind, flavours=FLAVOURS), MODEL, files)


def _write_stub(container: Container, checkpoint: Checkpoint, stub: LocalLocation) -> None:
    """Write the folder without its weights and its code."""
    for path, data in checkpoint.carried.items():
        if data.size <= limits.MAX_STRUCTURE_BYTES and not (has_checkpoint_suffix(path) or path.endswith(".py")):
            container.files.copy(path, stub.child(path))
    for path, content in checkpoint.sidecars.items():
        stub.child(path).write_bytes(content)
