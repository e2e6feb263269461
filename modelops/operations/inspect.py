"""`modelops inspect`: what a checkpoint holds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modelops.base.arguments import checked_arguments
from modelops.base.errors import ModelopsError
from modelops.base.text import short_text
from modelops.checkpoint.findings import failures_in, notes_in
from modelops.checkpoint.tree import leaves
from modelops.jobs.plugins.own_steps import OwnSteps, PluginLike
from modelops.jobs.source.resolve import RefLike
from modelops.jobs.source.source import open_source, purpose_to_show
from modelops.registry.client.store import Store
from modelops.tensors.scanning import distinct
from modelops.tensors.tensor import Tensor


@dataclass(frozen=True)
class TensorInfo:
    path: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """The result of `inspect`: a checkpoint's layout, file format, tensors, other values and sidecars."""

    ref: str
    layout: str
    container: str
    file: str
    file_bytes: int
    tensor_bytes: int
    """The total size of the tensors. Tied tensors count once."""
    digest: str | None
    """The digest recorded when modelops made this version, or None for any other source."""
    tensors: Sequence[TensorInfo]
    values: Mapping[str, str]
    """A shortened repr of every value that is not a tensor, by path."""
    sidecars: Sequence[str]
    details: Mapping[str, Any]
    """Facts specific to the model family, such as speakers or network settings."""
    warnings: Sequence[str]
    kind: str | None
    """The kind of model folder, such as `transformers`, `sentence-transformers`, `diffusers` or `peft`, or None."""
    flavours: Sequence[str]
    """The flavours of the MLflow model that holds the checkpoint, if there is one."""
    parameters: int
    """The number of elements in the weights, buffers included. Tied tensors count once."""
    shards: Sequence[str]
    """A model folder's weight files."""


@checked_arguments
def inspect(
    ref: RefLike,
    *,
    file: str | None = None,
    plugins: PluginLike | Iterable[PluginLike] = (),
    tracking_uri: str | None = None,
) -> Inspection:
    """Describe a checkpoint from its structure. Tensor data is read only if its family's details need it.

    Args:
        ref: A version such as `jasper@v1`, a path or a URI.
        file: Which checkpoint to read, if `ref` holds several.
        plugins: YAML files that declare a team's own families.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: `ref` does not exist, or cannot be read as a checkpoint.
        CheckError: The file or the version's records are damaged.
        StoreError: The registry or the storage failed.
    """
    known = OwnSteps.load(plugins).catalogue
    with open_source(Store.at(tracking_uri), ref, file, drop_unknown=True, purpose=purpose_to_show(ref)) as opened:
        source = opened.knowing(known)
        checkpoint, container = source.checkpoint, source.container
        warnings, details = notes_in(checkpoint.findings, warnings=True), {}
        warnings += [check.detail for check in failures_in(checkpoint.findings)]
        if checkpoint.layout.describe is not None:
            try:
                details = dict(checkpoint.layout.describe(source.usable.without_unknown()))
            except ModelopsError as error:
                warnings.append(f"Its details could not be read: {error.message}")
        tensors = checkpoint.tensors()
        return Inspection(
            ref=source.label,
            layout=checkpoint.layout.name,
            container=container.format,
            file=container.own_entry,
            file_bytes=sum(container.files.open(path).size for path in container.weight_files),
            tensor_bytes=sum(tensor.nbytes for tensor in distinct(tensors.values())),
            digest=source.origin.recorded_digest,
            tensors=[TensorInfo(path, item.dtype.name, item.shape, item.nbytes) for path, item in tensors.items()],
            values={path: short_text(leaf) for path, leaf in leaves(checkpoint.tree) if not isinstance(leaf, Tensor)},
            sidecars=[*checkpoint.sidecars, *checkpoint.carried],
            details=details,
            warnings=warnings,
            kind=container.kind,
            flavours=container.flavours,
            parameters=checkpoint.anatomy.parameters,
            shards=container.weight_files if container.kind else (),
        )
