"""What `mlflow.pytorch.log_model` writes: an exported program, or a pickled Module."""

import io
import json
import zipfile
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from modelops import CheckError, InputError
from tests.support.checkpoints import assert_same, read, saved
from tests.support.command_line import ok

pytestmark = pytest.mark.filterwarnings("ignore:No complete tensor found")


def network():
    class Net(nn.Module):  # local, so that cloudpickle stores its code as it does for a script's class
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
            self.last.weight = self.first.weight
            self.turned = nn.Parameter(torch.rand(4, 4).T)
            self.register_buffer("small", torch.rand(4).bfloat16())
            self.register_buffer("hidden", torch.ones(4), persistent=False)

        def forward(self, batch):
            return self.last(self.norm(self.first(batch))) @ self.turned + self.small + self.hidden

    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="module")
def exported():
    torch.export.save(torch.export.export(network(), (torch.ones(2, 4),)), buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def with_config(files, change):
    (name,) = (name for name in files if name.endswith("_weights_config.json"))
    body = json.loads(files[name])
    change(body["config"])
    return zipped({**files, name: json.dumps(body)})


def assert_weights(checkpoint):
    state = network().state_dict()
    assert checkpoint.tree.keys() == state.keys()
    for key, tensor in state.items():
        assert f"torch.{checkpoint.tree[key].dtype}" == str(tensor.dtype)
        assert checkpoint.tree[key].numpy().tolist() == tensor.tolist()
    assert checkpoint.tree["last.weight"].data is checkpoint.tree["first.weight"].data


def test_an_exported_program_gives_its_state_dict(exported):
    checkpoint = read(zipped(exported))
    assert_weights(checkpoint)
    assert "constants (hidden)" in checkpoint.findings[0].text


@pytest.mark.parametrize("name", ["serialized_state_dict.pt", "archive/data/weights/model.pt"])
def test_older_archives_hold_one_saved_state_dict(name):
    assert_weights(read(zipped({"archive/archive_format": "pt2", name: saved(network().state_dict())})))


@pytest.mark.parametrize("serialization", ["pt2", "pickle"])
def test_a_logged_model_is_transformed_with_a_warning_about_its_flavour(store, serialization):
    import mlflow

    try:
        mlflow.pytorch.log_model(
            network(),
            name="model",
            registered_model_name="net",
            serialization_format=serialization,
            input_example=torch.ones(2, 4).numpy(),
            pip_requirements=["torch"],
        )
    finally:
        mlflow.end_run()
    reply = ok("transform", "--model", "net@v1", "--apply", "cast", "--dtype", "float16")
    assert reply["version"] == 2 and any("MLflow flavour" in text and "pytorch" in text for text in reply["warnings"])
    weights = torch.load(ok("pull", "net@v2", "--output", "out")["checkpoint"], weights_only=True)
    assert_same(dict(sorted(weights.items())), dict(sorted(network().half().state_dict().items())))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config["small"].update(use_pickle=True), "small in test.pt is a tensor subclass"),
        (lambda config: config["small"].update(path_name="../x"), "the weight small is wrong"),
        (lambda config: config["small"]["tensor_meta"].update(sizes=[{"as_int": 1 << 40}]), "past the end"),
    ],
)
def test_a_weight_that_cannot_be_read_is_refused(exported, change, message):
    with pytest.raises(InputError, match=message):
        read(with_config(exported, change))


def test_other_code_in_a_pickled_module_is_refused_by_name_or_left_out():
    module = nn.utils.spectral_norm(nn.Linear(2, 2))
    with pytest.raises(InputError, match="SpectralNorm"):
        read(saved(module))
    assert list(read(saved(module), drop_unknown=True).tree) == list(module.state_dict())


def test_an_archive_without_weights_is_refused():
    with pytest.raises(InputError, match="no exported program's weights"):
        read(zipped({"archive/archive_format": "pt2"}))


_JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("as_int"), inner),
    max_leaves=4,
)
_FIELDS = ["path_name", "tensor_meta", "dtype", "sizes", "strides", "storage_offset", "layout"]


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(st.sampled_from(_FIELDS), _JUNK)
def test_a_damaged_record_ends_in_our_own_errors(exported, field, junk):
    def change(config):
        (config["turned"] if field in config["turned"] else config["turned"]["tensor_meta"])[field] = junk

    with suppress(InputError, CheckError):
        tensor = read(with_config(exported, change)).tree["turned"]
        assert sum(map(len, tensor.chunks())) == tensor.nbytes


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(st.sampled_from(["dtype", "shape", "data_offsets", "w", "__metadata__"]), _JUNK)
def test_a_damaged_safetensors_header_ends_in_our_own_errors(field, junk):
    header = {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}
    (header["w"] if field in header["w"] else header)[field] = junk
    text = json.dumps(header).encode()
    with suppress(InputError):
        assert read(len(text).to_bytes(8, "little") + text + bytes(8)).tree["w"].nbytes == 8
