"""The weights in a `torch.export` archive, which is what `mlflow.pytorch.log_model` writes by default."""

import json
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from modelops.base.errors import UnsupportedError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.formats.blocks import Block, Views, damaged
from modelops.tensors.dtypes import DTYPES, Chunk
from modelops.tensors.streams import ByteSource, require_range
from modelops.tensors.tensor import PLAIN, Tensor

_SCALAR_TYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
_STRIDED = 7
_CONFIG = re.compile(r"[^/]+/data/weights/[^/]+_weights_config\.json")
NESTED_WEIGHTS = re.compile(r"[^/]+/data/weights/[^/]+\.pt|serialized_state_dict\.pt")
"""Before torch 2.9 the state dict was one `torch.save` file within the archive."""
_RESAVE = "load it with torch.export.load, and save its state_dict with torch.save."


def is_pt2(entries: Mapping[str, Block]) -> bool:
    return "serialized_state_dict.pt" in entries or any(re.fullmatch("[^/]+/archive_format", name) for name in entries)


def read_pt2(
    source: ByteSource, entries: Mapping[str, Block], read_nested: Callable[[ByteSource], Checkpoint]
) -> Checkpoint:
    """The program's state dict. Its graph, constants and sample inputs are not read."""
    found = [name for name in entries if _CONFIG.fullmatch(name) or NESTED_WEIGHTS.fullmatch(name)]
    if len(found) != 1:
        held = f"the weights of {len(found)} programs" if found else "no exported program's weights"
        raise UnsupportedError(
            f"{source.name} is a pt2 archive with {held}.", "modelops reads an archive of one program."
        )
    (name,) = found
    byte_order = entries.get(f"{name.partition('/')[0]}/byteorder")
    if byte_order is not None and byte_order.content() != b"little":
        raise UnsupportedError(f"{source.name} is not marked as little-endian.", _RESAVE)
    if NESTED_WEIGHTS.fullmatch(name):
        entries[name].verify()
        checkpoint = read_nested(_Inner(f"{name} in {source.name}", entries[name]))
        checkpoint = checkpoint.map_tensors(lambda path, tensor: replace(tensor, form=PLAIN))
    else:
        checkpoint = Checkpoint(_state_dict(source, entries, name))
    constants = entries.get(name.replace("/weights/", "/constants/").replace("_weights_config", "_constants_config"))
    names = list(_config(source, constants)) if constants and _CONFIG.fullmatch(name) else []
    left_out = f"its graph or its constants ({some(names)})" if names else "its graph"
    return replace(checkpoint, is_program=True).with_warning(
        f"The file holds an exported program. Only its state dict is read, not {left_out}."
    )


def _state_dict(source: ByteSource, entries: Mapping[str, Block], config_name: str) -> OrderedDict[str, Tensor]:
    folder, views = config_name.rpartition("/")[0], Views(source)
    state: OrderedDict[str, Tensor] = OrderedDict()
    for key, payload in _config(source, entries[config_name]).items():
        try:
            meta = payload["tensor_meta"]
            if payload["use_pickle"] or meta["layout"] != _STRIDED or meta["dtype"] not in _SCALAR_TYPES:
                raise UnsupportedError(
                    f"{key} in {source.name} is a tensor subclass, is sparse, or has an unknown type.",
                    "modelops reads only plain tensors from a pt2 archive.",
                )
            state[key] = views.tensor(
                entries[f"{folder}/{payload['path_name']}"],
                DTYPES[_SCALAR_TYPES[meta["dtype"]]],
                [size["as_int"] for size in meta["sizes"]],
                [stride["as_int"] for stride in meta["strides"]],
                meta["storage_offset"]["as_int"],
            )
        except (KeyError, TypeError) as error:
            raise damaged(source, f"the record of the weight {key} is wrong ({error!r})") from None
    return state


def _config(source: ByteSource, entry: Block) -> dict[str, Any]:
    try:
        return {**json.loads(entry.content())["config"]}
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(source, f"{entry.label} cannot be read ({error!r})") from None


@dataclass(frozen=True)
class _Inner:
    """An entry of an archive, as a file of its own."""

    name: str
    block: Block

    @property
    def size(self) -> int:
        return self.block.size

    def read(self, offset: int, length: int) -> Chunk:
        require_range(self, offset, length)
        return b"".join(self.block.read(offset, length))
