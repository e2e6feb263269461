"""Refusing a model folder that lacks a part of its model."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from modelops.base.errors import InputError, listed
from modelops.base.text import LFS_POINTER, refuse_pointer, some
from modelops.formats.containers.folders.networks import NetworkFiles, read_json
from modelops.formats.containers.folders.recognising import listed_parts
from modelops.storage.files import Files

_NUMBERED = re.compile(r"(?P<start>.*-)(?P<number>[0-9]{1,6})(?P<end>-of-(?P<count>[0-9]{1,6})\..*)")
_MAX_POINTER_BYTES = 1024
_WITHOUT_FILES = ("Normalize",)
_WITH_WEIGHTS = (
    *("Transformer", "MLMTransformer", "CLIPModel", "Dense", "CNN", "LSTM", "LayerNorm", "WeightedLayerPooling"),
    *("WordEmbeddings", "StaticEmbedding", "SparseStaticEmbedding", "SparseAutoEncoder"),
)
"""The modules of sentence-transformers that are networks."""


def require_whole(
    files: Files, root: str, networks: Sequence[NetworkFiles], carried: Sequence[str], label: str
) -> None:
    """Raise `InputError` if a listed part or a numbered shard is missing, or a file was never fetched."""
    problems = [problem for network in networks for problem in _missing_shards(files, network)]
    for name in ("model_index.json", "modules.json"):
        if (path := posixpath.join(root, name)) in files.sizes:
            problems += _missing_parts(files, networks, path, listed_parts(read_json(files, path)))
    if problems:
        raise InputError(listed(f"{label} is only a part of a model", problems), "copy or download the whole folder.")
    small = [path for path in carried if len(LFS_POINTER) <= files.sizes[path] < _MAX_POINTER_BYTES]
    for path in small:
        refuse_pointer(files.location(path).read_bytes(_MAX_POINTER_BYTES), files.location(path))


def _missing_shards(files: Files, network: NetworkFiles) -> Iterator[str]:
    sets: dict[tuple[str, str, int, int], set[int]] = {}
    for found in filter(None, map(_NUMBERED.fullmatch, network.weight_files)):
        naming = found["start"], found["end"], int(found["count"]), len(found["number"])
        sets.setdefault(naming, set()).add(int(found["number"]))
    for (start, end, count, width), numbers in sets.items():
        expected = range(count) if 0 in numbers else range(1, count + 1)
        absent = [f"{start}{number:0{width}}{end}" for number in expected if number not in numbers]
        if missing := [path for path in absent if path not in files.sizes]:
            yield f"its shards are named as a set of {count}, which lacks {some(missing)}."
        if omitted := [path for path in absent if path in files.sizes]:
            yield f"{network.entry} leaves out {some(omitted)}."


def _missing_parts(
    files: Files, networks: Sequence[NetworkFiles], listing: str, parts: dict[str, str]
) -> Iterator[str]:
    for part, kind in parts.items():
        folder = posixpath.normpath(posixpath.join(posixpath.dirname(listing), part)).removesuffix(".")
        start, kind = f"{folder}/" if folder else "", str(kind).rpartition(".")[2]
        if kind in _WITH_WEIGHTS and not any(network.folder == folder for network in networks):
            yield f"{listing} lists a {kind} in {folder or 'the top folder'}, which has no weights."
        elif kind not in _WITHOUT_FILES and not any(path.startswith(start) for path in files.paths):
            yield f"{listing} lists {part}, which is missing."
        elif listing.endswith("modules.json") and (routes := f"{start}router_config.json") in files.sizes:
            types = body.get("types") if isinstance(body := read_json(files, routes), dict) else None
            yield from _missing_parts(files, networks, routes, types if isinstance(types, dict) else {})
