"""What people read at the terminal."""

import io
import logging
import sys
from contextlib import redirect_stderr, redirect_stdout

import torch

import modelops
from modelops.cli.main import run
from tests.registry_hooks.support import register
from tests.support.command_line import cli, fails, ok

CONVERT = ("transform", "--model", "jasper@v1", "--to", "v2")


def test_result_is_short_with_warnings_last_unless_verbose(imported):
    with redirect_stdout(screen := io.StringIO()), redirect_stderr(sys.stdout):
        run([*CONVERT, "--apply", "cast", "--dtype", "float16", "--require", "parameters>1"])
    lines = screen.getvalue().splitlines()
    assert len(lines) <= 10 and lines[0].startswith("created: ") and lines[-1].startswith("warning: ")
    for words in ("checks passed", "parameters 104,797", " changed, ", "/#/models/jasper/versions/2"):
        assert words in screen.getvalue()
    assert "non_finite" not in screen.getvalue()
    assert all(heading in cli(*CONVERT, "--verbose").stdout for heading in ("Ledger", "Checks", "Metrics"))


def test_inspect_and_diff_sum_up_by_pattern_within_the_width(monkeypatch):
    state = {f"{'very_' * 12}long.layers.{number}.weight": torch.ones(2) for number in range(100)}
    torch.save(state, "a.pt")
    torch.save({key: tensor.half() * 2 for key, tensor in state.items()}, "b.pt")
    monkeypatch.setenv("COLUMNS", "70")
    for command in (("inspect", "a.pt"), ("diff", "a.pt", "b.pt")):
        lines = cli(*command).stdout.splitlines()
        assert len(lines) < 10 and max(map(len, lines)) <= 70 and "100 tensors" in lines[-1]
        assert all(key in cli(*command, "--all").stdout for key in list(state)[::50])


def test_list_shows_models_and_then_versions(imported, jasper_v1):
    ok(*CONVERT, "--alias", "candidate")
    register(imported.client, "theirs", jasper_v1)
    register(imported.client, "theirs", source="/absent")
    assert cli("list").stdout.splitlines()[1].split() == ["jasper", "2", "v2", "candidate=v2"]
    _, child = ok("list", "jasper")["versions"]
    assert (child["layout"], child["aliases"], child["made_by"]) == ("jasper:v2", ["candidate"], "jasper-v1-to-v2")
    assert "jasper-v1-to-v2 of jasper@v1" in cli("list", "jasper").stdout
    theirs = ok("list", "theirs")
    assert [(item["layout"], item["bytes"]) for item in theirs["versions"]] == [
        ("jasper:v1", jasper_v1.stat().st_size),
        (None, None),
    ]
    assert "theirs@v2" in theirs["warnings"][0] and "did you mean 'jasper'" in fails(2, "list", "jaspr")


def test_library_logs_its_stages(imported, caplog):
    with caplog.at_level(logging.INFO, "modelops"):
        modelops.transform("jasper@v1", alias="candidate")
    stages = [record.getMessage().split()[0] for record in caplog.records if record.name.startswith("modelops.")]
    assert stages == ["reading", "planned:", "writing", "checking", "registered", "moving"]
