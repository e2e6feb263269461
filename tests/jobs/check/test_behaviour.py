"""Evaluation, drift and gates, on new, reused and unchanged results."""

from pathlib import Path

import numpy as np
import pytest
import torch

import modelops
from tests.families.jasper.samples import HEARD, TONES, config, converted, manifest, saved, tones
from tests.support.command_line import fails, ok

CONVERT = ("transform", "--model", "jasper@v1", "--to", "v2")
HALF = ("--apply", "cast", "--dtype", "float16")
BIAS = "jasper_decoder.decoder_layers.0.bias"


@pytest.fixture
def imported(store_after):
    return store_after(("import", TONES / "input.pt", "--name", "jasper", "--with", TONES / "v1.toml"))


def to_file(source, *flags, sidecar=TONES / "v1.toml"):
    sidecars = ("--with", sidecar) if sidecar else ()
    return "transform", "--model", source, *sidecars, "--output", "result.pt", "--overwrite", *flags


def with_silent_ema():
    """A checkpoint whose EMA weights only ever give the blank, so that their error rates are 1."""
    tree = tones()
    tree["ema_state_dict"][BIAS][-1] += 1000
    return saved(tree)


def outcome(reply, name):
    return next(check["outcome"] for check in reply["checks"] if name in check["name"])


def test_a_new_version_logs_its_error_rates_and_passes_its_gate(imported):
    reply = ok(*CONVERT, "--eval", manifest(), "--drift", "--require", "wer<=0.12", "--alias", "best")
    logged = imported.client.get_run(reply["run_id"]).data.metrics
    assert reply["status"] == "created" and outcome(reply, "requires wer") == "passed"
    assert (logged["wer"], logged["cer"]) == (1 / 9, 0.05)
    assert not [name for name in logged if name.startswith(("parent.", "drift."))]
    report = imported.artifact(reply["run_id"], "report.md").decode()
    assert "identical to the parent" in report and "3 utterances" in report


def test_a_failed_gate_leaves_a_report_and_no_version(imported):
    assert "wer is 0.111111" in fails(3, *CONVERT, "--eval", manifest(), "--require", "wer<=0.05")
    run = imported.runs()[-1]
    assert imported.versions() == [1] and run.info.status == "FAILED" and run.data.metrics["wer"] == 1 / 9
    assert "0.111111" in imported.artifact(run.info.run_id, "report.md").decode()


@pytest.mark.parametrize(("model", "status"), [("jasper@v1", "reused"), ("jasper@v2", "unchanged")])
def test_an_existing_version_is_measured_and_gated_before_its_alias_moves(imported, model, status):
    run_id = ok(*CONVERT)["run_id"]
    again = ("transform", "--model", model, "--to", "v2", "--alias", "best")
    assert "wer was not measured" in fails(3, *again, "--require", "wer<=0.5")
    assert "wer is 0.111111" in fails(3, *again, "--eval", manifest(), "--require", "wer<=0.05")
    assert not imported.client.get_registered_model("jasper").aliases
    logged = imported.client.get_run(run_id).data.metrics
    assert [logged[name] for name in logged if name.startswith("wer")] == [1 / 9] and "wer" not in logged

    assert ok(*again, "--require", "wer<=0.5")["status"] == status
    assert int(imported.client.get_model_version_by_alias("jasper", "best").version) == 2
    perfect = manifest([{"audio_filepath": "utt2.wav", "text": HEARD[2]}])
    assert ok(*again, "--eval", perfect, "--require", "wer==0")["metrics"]["cer"] == 0
    assert imported.versions() == [1, 2]


def test_drift_recorded_for_one_part_does_not_pass_a_gate_on_another(store):
    ok("import", with_silent_ema(), "--name", "jasper", "--with", TONES / "v1.toml")
    cast = ("transform", "--model", "jasper@v1", "--apply", "cast", "--dtype", "bfloat16", "--drift")
    of_ema = ok(*cast, "--eval-part", "ema")["metrics"]["drift.mean_abs"]
    reply = ok(*cast)
    assert reply["status"] == "reused" and reply["metrics"]["drift.mean_abs"] != of_ema


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--eval", "absent.json"), "the manifest absent.json does not exist"),
        (("--eval", "."), "is not a file"),
        (("--eval", "dev.jsonl"), "line 1: gone.wav does not exist"),
        (("--eval", "dev.jsonl", "--dry-run"), "line 1: gone.wav does not exist"),
        (("--drift", "--eval-part", "G"), "Jasper has no part 'G'"),
        (("--eval-part", "ema"), "neither was given"),
        (("--require", "wer"), "is not a requirement"),
        (("--samples", "65"), "from 0 to 64"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_before_a_run_starts(imported, flags, cause):
    manifest([{"audio_filepath": "gone.wav", "text": "a"}])
    assert cause in fails(2, *CONVERT, *flags)
    assert len(imported.runs()) == 1


@pytest.mark.parametrize(
    ("flags", "wer"), [((), 1 / 9), (("--eval-part", "ema"), 1), (("--eval-part", "EMA_state_dict"), 1)]
)
def test_parent_and_child_use_the_plain_weights_unless_ema_is_asked_for(flags, wer):
    metrics = ok(*to_file(with_silent_ema(), *HALF, "--eval", manifest(), *flags))["metrics"]
    assert (metrics["wer"], metrics["parent.wer"]) == (wer, wer)


def test_the_parents_error_rates_stand_beside_the_childs_when_the_weights_differ():
    reply = ok(*to_file(with_silent_ema(), "--to", "v2", "--apply", "use-ema", "--eval", manifest(), "--drift"))
    assert [reply["metrics"][name] for name in ("wer", "cer", "parent.wer", "parent.cer")] == [1, 1, 1 / 9, 0.05]
    assert reply["metrics"]["drift.max_abs"] > 900


def test_drift_is_the_difference_of_the_outputs_on_the_documented_input():
    metrics = ok(*to_file(TONES / "input.pt", "--to", "v2", *HALF, "--drift"))["metrics"]
    noise = torch.from_numpy(np.random.RandomState(0).standard_normal((1, 64, 400))).float()
    before, after = (
        modelops.load_network(file, sidecars=[TONES / "v1.toml"])(noise, torch.tensor([400]))[0].detach()
        for file in (TONES / "input.pt", "result.pt")
    )
    assert 0 < metrics["drift.max_abs"] == pytest.approx((after - before).abs().max().item(), rel=1e-3)
    assert metrics["drift.mean_abs"] == pytest.approx((after - before).abs().mean().item(), rel=1e-3)


@pytest.mark.parametrize("flags", [("--no-init-ema",), ("--to", "v2", "--apply", "strip-training-state")])
def test_identical_weights_are_said_to_be_so_and_no_drift_is_logged(flags):
    source = saved(tones() | {"ema_state_dict": None})
    reply = ok(*to_file(source, *flags, "--drift"))
    assert "bit-identical" in reply["notes"][0] and outcome(reply, "drift") == "not run"
    assert "drift.max_abs was not measured" in fails(
        3, *to_file(source, *flags, "--drift", "--require", "drift.max_abs<1")
    )


def folder_of_v2(*changes):
    Path("parent").mkdir()
    saved(converted(tones())[1], "parent/model.pt")
    config(*changes, source="v2.yaml", name="parent/v2.yaml")
    return "parent"


def test_the_same_weights_with_other_settings_do_drift():
    parent = folder_of_v2(("activation: relu", "activation: selu"))
    assert ok(*to_file(parent, "--drift", sidecar=TONES / "v2.yaml"))["metrics"]["drift.max_abs"] > 1


def test_a_parent_that_cannot_run_does_not_hold_back_the_child_that_mends_it():
    parent = folder_of_v2(("activation: relu", "activation: gelu"))
    reply = ok(*to_file(parent, "--eval", manifest(), "--drift", sidecar=TONES / "v2.yaml"))
    assert reply["metrics"]["wer"] == 1 / 9 and "parent.wer" not in reply["metrics"]
    assert outcome(reply, "evaluation of the parent") == outcome(reply, "drift") == "not run"


@pytest.mark.parametrize(
    ("tree", "cause"), [(tones, "there is no config sidecar"), (lambda: {"w": torch.ones(3)}, "no network")]
)
def test_what_cannot_run_refuses_evaluation_and_reports_drift_as_not_run(tree, cause):
    command = to_file(saved(tree()), *HALF, sidecar=None)
    assert cause in fails(2, *command, "--eval", manifest())
    reply = ok(*command, "--drift")
    assert outcome(reply, "drift") == "not run" and cause in reply["warnings"][-1]


def test_ema_weights_that_are_not_there_cannot_be_evaluated():
    command = to_file(saved({"state_dict": tones()["state_dict"]}), "--eval", manifest(), "--eval-part", "ema")
    assert "has no ema_state_dict" in fails(2, *command, "--no-init-ema")
    assert "no EMA weights of its own" in ok(*command)["warnings"][-1]


def test_a_recipes_gates_apply_with_those_of_the_command_line():
    Path("recipe.yaml").write_text("to: v2\nrequire: ['wer<=0.05', 'parameters==14381']\n")
    command = to_file(TONES / "input.pt", "--recipe", "recipe.yaml", "--eval", manifest(), "--require", "cer<0.01")
    message = fails(3, *command)
    assert "requires wer<=0.05" in message and "requires cer<0.01" in message and "parameters" not in message
    assert not Path("result.pt").exists()


def test_a_dry_run_measures_nothing_and_passes_no_gate():
    reply = ok(*to_file(TONES / "input.pt", "--dry-run", "--eval", manifest(), "--require", "wer<=0.5"))
    assert "wer" not in reply["metrics"] and outcome(reply, "requires wer") == "not run"


def test_samples_do_nothing_for_a_network_without_pictures():
    assert ok(*to_file(TONES / "input.pt", "--samples", 2))["warnings"] == [
        "--samples does nothing for layout jasper:v2."
    ]


def test_a_version_with_changed_bytes_is_neither_measured_nor_loaded(imported):
    folder = imported.client.get_model_version_download_uri("jasper", ok(*CONVERT)["version"]).removeprefix("file://")
    tree = torch.load(file := Path(folder, "data/input.pt"), weights_only=True)
    tree["state_dict"]["decoder.layers.0.bias"] += 1
    file.unlink()
    torch.save(tree, file)
    again = ok(*CONVERT, "--eval", manifest())
    assert (again["status"], again["version"]) == ("created", 3) and "jasper@v2 is damaged" in again["warnings"][0]
    with pytest.raises(modelops.CheckError, match="bias differs"):
        modelops.load_network("jasper@v2")
