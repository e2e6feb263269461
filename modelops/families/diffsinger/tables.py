"""Where DiffSinger keeps its table of speakers, and where other tools leave copies of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.tensors.data import Computed
from modelops.tensors.dtypes import FLOATS, Array, DType
from modelops.tensors.tensor import Tensor

TABLE_KEYS = {"acoustic": "model.fs2.spk_embed.weight", "variance": "model.spk_embed.weight"}


@dataclass(frozen=True, eq=False)
class Table:
    """A table's rows, held as bytes so that those which are not edited keep every bit."""

    dtype: DType
    rows: Array

    @classmethod
    def of(cls, tensor: Tensor) -> "Table":
        return cls(tensor.dtype, np.frombuffer(b"".join(tensor.chunks()), "u1").reshape(tensor.shape[0], -1))

    def __len__(self) -> int:
        return len(self.rows)

    def values(self) -> Array:
        return self.dtype.decode(self.rows.tobytes()).reshape(len(self), -1)

    def encode(self, values: Array) -> Array:
        """Encode each row of `values` as bytes of this table's dtype."""
        return np.frombuffer(self.dtype.encode(values), "u1").reshape(len(values), -1)

    def with_rows(self, numbers: list[int], rows: Array | int) -> "Table":
        edited = self.rows.copy()
        edited[numbers] = rows
        return Table(self.dtype, edited)

    def in_place_of(self, tensor: Tensor) -> Tensor:
        raw = self.rows.tobytes()
        return replace(tensor, data=Computed(tensor.dtype, len(raw), tensor.data.position, lambda: (raw,)))


def main_weights(checkpoint: Checkpoint) -> Mapping[Any, Any]:
    """The `state_dict` entry, or the whole file if that is all that was saved."""
    state = checkpoint.get("state_dict", checkpoint.tree)
    return state if isinstance(state, Mapping) else {}


def category_of(checkpoint: Checkpoint) -> str | None:
    state, category = main_weights(checkpoint), checkpoint.get("category")
    if isinstance(category, str) and category in TABLE_KEYS and state and state is not checkpoint.tree:
        return category
    return next((name for name, key in TABLE_KEYS.items() if key in state), None)


def table_keys(checkpoint: Checkpoint) -> list[str]:
    """List the speaker-table keys that the checkpoint has, starting with the one for its own category."""
    state, own = main_weights(checkpoint), category_of(checkpoint)
    return [TABLE_KEYS[name] for name in sorted(TABLE_KEYS, key=lambda name: name != own) if TABLE_KEYS[name] in state]


def speaker_tables(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the model's own speaker tables by key. Raises `InputError` if there is none, or one is malformed."""
    state = main_weights(checkpoint)
    tables = {key: state[key] for key in table_keys(checkpoint)}
    if not tables:
        near = [key for key in state if _has_table_name(str(key))]
        raise InputError(
            f"the checkpoint has no speaker table: its weights have neither {' nor '.join(TABLE_KEYS.values())}.",
            f"it does have {some(near)}; put that right with --apply rename-keys first."
            if near
            else "a model trained without use_spk_id has no speakers to drop.",
        )
    for key, table in tables.items():
        if not (isinstance(table, Tensor) and len(table.shape) == 2 and table.numel and table.dtype.name in FLOATS):
            found = repr(table) if isinstance(table, Tensor) else f"a {type(table).__name__}"
            raise InputError(
                f"{key} is {found}, not a table of speakers.",
                "a table is a matrix of floats, one row for each speaker.",
            )
    return tables


def find_copies(tensors: Mapping[str, Tensor], tables: list[Tensor]) -> dict[str, Tensor]:
    """Find each path that holds one of the `tables` or a copy, with a tensor whose shape and dtype give its rows."""
    shapes, own = {table.shape for table in tables}, {table.data for table in tables}
    found = {
        path: tensor
        for path, tensor in tensors.items()
        if tensor.data in own or (_has_table_name(path) and tensor.shape in shapes and tensor.dtype.name in FLOATS)
    }
    # Equal bytes prove nothing about a table of zeros, which any fresh bias of its size would match.
    telling = [tensor for tensor in found.values() if Table.of(tensor).rows.any()]
    by_hash, sizes = {tensor.sha256(): tensor for tensor in telling}, {tensor.nbytes for tensor in telling}
    for path, tensor in tensors.items():
        if path not in found and tensor.nbytes in sizes and tensor.sha256() in by_hash:
            found[path] = by_hash[tensor.sha256()]
    return found


def _has_table_name(path: str) -> bool:
    # Some EMA wrappers store their copies as buffers, whose names cannot hold dots.
    return path.endswith(("spk_embed.weight", "spk_embedweight", "spk_embed_weight"))
