"""`modelops inspect`: what a checkpoint holds."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modelops.core.arguments import checked_arguments
from modelops.core.errors import ModelopsError
from modelops.core.findings import notes_in
from modelops.core.runner import weights_of
from modelops.core.tensor import Tensor
from modelops.core.tensor_stream import distinct
from modelops.core.text import short_text
from modelops.core.tree import leaves
from modelops.pipeline.resolve import RefLike
from modelops.pipeline.source import open_source
from modelops.registry.store import Store


@dataclass(frozen=True)
class TensorInfo:
    path: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Inspection:
    ref: str
    layout: str
    container: str
    file: str
    file_bytes: int
    tensor_bytes: int
    """Tied tensors count once."""
    digest: str | None
    """As recorded, for a version that modelops made."""
    tensors: Sequence[TensorInfo]
    values: Mapping[str, str]
    """Everything that is not a tensor, shortened, by path."""
    sidecars: Sequence[str]
    details: Mapping[str, Any]
    """What the family has to say, such as speakers or network settings."""
    warnings: Sequence[str]
    kind: str | None
    """Of a model folder, such as `transformers`, `sentence-transformers`, `diffusers` or `peft`."""
    flavours: Sequence[str]
    """Those of an MLflow model that holds it."""
    parameters: int
    """The values in its weights, buffers included. Tied tensors count once."""
    shards: Sequence[str]
    """A model folder's weight files."""


@checked_arguments
def inspect(ref: RefLike, *, file: str | None = None, tracking_uri: str | None = None) -> Inspection:
    """Describe a checkpoint from its structure. Tensor data is read only where its family needs to."""
    with open_source(Store.at(tracking_uri), ref, file, drop_unknown=True, purpose="use") as source:
        checkpoint, model = source.checkpoint, source.model
        shards = (
            [path for path in source.files.paths if path.endswith(".distcp")]
            if model and not model.networks
            else source.found.weight_files
        )
        warnings, details = notes_in(checkpoint.findings, warnings=True), {}
        if checkpoint.layout.describe is not None:
            try:
                details = dict(
                    checkpoint.layout.describe(checkpoint.without_unknown().with_sidecars(source.lent_sidecars))
                )
            except ModelopsError as error:
                warnings.append(f"Its details could not be read: {error.message}")
        tensors = checkpoint.tensors()
        return Inspection(
            ref=source.label,
            layout=checkpoint.layout.name,
            container=str(source.packing.format),
            file=source.entry if model else posixpath.basename(source.entry),
            file_bytes=sum(source.files.open(path).size for path in shards),
            tensor_bytes=sum(tensor.nbytes for tensor in distinct(tensors.values())),
            digest=source.origin.recorded_digest,
            tensors=[TensorInfo(path, item.dtype.name, item.shape, item.nbytes) for path, item in tensors.items()],
            values={path: short_text(leaf) for path, leaf in leaves(checkpoint.tree) if not isinstance(leaf, Tensor)},
            sidecars=[*checkpoint.sidecars, *checkpoint.carried],
            details=details,
            warnings=warnings,
            kind=model.kind if model else None,
            flavours=model.flavours if model else (),
            parameters=sum(tensor.numel for tensor in distinct(weights_of(checkpoint).values())),
            shards=shards if model else (),
        )
