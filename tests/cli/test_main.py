import os

import pytest
import torch

import modelops
from modelops.cli.transform import step_settings
from tests.support import servers
from tests.support.command_line import cli, fails, in_new_process, modules_imported_by, ok


@pytest.mark.slow
def test_help_imports_nothing_heavy():
    assert not modules_imported_by("--help") & {"mlflow", "torch", "boto3", "numpy", "pydantic", "dbos", "fastapi"}


@pytest.mark.slow
def test_remap_imports_no_torch_and_file_to_file_no_mlflow(store, jasper_v1):
    convert = ("transform", "--model", jasper_v1, "--with", "jasper.toml")
    assert not modules_imported_by(*convert, "--output", "v2.pt") & {"mlflow", "torch", "boto3"}
    assert "torch" not in modules_imported_by(*convert, "--name", "jasper")


@pytest.mark.slow
def test_first_import_makes_a_store_here_and_prints_only_json(jasper_v1):
    ran = in_new_process("import", jasper_v1, "--name", "jasper", "--json")
    assert (ran.code, ran.json["version"], ran.stderr) == (0, 1, "")
    assert sorted(os.listdir()) == ["jasper.pt", "jasper.toml", "mlflow.db", "mlruns"]


@pytest.mark.parametrize(
    "command",
    [
        "inspect a@v1",
        "lineage a@v1",
        "verify a@v1",
        "transform --model a@v1",
        "pull a@v1 --output out",
        "rollback a --alias b",
    ],
)
def test_only_a_command_that_writes_creates_a_store(command):
    assert "there is no MLflow store" in fails(2, *command.split())
    assert os.listdir() == []


def test_unreachable_server_is_exit_4_and_its_password_is_not_shown():
    ran = cli("inspect", "a@v1", "--tracking-uri", f"http://me:hunter2@127.0.0.1:{servers.free_port()}", "--debug")
    assert ran.code == 4 and "cannot reach the MLflow server" in ran.stderr
    assert "hunter2" not in ran.stderr


@pytest.mark.parametrize("arguments", [["inspct"], ["pull", "a@v1"], ["inspect", "a", "--wat"], ["export"]])
def test_usage_error_is_exit_2_and_json_too(arguments):
    ran = cli("--json", *arguments)
    assert ran.code == 2 and "--help" in ran.json["hint"]


def test_our_own_bug_is_exit_1_with_a_traceback_only_on_request(monkeypatch):
    monkeypatch.setattr("modelops.operations.inspect.open_source", lambda *args, **kwargs: 1 / 0)
    plain, debug = cli("inspect", "x.pt"), cli("inspect", "x.pt", "--debug")
    assert (plain.code, plain.stdout) == (1, "")
    assert plain.stderr.startswith("error: ZeroDivisionError") and "Traceback" not in plain.stderr
    assert "Traceback" in debug.stderr


def test_names_from_a_file_cannot_command_the_terminal():
    torch.save({"\x1b[2Jkey": torch.ones(1), "note": "\x1b[2J"}, "odd.pt")
    assert "\x1b" not in cli("inspect", "odd.pt").stdout


@pytest.mark.slow
def test_name_that_the_terminal_cannot_show_is_escaped():
    torch.save({"голос": torch.ones(1)}, "voice.pt")
    ran = in_new_process("inspect", "voice.pt", env={"PYTHONIOENCODING": "ascii"})
    assert ran.code == 0 and "\\u0433" in ran.stdout


def test_step_flags_become_parameters():
    words = ["--a", "1", "--b", "--no-c", "--d=x=y", "--e", "p", "q", "--e", "r", "--f", "-1"]
    expected = {"a": "1", "b": True, "c": False, "d": "x=y", "e": ["p", "q", "r"], "f": "-1", "s.g": ""}
    assert step_settings(words, ["s.g="]) == expected


def test_steps_shows_a_steps_flags():
    assert "jasper-v1-to-v2" in [step["name"] for step in ok("steps")["steps"]]
    assert "--init-ema / --no-init-ema" in cli("steps", "jasper-v1-to-v2").stdout


def test_every_public_name_resolves():
    assert [getattr(getattr(modelops, name), "__name__", name) for name in modelops.__all__] == modelops.__all__
