"""Distributed checkpoints are read as torch joins them, in flat memory, and bad ones are refused by name."""

import io
import itertools
import math
import os
import pickle
import random
import shutil
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from modelops.base.errors import CheckError, InputError, UnsupportedError
from modelops.checkpoint.findings import notes_in
from modelops.checkpoint.reading import ClassPolicy
from modelops.formats.containers.distributed import chunks as distributed_chunks
from modelops.formats.containers.distributed.chunks import Box, miscovered
from modelops.formats.containers.distributed.metadata import is_distributed, read_distributed
from modelops.formats.containers.pieces import refuse_folder_of_pieces
from modelops.formats.torch.write import write_torch
from modelops.storage.files import Files
from modelops.storage.local import LocalFile, LocalLocation
from modelops.tensors import strides
from modelops.tensors.scanning import distinct
from tests.support.checkpoints import assert_same, load, saved
from tests.support.distributed import joined_by_torch, write_sample
from tests.support.memory import traced

pytestmark = [pytest.mark.filterwarnings("ignore:torch.distributed is disabled"), pytest.mark.slow]
COLUMNS = "model.columns.weight"


class Sentinel:
    def __reduce__(self):
        return os.mkdir, ("sentinel",)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("saves")
    write_sample(root / "sample", pieces=root / "pieces", per_rank=root / "per_rank")
    return root


@pytest.fixture
def folder(saves):
    return shutil.copytree(saves / "sample", Path("sample"))


@contextmanager
def opened(folder, drop_unknown=False):
    with closing(Files(LocalLocation(Path(folder)))) as files:
        yield read_distributed(files, ClassPolicy(drop_unknown))


def joined(folder, drop_unknown=False):
    with opened(folder, drop_unknown) as checkpoint:
        write_torch(checkpoint.without_unknown().tree, buffer := io.BytesIO())
    return load(buffer.getvalue())


def metadata_of(folder):
    return pickle.loads((folder / ".metadata").read_bytes())


@contextmanager
def edited(folder):
    yield (metadata := metadata_of(folder))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def stored(metadata, offsets=(0, 3)):
    return metadata.storage_data[MetadataIndex(COLUMNS, offsets)]


def columns(metadata):
    return metadata.state_dict_metadata[COLUMNS]


def write_cut(whole, boxes, arrange=torch.Tensor.contiguous):
    """The tensor `w` in any chunks, each given as slices, which would take too many ranks to save."""
    (folder := Path("cut")).mkdir(exist_ok=True)
    chunks, storage = [], {}
    with (folder / "__0_0.distcp").open("wb") as file:
        for box in boxes:
            raw, offsets = saved(arrange(whole[box].clone())), torch.Size(axis.start for axis in box)
            chunks.append(ChunkStorageMetadata(offsets, whole[box].shape))
            storage[MetadataIndex("w", offsets)] = _StorageInfo("__0_0.distcp", file.tell(), len(raw))
            file.write(raw)
    entry = TensorStorageMetadata(TensorProperties(whole.dtype), whole.shape, chunks)
    (folder / ".metadata").write_bytes(pickle.dumps(Metadata({"w": entry}, storage_data=storage)))
    return folder


def column_major(tensor):
    axes = tuple(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def random_cuts(rng, box, depth):
    axis = rng.randrange(len(box))
    if not depth or box[axis].stop - box[axis].start < 2:
        return [box]
    at = rng.randrange(box[axis].start + 1, box[axis].stop)
    halves = [(*box[:axis], half, *box[axis + 1 :]) for half in (slice(box[axis].start, at), slice(at, box[axis].stop))]
    return [part for half in halves for part in random_cuts(rng, half, depth - 1)]


def test_the_sample_is_read_as_torch_joins_it(folder):
    entries = metadata_of(folder).state_dict_metadata
    assert [list(chunk.sizes) for chunk in entries[COLUMNS].chunks] == [[5, 3], [5, 3], [5, 2]]
    assert any(0 in chunk.sizes for chunk in entries["odd.two columns"].chunks)
    assert_same(joined(folder), joined_by_torch(folder))
    with opened(folder) as checkpoint:
        assert (checkpoint.findings, checkpoint.has_unknown) == ((), False)
        assert all(tensor.sha256() and tensor.data.has_crc for tensor in checkpoint.tensors().values())


def test_a_save_that_was_not_flattened_keeps_its_names():
    tree = {"a.b": torch.ones(2), "nested": {1: torch.zeros(1), "empty": {}}}
    dcp.save(tree, checkpoint_id="flat", planner=dcp.DefaultSavePlanner(False, False), no_dist=True)
    assert_same(joined("flat"), joined_by_torch("flat"))


def test_a_list_keeps_its_numbering_where_an_empty_dict_was_not_saved():
    dcp.save({"list": [{}, torch.ones(1)]}, checkpoint_id="holed", no_dist=True)
    assert_same(joined("holed"), {"list": [None, torch.ones(1)]})


@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, column_major])
@pytest.mark.parametrize("seed", range(8))
def test_any_cuts_are_assembled_across_slabs_and_pieces(seed, arrange, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(distributed_chunks, "CHUNK_BYTES", size := rng.choice([64, 400, 4096]))
    monkeypatch.setattr(strides, "CHUNK_BYTES", size)
    monkeypatch.setattr(distributed_chunks, "_BUFFER_BYTES", 2048)
    shape = rng.choice([(60, 70), (3, 40, 30), (1, 900), (2, 1, 30, 40)])
    whole = torch.arange(math.prod(shape), dtype=torch.int32).reshape(shape)
    boxes = random_cuts(rng, tuple(slice(0, length) for length in shape), 5)
    rng.shuffle(boxes)
    assert_same(joined(write_cut(whole, boxes, arrange)), {"w": whole})


def test_the_first_gap_or_overlap_is_the_one_that_counting_finds():
    rng, outcomes = random.Random(0), set()
    for _ in range(500):
        shape = tuple(rng.randint(1, 4) for _ in range(rng.randint(1, 3)))
        one, other = (random_cuts(rng, tuple(slice(0, length) for length in shape), 3) for _ in range(2))
        slices = one[rng.randrange(2) :] + other[: rng.randrange(2)]
        counts = np.zeros(shape, int)
        for box in slices:
            counts[box] += 1
        expected = next(((at, counts[at]) for at in np.ndindex(shape) if counts[at] != 1), None)
        boxes = [Box(tuple(axis.start for axis in box), counts[box].shape, None) for box in slices]
        assert miscovered(shape, boxes) == expected
        outcomes.add(expected and expected[1])
    assert outcomes == {None, 0, 2}


@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, column_major])
def test_memory_does_not_grow_with_the_chunks_that_lie_side_by_side(arrange, monkeypatch):
    for module in (distributed_chunks, strides):
        monkeypatch.setattr(module, "CHUNK_BYTES", 1 << 17)
    monkeypatch.setattr(distributed_chunks, "_BUFFER_BYTES", 1 << 19)
    whole = torch.ones(2048, 2048)
    folder = write_cut(whole, [(slice(0, 2048), slice(at, at + 64)) for at in range(0, 2048, 64)], arrange)
    with opened(folder) as checkpoint:
        size, peak = traced(lambda: sum(map(len, checkpoint.tree["w"].chunks())))
    assert size == whole.nbytes
    assert peak < whole.nbytes / 5


def test_reading_the_structure_touches_no_chunk(folder, monkeypatch):
    reads, read = [], LocalFile.read
    monkeypatch.setattr(
        LocalFile, "read", lambda file, *at: reads.append((Path(file.name).name, *at)) or read(file, *at)
    )
    with opened(folder):
        pass
    values = [info for index, info in metadata_of(folder).storage_data.items() if index.offset is None]
    assert len(reads) > len(values)
    for name, start, length in reads:
        assert name == ".metadata" or any(
            info.relative_path == name and info.offset <= start <= info.offset + info.length - length for info in values
        )


def test_positions_follow_the_data_files(folder):
    metadata = metadata_of(folder)
    places = sorted(metadata.storage_data.items(), key=lambda item: (item[1].relative_path, item[1].offset))
    expected = list(dict.fromkeys(index.fqn for index, _ in places if index.fqn.startswith("model.")))
    with opened(folder) as checkpoint:
        names = {tensor: f"model.{name}" for name, tensor in checkpoint.tree["model"].items()}
    assert [names[tensor] for tensor in distinct(names)] == expected


@pytest.mark.parametrize("name", [COLUMNS, "model.rows.weight", "odd.transposed columns", "odd.transposed rows"])
@pytest.mark.parametrize("number", range(3))
def test_a_flipped_bit_in_any_chunk_fails_its_crc(folder, name, number):
    metadata = metadata_of(folder)
    info = metadata.storage_data[MetadataIndex(name, metadata.state_dict_metadata[name].chunks[number].offsets)]
    raw = bytearray((folder / info.relative_path).read_bytes())
    chunk = load(raw[info.offset : info.offset + info.length])
    assert chunk.is_contiguous() != ("transposed" in name)
    raw[raw.index(bytes(chunk.untyped_storage()), info.offset) + chunk.nbytes - 1] ^= 1
    (folder / info.relative_path).write_bytes(raw)
    with pytest.raises(CheckError, match=rf"{info.relative_path} is corrupt.*CRC"):
        joined(folder)


def test_a_chunk_saved_without_a_crc_is_not_counted_as_checked():
    torch.serialization.set_crc32_options(False)
    try:
        folder = write_cut(torch.ones(4), [(slice(0, 4),)])
    finally:
        torch.serialization.set_crc32_options(True)
    with opened(folder) as checkpoint:
        assert checkpoint.tree["w"].numpy().tolist() == [1] * 4
        assert not checkpoint.tree["w"].data.has_crc


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (
            saved(torch.ones(5, 3, dtype=torch.int32)),
            r"is int32\[5, 3\], but .metadata says that it is float32\[5, 3\]",
        ),
        (saved(torch.ones(3, 5)), r"is float32\[3, 5\], but"),
        (saved("text"), "is not a plain tensor"),
        (saved(Sentinel()), "mkdir"),
        (bytes(60), "is not in torch.save's format"),
        (saved(torch.ones(5, 3))[:-30], "damaged"),
    ],
    ids=["type", "shape", "no tensor", "code", "zeros", "cut short"],
)
def test_a_wrong_chunk_is_an_error_when_its_tensor_is_read(folder, raw, message):
    (folder / "other.distcp").write_bytes(raw)
    with edited(folder) as metadata:
        vars(stored(metadata)).update(relative_path="other.distcp", offset=0, length=len(raw))
    with opened(folder, drop_unknown=True) as checkpoint, pytest.raises(InputError, match=f"other.distcp .*{message}"):
        checkpoint.tree["model"]["columns.weight"].sha256()
    assert not Path("sentinel").exists()


@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [
        (".metadata", None, "is missing.*unfinished"),
        (".metadata", 500, "is truncated"),
        (".metadata", 0, "is truncated"),
        ("__1_0.distcp", None, "is missing"),
        ("__2_0.distcp", -1, "is truncated"),
    ],
)
def test_a_missing_or_truncated_file_is_named(folder, name, keep, message):
    raw = (folder / name).read_bytes()
    (folder / name).unlink()
    if keep is not None:
        (folder / name).write_bytes(raw[:keep])
    assert is_distributed(os.listdir(folder))
    with pytest.raises(InputError, match=f"sample/{name} {message}"), opened(folder):
        pass


def resize(metadata, *sizes):
    for chunk, size in zip(columns(metadata).chunks, sizes, strict=True):
        chunk.sizes = torch.Size(size)


def enlarge(metadata, rows):
    columns(metadata).size = torch.Size([rows, 8])
    resize(metadata, (rows, 3), (rows, 3), (rows, 2))


def place(*keys):
    return lambda metadata: metadata.planner_data.update({COLUMNS: keys})


def store(**fields):
    return lambda metadata: vars(stored(metadata)).update(fields)


BAD_METADATA = {
    "overlap": (lambda m: resize(m, (5, 4), (5, 3), (5, 2)), r"overlap at \[0, 3\]"),
    "gap": (lambda m: columns(m).chunks.pop(1), r"leave a gap at \[0, 3\]"),
    "overlap as large as a gap": (lambda m: resize(m, (5, 4), (5, 2), (5, 2)), "overlap"),
    "chunk twice": (lambda m: columns(m).chunks.append(columns(m).chunks[2]), r"overlap at \[0, 6\]"),
    "no chunks": (lambda m: columns(m).chunks.clear(), "leave a gap"),
    "out of bounds": (lambda m: resize(m, (5, 3), (5, 3), (5, 3)), "lies outside"),
    "too few axes": (lambda m: resize(m, (5, 3), (5, 3), (5,)), "lies outside"),
    "negative size": (lambda m: resize(m, (5, 3), (5, 3), (5, -2)), "impossible size"),
    "too many axes": (lambda m: setattr(columns(m), "size", torch.Size([1] * 33)), "impossible size"),
    "huge": (lambda m: enlarge(m, 1 << 40), "the limit for its files"),
    "impossible": (lambda m: enlarge(m, 1 << 61), "impossible shape"),
    "not stored": (lambda m: m.storage_data.pop(MetadataIndex(COLUMNS, (0, 3))), "does not say where"),
    "same bytes": (lambda m: vars(stored(m)).update(vars(stored(m, (0, 0)))), "in the same bytes"),
    "parent path": (store(relative_path="../sample/__1_0.distcp"), "not a plain path"),
    "absolute path": (store(relative_path="/__1_0.distcp"), "not a plain path"),
    "negative offset": (store(offset=-1), "impossible size or offset"),
    "no storage": (lambda m: setattr(m, "storage_data", None), "None in place of"),
    "no size": (lambda m: delattr(columns(m), "size"), "lacks 'size'"),
    "same place": (place("model", "rows.weight"), "clashes"),
    "inside a value": (place("plain", "none", "x"), "clashes"),
    "dict and list": (place("model", 0), "clashes"),
    "long list": (place("long", 10**7), "past the limit"),
    "negative position": (place("list", -1), "negative"),
    "deep": (place(*"x" * 101), "100 deep"),
}


@pytest.mark.parametrize("case", BAD_METADATA)
def test_bad_metadata_is_refused_before_any_tensor_is_read(folder, case):
    change, message = BAD_METADATA[case]
    with edited(folder) as metadata:
        change(metadata)
    with pytest.raises(InputError, match=rf"sample/\.metadata .*{message}"), opened(folder):
        pass


def test_cuts_on_too_many_axes_are_refused():
    with pytest.raises(InputError, match="more than 8 axes"):
        joined(write_cut(torch.ones([2] * 9), [(slice(0, 1),) * 9]))


def test_what_the_metadata_leaves_out_is_named(folder):
    shutil.copy(folder / "__0_0.distcp", folder / "__7_0.distcp")
    with edited(folder) as metadata:
        del metadata.state_dict_metadata[COLUMNS]
    with opened(folder) as checkpoint:
        entry, file = notes_in(checkpoint.findings, warnings=True)
    assert COLUMNS in entry
    assert "__7_0.distcp" in file


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (store(transform_descriptors=["stream.zstd/1"]), "compressed.*stream.zstd"),
        (lambda metadata: setattr(metadata, "version", "2.0.0"), "version '2.0.0'"),
    ],
)
def test_compression_and_later_formats_are_unsupported(folder, change, message):
    with edited(folder) as metadata:
        change(metadata)
    with pytest.raises(UnsupportedError, match=message):
        joined(folder)


def test_metadata_for_each_rank_is_unsupported(saves):
    with pytest.raises(UnsupportedError, match=r"metadata for each rank \(__0.metadata"):
        joined(saves / "per_rank")


@pytest.mark.parametrize("in_entry", [False, True])
def test_code_in_the_metadata_is_refused_or_left_out_and_never_run(folder, in_entry):
    expected = joined_by_torch(folder)
    with edited(folder) as metadata:
        if in_entry:
            metadata.state_dict_metadata[COLUMNS] = Sentinel()
            del expected["model"]["columns.weight"]
        else:
            metadata.storage_meta = replace(metadata.storage_meta, modules=[Sentinel()])
    with pytest.raises(UnsupportedError, match=r"\.metadata names Python code.*mkdir"):
        joined(folder)
    with opened(folder, drop_unknown=True) as checkpoint:
        assert checkpoint.has_unknown
        assert "mkdir" in notes_in(checkpoint.findings, warnings=True)[0]
    assert_same(joined(folder, drop_unknown=True), expected)
    assert not Path("sentinel").exists()


@pytest.mark.parametrize("change", [place("model", Sentinel()), store(offset=Sentinel())])
def test_code_that_the_rest_depends_on_cannot_be_left_out(folder, change):
    with edited(folder) as metadata:
        change(metadata)
    with pytest.raises(UnsupportedError, match=r"cannot be read without .*mkdir"):
        joined(folder, drop_unknown=True)
    assert not Path("sentinel").exists()


def test_code_in_a_value_is_refused_or_left_out_and_never_run():
    tree = {"extra": {"whole": Sentinel(), "part": (1, Sentinel())}, "list": [Sentinel(), torch.ones(1)]}
    dcp.save(tree, checkpoint_id="code", no_dist=True)
    with pytest.raises(UnsupportedError, match=r"__0_0.distcp names Python code.*mkdir \(at 'extra/whole'\)"):
        joined("code")
    with opened("code", drop_unknown=True) as checkpoint:
        assert checkpoint.has_unknown
        assert notes_in(checkpoint.findings, warnings=True) == [
            f"Left out posix.mkdir, found at '{path}'." for path in ("extra/whole", "extra/part/1", "list/0")
        ]
    assert_same(joined("code", drop_unknown=True), {"extra": {"part": (1, None)}, "list": [None, torch.ones(1)]})
    assert not Path("sentinel").exists()


def test_only_files_at_the_top_make_a_folder_distributed():
    assert all(is_distributed(["config.json", path]) for path in (".metadata", "__12.metadata", "__0_0.distcp"))
    assert not is_distributed(["step/.metadata", "step/__0.metadata", "step/__0_0.distcp", "model.metadata"])


def test_zero_folders_are_refused_by_name():
    names = ["bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", "zero_pp_rank_10_mp_rank_00_model_states.pt"]
    for name, within in itertools.product(names, ["", "global_step100/"]):
        with pytest.raises(UnsupportedError, match="run is a DeepSpeed ZeRO checkpoint") as refusal:
            refuse_folder_of_pieces([within + name, *(["latest"] if within else [])], "run")
        assert "zero_to_fp32.py" in refusal.value.hint
        assert ("--tag" in refusal.value.hint) == (not within)
    refuse_folder_of_pieces(["model.safetensors", f"old/{names[0]}"], "run")


def test_hugging_face_pieces_are_refused_with_a_hint_that_works(saves):
    pieces = os.listdir(saves / "pieces")
    below = [f"sharded/{name}" for name in pieces]
    for paths in (pieces, below):
        with pytest.raises(UnsupportedError, match="run holds pieces of tensors") as refusal:
            refuse_folder_of_pieces(paths, "run")
    refuse_folder_of_pieces(["model-00001-of-00001.safetensors", *below], "run")

    assert "load(state, storage_reader=HuggingFaceStorageReader(FOLDER))" in refusal.value.hint
    expected = joined(saves / "sample")["model"]
    state = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(saves / "pieces")))
    assert_same(state, expected)
