"""Every Jasper case, through the registry."""

import hashlib
import json

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.support.cases import cases
from tests.support.command_line import ok


@pytest.mark.parametrize("folder", cases("jasper", "*/input.pt"))
def test_conversion_gives_what_the_original_code_expects(folder, store):
    expected = json.loads((folder / "case.json").read_text())
    ok("import", folder / "input.pt", "--name", "jasper", "--with", folder / "v1.toml")
    result = ok("transform", "--model", "jasper@v1", "--to", "v2")
    pulled = ok("pull", f"jasper@v{result['version']}", "--output", "out")

    source = torch.load(folder / "input.pt", map_location="cpu", weights_only=True)
    found = torch.load(pulled["checkpoint"], weights_only=True, mmap=True)
    want = expected["expected"]
    assert result["status"] == {"converted": "created", "unchanged": "unchanged"}[want["outcome"]]
    assert result["metrics"]["parameters"] == want["parameter_count"]
    assert found["epoch"] == source["epoch"]
    assert_identical(found["state_dict"], load_file(folder / "expected_state_dict.safetensors"), want["key_order"])
    assert found["optimizer"]["param_groups"] == source["optimizer"]["param_groups"]
    assert result["metrics"]["optimizer.slots_matched"] == expected["options"]["optimizer_state_entries"]
    if want["outcome"] == "unchanged":
        assert hashlib.sha256((folder / "input.pt").read_bytes()).hexdigest() == expected["input_sha256"]
        assert store.versions() == [1]
        return

    ema = folder / "expected_ema_state_dict.safetensors"
    assert_identical(
        found["ema_state_dict"], load_file(ema) if ema.exists() else found["state_dict"], want["key_order"]
    )
    assert any("EMA" in text for text in result["warnings"]) == (not ema.exists())
    assert found["scaler"] == want["v2_resume"]["full_scaler"]
    assert result["metrics"]["weights.identical_share"] == 1
    with open("out/v1.yaml") as written, open(folder / "v2.yaml") as reference:
        assert yaml.safe_load(written) == yaml.safe_load(reference)

    if (folder / "expected_optimizer.safetensors").exists():
        names = [key for key in want["key_order"] if key.endswith((".weight", ".bias"))]
        slots = dict(zip(names, found["optimizer"]["param_groups"][0]["params"], strict=True))
        for key, tensor in load_file(folder / "expected_optimizer.safetensors").items():
            name, _, field = key.rpartition("/")
            assert torch.equal(torch.as_tensor(found["optimizer"]["state"][slots[name]][field]).to(tensor), tensor), key


def assert_identical(found, expected, order):
    assert list(found) == order
    for key in order:
        assert found[key].dtype == expected[key].dtype and torch.equal(found[key], expected[key]), key
