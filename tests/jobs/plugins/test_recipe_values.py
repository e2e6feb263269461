"""Text in a recipe is the text that was typed, and numbers and booleans are still what they look like."""

from pathlib import Path
from typing import Any, Literal

import pytest
import torch
from pydantic import BaseModel

from modelops.base.yaml_text import load_yaml
from modelops.jobs.plugins.recipe_values import value_for
from tests.families.diffsinger.singers import experiment, release, table_of
from tests.support.command_line import fails, ok

WORDS = ["on", "No", "TRUE", "1.10", "1.5", "12", "007", "0x1F", "1_000", "1:30", "+1", "2024-01-05", "1.0e+3"]
RUN = ("transform", "--model", "in.pt", "--recipe", "r.yaml", "--output", "out.pt")


def recipe(step, params):
    Path("r.yaml").write_text(f"steps:\n  - {{step: {step}, with: {params}}}\n")


@pytest.mark.parametrize("word", WORDS)
def test_a_rule_renames_to_the_text_that_was_typed(word):
    torch.save({"fc.bias": torch.ones(2)}, "in.pt")
    recipe("rename-keys", f"{{rule: {{fc: {word}}}}}")
    ok(*RUN)
    assert list(torch.load("out.pt")) == [f"{word}.bias"]


def test_patterns_are_the_text_that_was_typed():
    torch.save({f"{name}.bias": torch.ones(2) for name in ("1.10", "1.1", "off", "null")}, "in.pt")
    recipe("rename-keys", "{rule: {1.10: a, off: b, null: c}}")
    ok(*RUN)
    assert list(torch.load("out.pt")) == ["a.bias", "1.1.bias", "b.bias", "c.bias"]


def test_null_in_place_of_text_is_refused_with_its_line():
    torch.save({"fc.bias": torch.ones(2)}, "in.pt")
    recipe("rename-keys", "{rule: {fc: null}}")
    assert "r.yaml, line 2: YAML reads the value of 'fc' as nothing" in fails(2, *RUN)


def test_speakers_are_the_names_that_were_typed():
    experiment(release(), {"alto": 0, "no": 1, "1.10": 2, "0x0": 3, "bass": 4}, {})
    recipe("spk-embed", "{drop: [no, 1.10, 0x0, 4], retain: null, seed: 0x10}")
    ok("transform", "--model", "singer", *RUN[3:])
    assert table_of(torch.load("out.pt")).any(1).tolist() == [True, False, False, False, False]


class Layer(BaseModel):
    name: str
    frozen: bool


@pytest.mark.parametrize(
    ("hint", "text", "meant"),
    [
        (bool, "on", True),
        (int, "1_000", 1000),
        (int, "1:30", "1:30"),
        (int, "yes", "yes"),
        (float | None, "1.10", 1.1),
        (bool | str, "off", False),
        (Path, "1.10", "1.10"),
        (Literal["on", "off"], "on", "on"),
        (tuple[float, ...], "[1.10, 2]", [1.1, 2]),
        (tuple[str, float], "[1.10, 1.10]", ["1.10", 1.1]),
        (dict[str, float], "{1.10: 1.10}", {"1.10": 1.1}),
        (list[Layer], "[{name: no, frozen: no}]", [{"name": "no", "frozen": False}]),
        (dict[str, Any], "{on: [on, 1.10]}", {"on": [True, 1.1]}),
    ],
)
def test_a_value_is_read_by_its_parameters_type(hint, text, meant):
    assert repr(value_for(hint, load_yaml(text.encode(), "r.yaml", as_typed=True))) == repr(meant)
