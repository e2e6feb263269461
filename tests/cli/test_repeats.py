from pathlib import Path

import pytest
import torch

from tests.general_steps.trained import weights
from tests.support.command_line import cli, fails, ok

HALF = ("transform", "--model", "in.pt", "--apply", "cast", "--dtype", "float16")


@pytest.fixture(autouse=True)
def _source(tmp_path):
    torch.save(weights(1), tmp_path / "in.pt")


@pytest.mark.parametrize("command", [("transform",), ("export", "poses", "in.pt"), ("export", "features")])
@pytest.mark.parametrize("second", [("--model", "b.pt"), ("--model=in.pt",)])
def test_a_second_model_is_an_error(command, second):
    assert "--model was given 2 times" in fails(2, *command, "--model", "in.pt", *second, "--output", "out")
    assert not Path("out").exists()


def test_the_last_value_wins_with_a_warning():
    ran = cli(*HALF, "--output", "a.pt", "--output=b.pt", "--json")
    (warning,) = ran.json["warnings"]
    assert "--output was given 2 times" in warning and "'b.pt'" in warning and ran.stderr.count(warning) == 1
    assert Path("b.pt").exists() and not Path("a.pt").exists()


def test_the_warning_comes_with_any_reply_and_with_an_error():
    assert "--tracking-uri" in ok("steps", "--tracking-uri", "a", "--tracking-uri", "b")["warnings"][0]
    ran = cli("export", "poses", "nope.pt", "--output", "a", "--output", "b", "--json")
    assert ran.code == 2 and "--output" in ran.json["warnings"][0] and "warning: --output" in ran.stderr


def test_a_store_named_before_the_command_gives_way_to_a_later_one_and_no_password_is_shown():
    (warning,) = ok("--tracking-uri", "first", "steps", "--tracking-uri", "postgresql://me:secret@db/x")["warnings"]
    assert warning.endswith("'postgresql://db/x'.")


def test_repeatable_flags_switches_and_values_that_look_like_flags_are_no_repeats():
    rules = ("--apply", "rename-keys", "--rule", "0 -> 1", "--rule", "1 -> 2")
    assert not ok(*HALF, *rules, "--overwrite", "--overwrite", "--output", "--model")["warnings"]
    assert list(torch.load("--model")) == ["2.weight", "2.bias"]
