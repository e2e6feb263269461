"""A torch distributed checkpoint (DCP): a folder of data files, and the `.metadata` that says what is where."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from modelops.base import limits
from modelops.base.errors import InputError, UnsupportedError, listed
from modelops.base.text import short_text, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import warning
from modelops.checkpoint.inert import Dropped, Global, Object
from modelops.checkpoint.reading import ClassPolicy
from modelops.checkpoint.tree import path_of
from modelops.formats.blocks import damaged
from modelops.formats.containers.assembly import assembled
from modelops.formats.containers.distributed.chunks import Assembled, Box, Extent, miscovered
from modelops.formats.pickles.parse import Mentions, parse
from modelops.formats.pickles.read import Interpreter
from modelops.formats.pickles.stand_ins import ORDINARY
from modelops.storage.files import Files
from modelops.storage.location import safe_path
from modelops.tensors.dtypes import DTYPES
from modelops.tensors.scanning import distinct
from modelops.tensors.streams import ByteSource
from modelops.tensors.tensor import Tensor

_Keys: TypeAlias = tuple[str | int, ...]
_Extents: TypeAlias = Mapping[tuple[str, tuple[int, ...] | None], Extent]
"""Where each value or chunk is stored, keyed by its flat name and, for a tensor, by the chunk's offsets."""

_METADATA = ".metadata"
_RANK_METADATA = re.compile(r"__\d+\.metadata")
_DATA_FILE = re.compile(r"[^/]*\.distcp")
_MAX_CUT_AXES = 8
"""The most axes that a tensor may be split on. Each one doubles the time to check that the chunks cover it."""

_CLASSES = {
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta BytesStorageMetadata "
    "TensorStorageMetadata ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
}
_VOCABULARY = replace(
    ORDINARY,
    inert=ORDINARY.inert | {f"{module}.{name}" for module, names in _CLASSES.items() for name in names.split()},
    other=lambda call: None,
)


def is_distributed(paths: Collection[str]) -> bool:
    """Whether a folder with these relative paths is a distributed checkpoint, finished or not."""
    return any(path == _METADATA or _RANK_METADATA.fullmatch(path) or _DATA_FILE.fullmatch(path) for path in paths)


def read_distributed(files: Files, policy: ClassPolicy) -> Checkpoint:
    """Read a distributed checkpoint as `dcp_to_torch_save` would join it, but with lazy tensors.

    Raises:
        InputError: The folder is unfinished or damaged. Damage inside a chunk shows only when its tensor is read.
        UnsupportedError: It is compressed, has metadata for each rank, or names unknown code that cannot be dropped.
    """
    source = _open_metadata(files)
    graph, _ = parse(source, mentions := Mentions())
    reader = Interpreter(source, _VOCABULARY, mentions, drop_unknown=policy.drop_unknown)
    metadata = reader.tree(graph)
    try:
        state = _state(metadata, "Metadata")
        if not _of_type(state.get("version") or "1.", str).startswith("1."):
            raise UnsupportedError(f"{source.name} has format version {state['version']!r}; modelops reads version 1.")
        extents = _extents(files, source, _of_type(state["storage_data"], dict))
        # To order reads, positions are numbered as if the data files were concatenated.
        starts = dict(zip(files.sizes, itertools.accumulate(files.sizes.values(), initial=0), strict=False))
        entries = {
            _of_type(name, str): _entry(source, name, entry, extents, starts)
            for name, entry in _of_type(state["state_dict_metadata"], dict).items()
        }
        places = _places(source, entries, state.get("planner_data"))
    except _Indispensable as error:
        raise UnsupportedError(f"{source.name} cannot be read without {error}, which modelops will not load.") from None
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(source, f"it lacks {error}" if isinstance(error, KeyError) else str(error)) from None

    parts, findings = [reader.with_account(Checkpoint(None))], []
    for name, entry in entries.items():
        if isinstance(entry, Extent):
            parts.append(entry.load(places[name], policy))
            entries[name] = parts[-1].tree
    if unlisted := sorted({*places, *(name for name, _ in extents)} - {*entries}):
        findings.append(warning(f"{source.name} mentions {some(unlisted)} but has no such entry, so none is read."))
    used = {extent.path for extent in extents.values()}
    if stale := [
        path for path, size in files.sizes.items() if size and _DATA_FILE.fullmatch(path) and path not in used
    ]:
        findings.append(warning(f"Left out {some(stale)}, which {source.name} does not refer to."))

    tree = _nested(source, ((places[name], value) for name, value in entries.items()))
    checkpoint = assembled(tree, parts).with_findings(*findings)
    limit = limits.expanded_bytes(sum(files.sizes[path] for path in used))
    if sum(tensor.nbytes for tensor in distinct(checkpoint.tensors().values())) > limit:
        raise InputError(f"the tensors of {source.name} come to more than {limit:,} bytes, the limit for its files.")
    return checkpoint


def _open_metadata(files: Files) -> ByteSource:
    # If there is per-rank metadata, a `.metadata` beside it may be from an earlier save whose data was overwritten.
    if ranks := [path for path in files.sizes if _RANK_METADATA.fullmatch(path)]:
        raise UnsupportedError(
            f"{files.root} has metadata for each rank ({some(ranks, 3)}), which modelops does not read.",
            "load it with the ranks that saved it, and save it to a new folder without use_collectives=False.",
        )
    if _METADATA not in files.sizes:
        raise InputError(
            f"{files.location(_METADATA)} is missing, so this distributed checkpoint is unfinished.",
            "wait for the save to end, or use an earlier one. If it is a copy, copy the hidden files too.",
        )
    return files.open(_METADATA)


def _extents(files: Files, source: ByteSource, storage_data: Mapping[Any, Any]) -> _Extents:
    """Return where each value and chunk is stored, after checking that each data file exists and is long enough."""
    extents, ends = {}, dict[str, int]()
    for raw_index, raw_info in storage_data.items():
        info, index = _state(raw_info, "_StorageInfo"), _state(raw_index, "MetadataIndex")
        name, path = _of_type(index["fqn"], str), _of_type(info["relative_path"], str)
        if transforms := info.get("transform_descriptors"):
            raise UnsupportedError(
                f"{source.name} says that its data is compressed or otherwise transformed ({short_text(transforms)}).",
                "load it with torch, and save it again without the writer's _extensions.",
            )
        try:
            safe_path(path)
        except InputError:
            raise InputError(f"{source.name} names {path!r}, which is not a plain path inside its folder.") from None
        start, size = _counts((info["offset"], info["length"]))
        key = name, None if index.get("offset") is None else _size(index["offset"])
        if key in extents:
            raise ValueError(f"it stores {name!r} twice")
        extents[key], ends[path] = Extent(files, path, start, size, name), max(ends.get(path, 0), start + size)
    if problems := [
        f"{files.location(path)} is truncated: it has {files.sizes[path]:,} of {end:,} bytes."
        if path in files.sizes
        else f"{files.location(path)} is missing."
        for path, end in sorted(ends.items())
        if files.sizes.get(path, -1) < end
    ]:
        raise InputError(listed(f"{files.root} is incomplete", problems), "copy the files of every rank again.")
    for one, other in itertools.pairwise(sorted(extents.values(), key=lambda r: (r.path, r.start, r.size))):
        if one.path == other.path and one.start + one.size > other.start:
            raise ValueError(f"it puts {one.entry!r} and {other.entry!r} in the same bytes of {one.path}")
    return extents


def _entry(source: ByteSource, name: str, entry: Any, extents: _Extents, starts: Mapping[str, int]) -> Any:
    """Resolve one metadata entry: to a `Tensor`, an `Extent` for any other value, or `Dropped` for an unknown class."""

    def extent(offsets: tuple[int, ...] | None) -> Extent:
        if (name, offsets) not in extents:
            raise ValueError(f"it does not say where {'a chunk of ' if offsets else ''}{name!r} is stored")
        return extents[name, offsets]

    if isinstance(entry, Dropped):
        return entry
    if isinstance(entry, Object) and entry.maker.name == "BytesStorageMetadata":
        return extent(None)
    state = _state(entry, "TensorStorageMetadata")
    kind, *_ = _state(state["properties"], "TensorProperties", tuple)
    if isinstance(kind, Dropped):
        return kind
    if not isinstance(kind, Global) or kind.module != "torch" or kind.name not in DTYPES:
        raise ValueError(f"{name!r} has no proper type")
    dtype, shape, boxes = DTYPES[kind.name], _size(state["size"]), []
    if not limits.is_possible_shape(shape, dtype.size):
        raise ValueError(f"{name!r} has the impossible shape {list(shape)}")
    for raw in _of_type(state["chunks"], list):
        chunk = _state(raw, "ChunkStorageMetadata")
        offsets, sizes = _size(chunk["offsets"]), _size(chunk["sizes"])
        if 0 in sizes:
            continue
        if not len(offsets) == len(sizes) == len(shape) or any(
            offset + size > length for offset, size, length in zip(offsets, sizes, shape, strict=True)
        ):
            raise ValueError(f"a chunk of {list(sizes)} at {list(offsets)} lies outside {name!r}, of {list(shape)}")
        if sum(size < length for size, length in zip(sizes, shape, strict=True)) > _MAX_CUT_AXES:
            raise InputError(f"{source.name} cuts {name!r} on more than {_MAX_CUT_AXES} axes, which is the limit.")
        boxes.append(Box(offsets, sizes, extent(offsets)))
    if fault := miscovered(shape, boxes):
        raise InputError(
            f"{source.name} lists chunks of {name!r} that {'overlap' if fault[1] else 'leave a gap'} "
            f"at {list(fault[0])}.",
            "save the checkpoint again, with every rank taking part.",
        )
    position = min((starts[box.extent.path] + box.extent.start for box in boxes), default=0)
    return Tensor(shape, Assembled(dtype, shape, boxes, position))


def _places(source: ByteSource, names: Iterable[str], planner_data: Any) -> dict[str, _Keys]:
    """Map each flat name to its keys in the nested checkpoint: a string for a dict, and an index for a list."""
    places: dict[str, _Keys] = {name: (name,) for name in names}
    for name, keys in _of_type({} if planner_data is None else planner_data, dict).items():
        if not 0 < len(_of_type(keys, tuple)) <= limits.MAX_DEPTH:
            raise ValueError(f"the path of {name!r} is empty or more than {limits.MAX_DEPTH} deep")
        _of_type(keys[0], str)
        if not all(0 <= key < limits.MAX_NODES for key in keys if type(_of_type(key, str, int)) is int):
            raise InputError(f"{source.name} puts {name!r} at a list position that is negative or past the limit.")
        places[_of_type(name, str)] = keys
    return places


class _Branch(dict[Any, Any]):
    """A dict or list that is being filled, as opposed to a saved value that happens to be one."""


def _nested(source: ByteSource, entries: Iterable[tuple[_Keys, Any]]) -> Any:
    top, allowance = _Branch(), limits.expanded_nodes(source.size)
    for keys, value in entries:
        node = top
        for depth, key in enumerate(keys, 1):
            is_last = depth == len(keys)
            if type(node) is not _Branch or type(next(iter(node), key)) is not type(key) or (is_last and key in node):
                raise damaged(source, f"'{path_of(*keys)}' clashes with the place of another entry")
            node = node.setdefault(key, value if is_last else _Branch())

    def finished(node: Any) -> Any:
        nonlocal allowance
        if type(node) is not _Branch:
            return node
        if type(next(iter(node), "")) is str:
            return {key: finished(item) for key, item in node.items()}
        if (allowance := allowance - max(node)) < 0:
            raise InputError(f"the lists in {source.name} expand past the limit for a file of its size.")
        return [finished(node.get(index)) for index in range(max(node) + 1)]

    return finished(top)


class _Indispensable(Exception):
    """Raised for an unknown global that cannot be dropped, because the rest of the metadata depends on it."""


def _of_type(value: Any, *kinds: type) -> Any:
    if isinstance(value, Dropped):
        raise _Indispensable(value.name)
    if not isinstance(value, kinds) or isinstance(value, bool):
        raise TypeError(f"it has {short_text(value)} in place of a value of type {kinds[0].__name__}")
    return value


def _state(value: Any, class_name: str, kind: type = dict) -> Any:
    if _of_type(value, Object).maker.name != class_name:
        raise TypeError(f"it has a {value.maker} in place of a {class_name}")
    return _of_type(value.state, kind)


def _size(value: Any) -> tuple[int, ...]:
    if isinstance(value, Object) and str(value.maker) == "torch.Size":
        (value,) = value.args
    return _counts(_of_type(value, tuple, list))


def _counts(values: Collection[Any]) -> tuple[int, ...]:
    if len(values) > limits.MAX_DIMENSIONS or not all(limits.is_count(_of_type(value, int)) for value in values):
        raise ValueError(f"it has the impossible size or offset {short_text(values)}")
    return tuple(values)
