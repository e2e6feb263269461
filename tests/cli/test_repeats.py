from pathlib import Path

import pytest
import torch

from tests.general_steps.trained import weights
from tests.support.command_line import fails, ok

HALF = ("transform", "--model", "in.pt", "--apply", "cast", "--dtype", "float16")


@pytest.fixture(autouse=True)
def _source(tmp_path):
    torch.save(weights(1), tmp_path / "in.pt")


@pytest.mark.parametrize("command", [("transform",), ("export", "poses", "in.pt"), ("export", "features")])
@pytest.mark.parametrize("second", [("--model", "b.pt"), ("--model=in.pt",)])
def test_a_second_model_is_an_error(command, second):
    assert "--model was given 2 times" in fails(2, *command, "--model", "in.pt", *second, "--output", "out")
    assert not Path("out").exists()


def test_a_second_value_is_refused_before_anything_is_written():
    assert "--output was given 2 times" in fails(2, *HALF, "--output", "a.pt", "--output=b.pt")
    assert not Path("a.pt").exists() and not Path("b.pt").exists()
    assert "--rules was given 2 times" in fails(2, "hooks", "reconcile", "--rules", "a", "--rules", "b")


def test_repeatable_flags_switches_and_values_that_look_like_flags_are_no_repeats():
    rules = ("--apply", "rename-keys", "--rule", "0 -> 1", "--rule", "1 -> 2")
    assert not ok(*HALF, *rules, "--overwrite", "--overwrite", "--output", "--model")["warnings"]
    assert list(torch.load("--model")) == ["2.weight", "2.bias"]
