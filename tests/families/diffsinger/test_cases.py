"""Every recorded run of the original script, with the differences that we make on purpose."""

import json
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.support.cases import case as case_folder
from tests.support.cases import cases
from tests.support.checkpoints import assert_same
from tests.support.command_line import fails, ok

WE_REFUSE = {"drop_all_zeros", "drop_all_mean", "drop_partly_out_of_range", "retain_empty", "retain_out_of_range"}
WE_ACCEPT = {("acoustic_muon", "by_name"): [1], ("acoustic_muon", "space_in_list"): [1, 2]} | {
    ("foreign_globals", "drop_zeros"): [1]
}


def runs():
    for param in cases("spk_embed"):
        if (folder := param.values[0]) is None:
            yield pytest.param(None, None, None, id=param.id, marks=param.marks)
            continue
        case = json.loads((folder / "case.json").read_text())
        for run in case["expected"]["runs"]:
            yield pytest.param(folder, case, run, id=f"{folder.name}-{run['name']}")


def command(folder, *args):
    source = ("--model", folder, "--file", "input.ckpt")
    return ("transform", *source, "--apply", "spk-embed", *args, "--output", "out.ckpt")


@pytest.mark.parametrize(("folder", "case", "run"), list(runs()))
def test_the_result_is_the_originals_and_the_removal_is_complete(folder, case, run):
    rows = WE_ACCEPT.get((folder.name, run["name"]), run.get("dropped_rows"))
    if not rows or run["name"] in WE_REFUSE:
        fails(2, *command(folder, *run["args"]))
        assert not list(Path().iterdir())
        return
    reply = ok(*command(folder, *run["args"]))
    is_safe = case["expected"]["loads_with_weights_only"]
    found, expected = (torch.load(path, weights_only=is_safe) for path in ("out.ckpt", folder / "input.ckpt"))
    recorded = load_file(folder / "expected.safetensors")

    for entry in ("state_dict", "ema_state_dict"):
        for key in case["options"]["table_keys"] if entry in expected else ():
            old, new = expected[entry][key], found[entry][key]
            wanted = reference(folder, run, recorded, key, old, rows)
            if "random" in run["args"]:
                assert new.isfinite().all() and (new[rows] != old[rows]).any(dim=1).all()
            elif "mean" in run["args"]:
                torch.testing.assert_close(new, wanted, rtol=0, atol=case["expected"]["tolerance"]["mean_atol"])
            else:
                assert_same(new, wanted)
            output = Path("out.ckpt").read_bytes()
            assert not any(old[row].view(torch.uint8).numpy().tobytes() in output for row in rows)
            expected[entry][key] = old.index_put((torch.tensor(rows),), new[rows])
    if slot := case["expected"]["optimizer_state_of_table"]:
        for moment in ("exp_avg", "exp_avg_sq"):
            reduce(getitem, slot["path"], expected)[moment][rows] = 0
    assert_same(found, expected)
    assert reply["metrics"]["speakers.dropped"] == len(rows)
    assert_names_left(folder, rows)


def reference(folder, run, recorded, key, old, rows):
    if folder.name == "both_keys_aliased" and "mean" in run["args"]:
        return old.index_put((torch.tensor(rows),), old.mean(dim=0))
    if f"{run['name']}/{key}" in recorded and folder.name != "stale_copy":
        return recorded[f"{run['name']}/{key}"]
    return old.index_fill(0, torch.tensor(rows), 0)


def assert_names_left(folder, rows):
    names = json.loads((folder / "spk_map.json").read_text())
    kept = {name: row for name, row in names.items() if row not in rows}
    assert json.loads(Path("out.ckpt.sidecars/spk_map.json").read_text()) == kept
    text = Path("out.ckpt.sidecars/config.yaml").read_text()
    config = yaml.safe_load(text)
    if "datasets" in config:
        assert {item["speaker"]: item["spk_id"] for item in config["datasets"]} == kept
    else:
        assert dict(zip(config["speakers"], config["spk_ids"], strict=True)) == kept
    assert not any(name in text for name in names.keys() - kept)
    assert config["num_spk"] == yaml.safe_load((folder / "config.yaml").read_text())["num_spk"]


@pytest.mark.parametrize("name", ["acoustic_muon", "acoustic_2023_tied", "fp16_release", "bf16_release"])
def test_mean_kept_is_the_mean_of_the_retained_rows(name):
    folder = case_folder("spk_embed", name)
    case, recorded = json.loads((folder / "case.json").read_text()), load_file(folder / "expected.safetensors")
    means = [run for run in case["expected"]["runs"] if f"{run['name']}/mean_of_retained" in recorded]
    reply = ok(*command(folder, *means[0]["args"][:2], "--fill", "mean-kept"))
    table = torch.load("out.ckpt")["state_dict"][case["options"]["table_keys"][0]]
    for row in means[0]["dropped_rows"]:
        wanted = recorded[f"{means[0]['name']}/mean_of_retained"].reshape(-1).float()
        assert (table[row].float() - wanted).abs().max() <= case["expected"]["tolerance"]["mean_atol"]
    assert not reply["warnings"]
