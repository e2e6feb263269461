import json
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from modelops import InputError
from modelops.engine.plan import make_plan
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.plugins.recipes import read_recipe
from tests.support.command_line import fails, ok

RELEASE = """\
# What we ship.
to: v2
steps:
  - use-ema
  - step: strip-training-state
  - step: cast
    with: {dtype: float16}
require: non_finite==0
"""
TO_FILE = ("transform", "--model", "jasper.pt", "--recipe", "release.yaml", "--output", "out.pt")


def test_a_recipe_gives_one_version_and_is_stored_with_it(store, jasper_v1):
    Path("release.yaml").write_text(RELEASE)
    ok("import", jasper_v1, "--name", "jasper")
    reply = ok("transform", "--model", "jasper@v1", "--recipe", "release.yaml")
    assert [step["step"] for step in reply["steps"]] == ["jasper-v1-to-v2", "use-ema", "strip-training-state", "cast"]
    assert store.versions() == [1, 2]
    assert not any("optimizer" in text for text in reply["warnings"])
    assert store.artifact(reply["run_id"], "recipe.yaml").decode() == RELEASE
    assert "requires non_finite==0" in [check["name"] for check in reply["checks"]]
    result = torch.load(ok("pull", "jasper@v2", "--output", "out")["checkpoint"])
    ema = torch.load(jasper_v1)["ema_state_dict"]["jasper_decoder.decoder_layers.0.weight"]
    assert result["state_dict"]["decoder.layers.0.weight"].equal(ema.half()) and "optimizer" not in result

    flags = ("--apply", "use-ema", "--apply", "strip-training-state", "--apply", "cast", "--dtype", "float16")
    assert ok("transform", "--model", "jasper@v1", "--to", "v2", *flags)["status"] == "reused"


def test_a_flag_overrides_the_recipe(jasper_v1):
    Path("release.yaml").write_text(RELEASE)
    assert ok(*TO_FILE, "--dtype", "bfloat16")["steps"][-1]["params"]["dtype"] == "bfloat16"


def test_a_step_may_run_twice_and_rules_may_be_a_mapping(jasper_v1):
    Path("release.yaml").write_text(
        "steps:\n- {step: rename-keys, with: {rule: {'^audio_': a_, '^a_pre': }}}\n"
        "- {step: rename-keys, with: {rule: '^processor -> front'}}"
    )
    torch.save({"audio_preprocessor.w": torch.ones(1)}, jasper_v1)
    ok(*TO_FILE)
    assert list(torch.load("out.pt")) == ["front.w"]


def test_letter_case_and_line_ends_do_not_matter(jasper_v1):
    Path("release.yaml").write_bytes(RELEASE.upper().replace("\n", "\r\n").encode("utf-8-sig"))
    assert ok(*TO_FILE)["steps"][-1]["params"]["dtype"] == "float16"


@pytest.mark.parametrize(
    ("right", "wrong", "line", "hint"),
    [
        ("steps:", "stepz:", 3, "did you mean 'steps'"),
        ("use-ema", "use_emaa", 4, "did you mean 'use-ema'"),
        ("step: strip", "stpe: strip", 5, "did you mean 'step'"),
        ("step: cast", "step: cats", 6, "did you mean 'cast'"),
        ("with:", "wiht:", 7, "did you mean 'with'"),
        ("dtype", "dtpye", 7, "did you mean 'dtype'"),
        ("to: v2", "to: jasper:2", 2, "did you mean 'jasper:v2'"),
        ("float16", "float15", 6, "'float16'"),
        ("{dtype: float16}", "float16", 7, "maps parameters"),
        ("==0", " is 0", 8, "not a requirement"),
        ("to: v2", "format: 2", 2, "upgrade"),
    ],
)
def test_a_mistake_gets_its_file_and_line_and_the_nearest_name(jasper_v1, right, wrong, line, hint):
    Path("release.yaml").write_text(RELEASE.replace(right, wrong))
    message = fails(2, *TO_FILE)
    assert f"release.yaml, line {line}:" in message and hint in message


def test_all_mistakes_are_reported_at_once():
    Path("release.yaml").write_text(RELEASE.replace("use-ema", "use-emu").replace("dtype", "type"))
    with pytest.raises(InputError, match=r"(?s)line 4.*line 7"):
        read_recipe("release.yaml")


@pytest.mark.parametrize("text", ["", "steps: []", "- cast", "steps: [[3]]"])
def test_a_recipe_without_steps_shows_an_example(text):
    Path("release.yaml").write_text(text)
    assert "write it as" in fails(2, *TO_FILE)


_JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1,([\\->", max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["step", "with", "to"]), inner),
    max_leaves=4,
)
_PARAMS = [(step.name, name) for step in catalogue().steps.values() for name in step.params.model_fields]


@settings(
    derandomize=True,
    database=None,
    max_examples=200,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from(_PARAMS), _JUNK, st.sampled_from(["value", "value", "steps", "to", "require"]))
def test_a_damaged_recipe_ends_in_our_own_error(param, junk, place):
    body = {"steps": [{"step": param[0], "with": {param[1]: junk}}]} | ({} if place == "value" else {place: junk})
    Path("release.yaml").write_text(json.dumps(body))
    with suppress(InputError):
        recipe = read_recipe("release.yaml")
        for planned in make_plan(catalogue(), "it", "diffsinger:acoustic", recipe.to, recipe.calls, {}):
            assert planned.as_json()["step"] in catalogue().steps
