from pathlib import Path

import pytest
import torch

import modelops
from tests.support.command_line import cli, ok


def compare(before, after):
    torch.save(before, "a.pt")
    torch.save(after, "b.pt", _use_new_zipfile_serialization=False)
    return modelops.diff("a.pt", "b.pt")


def test_conversion_shows_as_renames_each_paired_with_its_own_name(store, jasper_v1):
    ok("transform", "--model", jasper_v1, "--name", "jasper", "--with", "jasper.toml")
    found = ok("diff", jasper_v1, "jasper@v1")
    assert (len(found["renamed"]), len(found["removed"]), found["added"], found["changed"]) == (112, 4, [], [])
    for item in found["renamed"]:
        renamed = item["before"].replace("jasper_encoder.encoder", "encoder.layers")
        assert renamed.replace("jasper_decoder.decoder_layers", "decoder.layers") == item["after"]
    assert {"path": "scaler/scale", "action": "added", "before": None, "after": "8192.0"} in found["values"]
    assert [(item["name"], item["action"]) for item in found["sidecars"]] == [
        ("jasper.toml", "added"),
        ("jasper.yaml", "added"),
    ]
    assert len(cli("diff", jasper_v1, "jasper@v1").stdout.splitlines()) < 45


def test_change_gives_its_rows_and_largest_difference_across_chunks():
    before = torch.zeros(3000, 701)
    after = before.clone()
    after[373], after[1495, 700], after[2999, 0] = 0.5, -2, 1
    (change,) = compare({"w": before}, {"w": after}).changed
    assert (change.rows, change.row_count, change.elements, change.max_abs_difference) == ([373, 1495, 2999], 3, 703, 2)
    assert "703 values in rows 373, 1495, 2999; largest difference 2" in cli("diff", "a.pt", "b.pt").stdout


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_type_is_compared_by_value(dtype):
    before = torch.linspace(0, 3, 600_000).reshape(200, -1)
    (change,) = compare({"w": before}, {"w": before.to(dtype)}).changed
    gap = (before.to(dtype).double() - before.double()).abs()
    assert (change.max_abs_difference, change.elements) == (gap.max().item(), gap.count_nonzero().item())
    assert len(change.rows) == min(change.row_count, 100)


def test_shapes_scalars_nan_and_values_are_told_apart():
    nan = float("nan")
    before = {"grown": torch.ones(2), "step": torch.tensor(5), "nan": torch.tensor([nan, 1]), "epoch": 1}
    found = compare(
        before, {"grown": torch.ones(3), "step": torch.tensor(7), "nan": torch.tensor([nan, nan]), "epoch": 2}
    )
    grown, step, with_nan = found.changed
    assert (grown.before, grown.after, grown.rows) == ("float32[2]", "float32[3]", None)
    assert (step.max_abs_difference, with_nan.rows, with_nan.max_abs_difference) == (2, [1], float("inf"))
    assert [(item.path, item.before, item.after) for item in found.values] == [("epoch", "1", "2")]
    assert compare(before, before).identical and not found.identical


def test_changed_sidecar_shows_its_lines(store, jasper_v1):
    ok("import", ".", "--name", "jasper")
    Path("jasper.toml").write_text(Path("jasper.toml").read_text().replace('"relu"', '"selu"'))
    (sidecar,) = ok("diff", "jasper@v1", ".")["sidecars"]
    assert {'-activation = "relu"', '+activation = "selu"'} <= set(sidecar["lines"])
