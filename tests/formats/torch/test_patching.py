"""Copies of pt2 archives and pickled Modules with new weights, judged by torch and MLflow."""

import io
import struct
import zipfile
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.serialization import config

from modelops import CheckError, InputError
from modelops.base import limits
from modelops.formats.detection import read_file
from modelops.formats.torch.patching import why_not_patchable, write_patched
from modelops.formats.torch.zip_write import AlignedZip
from modelops.tensors.data import Computed
from modelops.tensors.streams import MemorySource
from modelops.tensors.tensor import Tensor
from tests.support.checkpoints import assert_same, flip_bit, load, read, saved
from tests.support.memory import traced

pytestmark = pytest.mark.filterwarnings("ignore:No complete tensor found")
BATCH = torch.linspace(-1, 1, 2 * 2 * 3 * 3).reshape(2, 2, 3, 3)


def network():
    class Net(nn.Module):  # local, so that cloudpickle stores its code as it does for a script's class
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last)
            self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
            self.last.weight = self.first.weight
            self.turned = nn.Parameter(torch.rand(4, 4).T)
            flat, grid = torch.rand(12), torch.rand(4, 9)
            self.head, self.tail = nn.Parameter(flat[1:5]), nn.Parameter(flat[6:10])
            self.left, self.right = nn.Parameter(grid[:, :4]), nn.Parameter(grid[:, 5:])
            self.small = nn.Buffer(torch.rand(4).bfloat16())
            self.register_buffer("hidden", torch.rand(4), persistent=False)
            self.constant = torch.rand(4)

        def forward(self, batch):
            mixed = self.last(self.norm(self.first(self.conv(batch).flatten(1)))) @ self.turned
            return (mixed * self.head + self.tail) @ self.left @ self.right + self.small + self.hidden + self.constant

    torch.manual_seed(0)
    return Net().eval()


def exported(module, batch=BATCH):
    torch.export.save(torch.export.export(module, (batch,)), buffer := io.BytesIO())
    return buffer.getvalue()


def pickled(module):
    torch.save(module, buffer := io.BytesIO(), pickle_module=cloudpickle)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def files():
    return {"pt2": exported(network()), "pickle": pickled(network())}


def edited(before, names=None):
    """Twice each value and one more, in the named tensors and those tied to them, or in all."""
    chosen = {before[name].data: before[name] for name in (before if names is None else names)}
    new = {data: tensor.map_elements(lambda values: values * 2 + 1) for data, tensor in chosen.items()}
    return {name: new.get(tensor.data, tensor) for name, tensor in before.items()}


def edited_network(names=None):
    module = network()
    state = module.state_dict()
    module.load_state_dict({name: state[name] * 2 + 1 for name in (state if names is None else names)}, strict=False)
    return module


def written(raw, before, after):
    pieces = []
    write_patched(MemorySource("test.pt", raw), before, after, SimpleNamespace(write=lambda x: pieces.append(bytes(x))))
    return b"".join(pieces)


def patched(raw, names=None):
    """The patched file, which has been read back and found to have the hashes of the edited tensors."""
    before = read(raw).tensors()
    after = edited(before, names)
    assert why_not_patchable(MemorySource("test.pt", raw), before, after) is None
    result = written(raw, before, after)
    assert all(after[name].data.seen for name in after if after[name] is not before[name])
    found = read(result).tensors()
    assert {name: found[name].sha256() for name in found} == {name: after[name].sha256() for name in after}
    return result


def reason(raw, change=edited):
    before = read(raw).tensors()
    after = change(before)
    found = why_not_patchable(MemorySource("test.pt", raw), before, after)
    with pytest.raises(InputError) as error:
        write_patched(MemorySource("test.pt", raw), before, after, sink := io.BytesIO())
    assert found in error.value.message and not sink.getvalue()
    return found


def contents(raw):
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(entries, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def data_offsets(raw):
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        headers = [info.header_offset for info in archive.infolist()]
    return [header + 30 + sum(struct.unpack_from("<HH", raw, header + 26)) for header in headers]


@pytest.mark.parametrize("kind", ["pt2", "pickle"])
@pytest.mark.parametrize("names", [None, ["tail", "left", "first.weight", "last.weight"], ["conv.weight"], []])
def test_the_copy_runs_as_a_module_with_the_edited_weights(files, kind, names):
    result = patched(files[kind], names)
    module = torch.export.load(io.BytesIO(result)).module() if kind == "pt2" else load(result, weights_only=False)
    expected = edited_network(names)
    assert torch.equal(module(BATCH), expected(BATCH))
    assert torch.equal(module(BATCH), network()(BATCH)) == (names == [])
    state = module.state_dict()
    for name, tensor in expected.state_dict().items():
        assert torch.equal(state[name], tensor) and state[name].stride() == tensor.stride(), name
    assert state["first.weight"].data_ptr() == state["last.weight"].data_ptr()


@pytest.mark.parametrize(("kind", "name"), [("pt2", "model.pt2"), ("pickle", "model.pth")])
def test_mlflow_loads_the_copy(tmp_path, monkeypatch, kind, name):
    import mlflow.pytorch

    monkeypatch.setenv("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "true")
    folder = tmp_path / "model"
    mlflow.pytorch.save_model(
        network(), folder, serialization_format=kind, input_example=BATCH.numpy(), pip_requirements=["torch"]
    )
    file = folder / "data" / name
    file.write_bytes(patched(file.read_bytes()))
    assert torch.equal(mlflow.pytorch.load_model(str(folder))(BATCH), edited_network()(BATCH))


@pytest.mark.parametrize("kind", ["pt2", "pickle"])
def test_only_the_changed_tensors_bytes_differ(files, kind):
    result = patched(files[kind], ["tail"])
    old, new = contents(files[kind]), contents(result)
    assert list(new) == list(old) and data_offsets(result) == data_offsets(files[kind])
    (name,) = (name for name in old if old[name] != new[name])
    expected = np.frombuffer(old[name], "<f4").copy()
    expected[6:10] = expected[6:10] * 2 + 1
    assert new[name] == expected.tobytes()


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_views_of_any_layout_are_patched_across_chunks(monkeypatch, compression):
    def tensors():
        torch.manual_seed(0)
        flat, grid = torch.rand(300), torch.rand(9, 10, 7).double()
        views = {"a": flat[3:90], "b": flat[90:100], "kept": flat[100:120], "even": flat[120::2], "odd": flat[121::2]}
        views |= {"block": grid[1:8:2, 2:5].permute(2, 0, 1), "between": grid[2, :, None, 3], "one": grid[8, 0, 0]}
        return views | {"complex": torch.rand(5, 6, dtype=torch.complex128).T, "bytes": torch.arange(99).byte()[::3]}

    monkeypatch.setattr(limits, "CHUNK_BYTES", 48)
    expected = tensors()
    names = [name for name in expected if name != "kept"]
    result = patched(zipped(contents(saved(tensors())), compression), names)
    for name in names:
        expected[name].mul_(2).add_(1)
    assert_same(load(result), expected)
    assert contents(result) | {"archive/.data/serialization_id": b""} == (
        contents(saved(expected)) | {"archive/.data/serialization_id": b""}
    )
    assert all(offset % 64 == 0 for offset in data_offsets(result))


@pytest.mark.parametrize("alignment", [64, 4096])
def test_storages_lie_where_torch_calculates_them_to(tmp_path, alignment):
    state = {f"w{index}": torch.rand(index // 2 * (index % 2)) for index in range(60)}
    path = tmp_path / "weights.pt"
    with config.patch({"save.storage_alignment": alignment, "load.calculate_storage_offsets": True}):
        path.write_bytes(patched(saved(state)))
        assert_same(torch.load(path, mmap=True), {name: tensor * 2 + 1 for name, tensor in state.items()})


def test_entries_past_four_gibibytes_lie_where_torch_calculates_them_to(tmp_path):
    zeros = memoryview(bytes(limits.CHUNK_BYTES))
    sizes = {"version": 2, "data/0": 4 * limits.GIB, "data/1": 0, "data/2": 44, "data/3": 2}
    with (path := tmp_path / "large.pt").open("wb") as file:
        sparse = SimpleNamespace(write=lambda chunk: file.seek(len(chunk), 1) if chunk is zeros else file.write(chunk))
        with AlignedZip(sparse) as archive:
            for name, size in sizes.items():
                chunks = [zeros] * (size // len(zeros)) or [b"3\n" * (size // 2)]
                archive.add_as_torch(f"archive/{name}", size, chunks)
    reader = torch._C.PyTorchFileReader(str(path))
    header = reader.get_record_header_offset("data/0")
    for name, size in list(sizes.items())[1:]:
        offset = reader.get_record_offset_no_read(header, name, size, 64)
        assert (reader.get_record_offset(name), reader.get_record_size(name)) == (offset, size)
        header = offset + size + (24 if size else 0)
    with zipfile.ZipFile(path) as archive:
        assert reader.get_record("data/2") == archive.read("archive/data/2") == b"3\n" * 22


def test_a_file_without_crcs_gets_them():
    with config.patch({"save.compute_crc32": False}):
        raw = saved({"w": torch.ones(2)})
    assert contents(patched(raw))["archive/data/0"] == struct.pack("<2f", 3, 3)


def test_a_weight_that_a_module_also_keeps_in_a_list_follows():
    module = nn.GRU(2, 2)
    result = load(patched(saved(module)), weights_only=False)
    module.load_state_dict({name: tensor * 2 + 1 for name, tensor in module.state_dict().items()})
    assert torch.equal(result(torch.ones(3, 2))[0], module(torch.ones(3, 2))[0])


def test_contiguous_tensors_are_streamed_and_read_once():
    flat = torch.zeros(16 * limits.MIB)
    source = MemorySource("test.pt", saved({"part": flat[1:], "whole": torch.zeros(16 * limits.MIB)}))
    before, reads, sizes = read_file(source)[0].tensors(), [], []

    def counted(name, tensor):
        def make():
            reads.append(name)
            return tensor.chunks()

        return Tensor(tensor.shape, Computed(tensor.dtype, tensor.nbytes, 0, make))

    after = {name: counted(name, tensor) for name, tensor in edited(before).items()}
    sink = SimpleNamespace(write=lambda chunk: sizes.append(len(chunk)))
    _, peak = traced(write_patched, source, before, after, sink)
    assert reads == ["part", "whole"] and sum(sizes) > 128 * limits.MIB and peak < 32 * limits.MIB


def test_deciding_reads_no_tensor_data():
    grid = torch.rand(600, 600)
    raw, lengths = saved({"left": grid[:, :300], "right": grid[:, 300:]}), []

    def counting(offset, length):
        lengths.append(length)
        return raw[offset : offset + length]

    source = SimpleNamespace(name="test.pt", size=len(raw), read=counting)
    before = read_file(source)[0].tensors()
    assert why_not_patchable(source, before, edited(before)) is None
    assert sum(lengths) < 10_000


@pytest.mark.parametrize("entry", ["data/0", "data/1", "data/2", "data/3"])
def test_a_damaged_storage_fails_even_if_its_values_are_replaced(tmp_path, entry):
    state = {"whole": torch.rand(4), "part": torch.rand(9)[5:], "turned": torch.rand(2, 3).T, "kept": torch.rand(4)}
    (path := tmp_path / "weights.pt").write_bytes(saved(state))
    flip_bit(path, entry)
    source = MemorySource("test.pt", path.read_bytes())
    before = read_file(source)[0].tensors()
    after = {name: Tensor.from_numpy(tensor.numpy()) for name, tensor in state.items()} | {"kept": before["kept"]}
    with pytest.raises(CheckError, match=f"{entry} fails its CRC check"):
        write_patched(source, before, after, sink := io.BytesIO())
    assert not zipfile.is_zipfile(sink)


@pytest.mark.parametrize("name", ["head", "turned", "first.bias"])
@pytest.mark.parametrize("surplus", [-4, 4])
def test_a_step_that_gives_the_wrong_number_of_bytes_fails(files, name, surplus):
    before = read(files["pt2"]).tensors()
    old = before[name]
    wrong = Tensor(old.shape, Computed(old.dtype, old.nbytes, 0, lambda: [bytes(old.nbytes + surplus)]))
    with pytest.raises(CheckError, match="a step computed"):
        written(files["pt2"], before, before | {name: wrong})


@pytest.mark.parametrize("kind", ["pt2", "pickle"])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda old: old | {"head": old["head"].map_elements(np.abs, "float16")}, "head is now float16"),
        (lambda old: old | {"head": old["head"].map(np.diag, shape=(4, 4))}, "head now has the shape [4, 4]"),
        (lambda old: {name: old[name] for name in old if name != "head"}, "head was dropped or renamed"),
        (lambda old: old | {"more": old["head"]}, "more was added"),
        (lambda old: old | {"first.weight": old["first.weight"].map(np.abs)}, "is no longer tied to"),
        (lambda old: old | {"head": old["tail"]}, "is now tied to"),
    ],
)
def test_a_change_of_structure_is_refused(files, kind, change, expected):
    assert expected in reason(files[kind], change)


@pytest.mark.parametrize(
    "views",
    [
        lambda grid: (grid[:2], grid[1:]),
        lambda grid: (grid, grid.T),
        lambda grid: (grid[:, :2], grid[:, 1:]),
        lambda grid: (grid[2, 2], grid[:, 2]),
    ],
)
@pytest.mark.parametrize("names", [["a"], ["a", "b"]])
def test_a_change_to_overlapping_views_is_refused(views, names):
    raw = saved(dict(zip("ab", views(torch.rand(4, 4)), strict=True), other=torch.ones(2)))
    assert reason(raw, lambda old: edited(old, names)) in ("a shares memory with b", "b shares memory with a")
    assert load(patched(raw, ["other"]))["other"].tolist() == [3, 3]


@pytest.mark.parametrize("tensor", [torch.rand(3).expand(2, 3), torch.rand(6).unfold(0, 3, 1)])
def test_a_change_to_a_tensor_that_overlaps_itself_is_refused(tensor):
    assert reason(saved({"w": tensor})) == "elements of w share their memory, as in an expanded tensor"


@pytest.mark.parametrize(
    ("save", "expected"),
    [
        (pickled, "weight shares memory with a tensor outside the state dict"),
        (lambda module: exported(module, torch.ones(2)), "one of the program's constants may be a copy of weight"),
    ],
)
def test_a_change_to_a_weight_with_a_hidden_view_is_refused(save, expected):
    class Net(nn.Linear):
        def forward(self, batch):
            return batch @ self.weight + self.row + self.bias

    module = Net(2, 2)
    module.register_buffer("row", module.weight.detach()[1], persistent=False)
    assert reason(raw := save(module)).startswith(expected)
    assert read(patched(raw, ["bias"])).tree["bias"].numpy().tolist() == (module.bias * 2 + 1).tolist()


def test_files_that_have_their_weights_elsewhere_are_refused(files):
    state = {"w": torch.ones(2)}
    assert reason(saved(state, legacy=True)) == "the file is not in torch's zip format"
    assert reason(saved({"w": np.ones(2)})) == "w is not kept in one of the archive's storages"
    for name in ("serialized_state_dict.pt", "archive/data/weights/model.pt"):
        assert "before torch 2.9" in reason(zipped({"archive/archive_format": "pt2", name: saved(state)}))
    compiled = contents(files["pt2"]) | {"archive/data/aotinductor/model/model.so": b""}
    assert "model.so, which may have its own copy of the weights" in reason(zipped(compiled))


def test_an_impossible_alignment_is_refused():
    entries = contents(saved({"w": torch.ones(2)})) | {"archive/.storage_alignment": b"0"}
    assert "storage alignment" in reason(zipped(entries))


def test_tensors_from_another_file_are_refused():
    before = read(saved({"w": torch.ones(2)})).tensors()
    other = MemorySource("other.pt", saved({"w": torch.zeros(2)}))
    assert why_not_patchable(other, before, edited(before)) == "w is not kept in one of the archive's storages"
