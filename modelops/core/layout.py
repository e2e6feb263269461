"""What a family tells the runner: its layouts, and any readers and writers of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelops.core.dtypes import Array
from modelops.core.findings import Finding
from modelops.core.streams import ByteSource, Sink
from modelops.core.tensor import Tensor

if TYPE_CHECKING:
    from modelops.core.checkpoint import Checkpoint

USUAL_WEIGHTS = (
    "state_dict",
    "model_state_dict",
    "model",
    "module",
    "net",
    "network",
    "weights",
    "params",
    "ema_state_dict",
    "model_ema",
    "state_dict_ema",
    "ema",
    "raw_state_dict",
)


@dataclass(frozen=True)
class Bundle:
    """What makes a version load with `mlflow.pyfunc.load_model` where modelops is not installed."""

    sources: Mapping[str, bytes]
    """Python files by name. They become one package, so they import each other relatively."""
    loader: str
    """The module among them with `load(checkpoint_path, settings)`, whose result has `predict(input, params)`."""
    settings: Mapping[str, Any]
    """Stored as JSON and handed to the loader."""
    signature: Mapping[str, Any]
    """MLflow's `ModelSignature.to_dict()` form."""
    requirements: Sequence[str]
    """Distribution names; the installed versions are pinned."""


@dataclass(frozen=True)
class Runtime:
    """How to run a layout's network. Each function raises `CannotRunError` for a checkpoint that it cannot run."""

    load_network: Callable[[Checkpoint, str | None], Any]
    """The `torch.nn.Module` for a part, or for the usual part given None, in eval mode."""
    probe: Callable[[Checkpoint, str | None], Array] | None = None
    """A part's outputs on a fixed input, for `--drift`."""
    evaluate: Callable[[Checkpoint, Path, str | None], Iterable[Finding]] | None = None
    """Metrics of a part on the data that a manifest lists, for `--eval`."""
    sample: Callable[[Checkpoint, int], Iterable[Finding]] | None = None
    """Checks and pictures from running the network on that many fixed seeds, for `--samples`."""
    bundle: Callable[[Checkpoint], Bundle] | None = None
    """Must not import torch."""
    prepare: Callable[[Checkpoint, Path | None, str | None], None] | None = None
    """Raises `InputError`, without reading tensors, if the part or the manifest could not be used."""
    in_use: Callable[[Checkpoint, str | None], tuple[Mapping[str, Tensor], object]] | None = None
    """The weights and the settings that decide a part's outputs. Without it, the whole checkpoint is taken to."""


@dataclass(frozen=True)
class Layout:
    """One shape that a family's checkpoints take, such as `jasper:v1`."""

    name: str
    matches: Callable[[Checkpoint], bool] = field(repr=False)
    """Decides from the structure alone, and must cope with any tree."""
    check: Callable[[Checkpoint], Iterable[Finding]] | None = field(default=None, repr=False)
    """Structural checks and metrics, run on every result that has this layout."""
    describe: Callable[[Checkpoint], Mapping[str, Any]] | None = field(default=None, repr=False)
    """Facts for `modelops inspect`, as JSON values."""
    sidecars: tuple[str, ...] = ()
    """Glob patterns, in lower case, for the files that a folder brings along."""
    weights: tuple[str, ...] = USUAL_WEIGHTS
    """The top-level entries that may hold state dicts, the main one first. With none, only a bare state dict is one."""
    strip: Callable[[Checkpoint], Checkpoint] | None = field(default=None, repr=False)
    """Removes training state, leaving what the family's loaders need."""
    runtime: Runtime | None = field(default=None, repr=False)

    @property
    def family(self) -> str:
        return self.name.partition(":")[0]


UNKNOWN = Layout("unknown", matches=lambda checkpoint: True)


@dataclass(frozen=True)
class Reader:
    """Reads a container of a family's own. It is offered every file that is not a torch or safetensors file."""

    name: str
    read: Callable[[ByteSource, bool], Checkpoint | None]
    """Given the file and `--drop-unknown`; returns None for a file that is not its kind."""


@dataclass(frozen=True)
class Writer:
    """A format for `--as`."""

    name: str
    suffix: str
    write: Callable[[Checkpoint, Sink], Iterable[str]]
    """Writes the file and returns warnings. Raises `InputError`, before writing, if the checkpoint does not fit."""
