"""An adapter that the base's lineage shows to be merged is not added again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.registry_hooks.support import holder
from tests.support.command_line import fails, ok


def save_adapter(folder, value):
    Path(folder).mkdir()
    Path(folder, "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 1}))
    factors = {"lora_A": torch.ones(1, 3), "lora_B": torch.full((2, 1), value)}
    torch.save({f"base_model.model.fc.{key}.weight": factors[key] for key in factors}, f"{folder}/adapter_model.bin")


def merge(base, adapter):
    return "transform", "--model", base, "--apply", "merge-adapter", "--adapter", adapter


def value_of(ref):
    ok("transform", "--model", ref, "--apply", "cast", "--dtype", "float16", "--output", "out.pt", "--overwrite")
    return torch.load("out.pt")["fc.weight"].unique().item()


@pytest.fixture
def net(store):
    torch.save({"fc.weight": torch.zeros(2, 3)}, "base.pt")
    save_adapter("lora", 1.0)
    ok("import", "base.pt", "--name", "net", "--alias", "champion")
    ok("import", "lora", "--name", "lora")
    return store


@pytest.mark.parametrize("first", ["lora", "lora@v1"])
def test_a_retry_is_refused_unless_forced(net, first):
    ok(*merge("net@champion", first), "--alias", "champion")
    for again in ("lora", "lora@v1"):
        for flags in (("--alias", "champion"), ("--output", "twice.pt"), ("--dry-run",)):
            message = fails(2, *merge("net@champion", again), *flags)
            assert "net@v2 was made by merging" in message and "--force" in message
    assert (holder(net, "champion", "net"), value_of("net@champion")) == (2, 1)
    assert ok(*merge("net@v1", first))["status"] == "reused"
    ok(*merge("net@v2", first), "--force")
    assert value_of("net@v3") == 2
    assert ok("verify", "net@v2", "--replay")["ok"] and ok("verify", "net@v3", "--replay")["ok"]


def test_a_merge_is_found_at_any_depth_and_another_adapter_is_welcome(net):
    save_adapter("second", 10.0)
    ok(*merge("net@v1", "lora@v1"))
    ok(*merge("net@v2", "second"))
    assert value_of("net@v3") == 11
    ok("transform", "--model", "net@v1", "--apply", "average", "--other", "net@v3")
    net.client.copy_model_version("models:/net/4", "prod")
    net.client.delete_model_version("net", "2")
    shutil.copytree("lora", "documented")
    Path("documented/README.md").write_text("The same tensors.")
    for base, adapter in (("net@v3", "lora"), ("net@v4", "second"), ("prod@v1", "documented")):
        assert "already" in fails(2, *merge(base, adapter))
