"""The pose export against the chunks that the original script wrote."""

import json

import numpy as np
import pytest

from tests.exports.trees import manifest, tree
from tests.support.cases import case, cases
from tests.support.command_line import fails, ok

METRICS = {"mpjpe", "pck", "dtw_mje", "length_ratio", "frechet_raw_frames"}
MESSAGES = {
    "error_all_short": ["reaches 64 frames", "longest is clip ", "usable frames"],
    "error_count_mismatch": ["3 generated", "2 references"],
    "error_joint_mismatch": ["clip 0", ", 2, 2]", ", 3, 2]"],
    "error_no_reference": ["no 'reference'", "'outputs'", "'texts'", "'ids'"],
    "error_one_dimensional": ["clip 0", "the shape ["],
}


@pytest.mark.parametrize("folder", cases("poses", "[!e]*/case.json"))
def test_chunks_and_metrics_are_the_expected_ones(folder):
    facts = json.loads((folder / "case.json").read_text())
    result = ok("export", "poses", folder / "outputs.pt", "--output", "out")
    assert set(tree("out")) == {"manifest.json", "preview.png", *tree(folder / "expected")}
    for path in tree(folder / "expected"):
        with np.load(f"out/{path}") as ours, np.load(folder / "expected" / path) as theirs:
            assert ours.files == ["arr_0"] and ours["arr_0"].dtype == "<f4"
            np.testing.assert_array_equal(ours["arr_0"], theirs["arr_0"])
    for key in ("chunks", "sequences"):
        for found, expected in zip(manifest()[key], facts[key], strict=True):
            assert expected.items() <= found.items()
    measured = {name: value for name, value in result["metrics"].items() if name in METRICS}
    expected = {name: value for name, value in facts.get("metrics", {}).items() if name in METRICS}
    assert measured == pytest.approx(expected, abs=1e-5, rel=0)
    for side in ("generated", "reference"):
        total = sum(item[f"{side}_frames"] for item in facts["sequences"])
        assert result["metrics"][f"frames.discarded.{side}"] == total - 64 * len(facts["chunks"])
    assert manifest()["discarded"]["clips"] == [n for n, item in enumerate(facts["sequences"]) if not item["chunks"]]


@pytest.mark.parametrize("folder", cases("poses", "error_*/case.json"))
def test_bad_input_is_named_and_nothing_is_written(folder, tmp_path):
    message = fails(2, "export", "poses", folder / "outputs.pt", "--output", "out")
    assert [part for part in ["outputs.pt", *MESSAGES[folder.name]] if part not in message] == []
    assert not list(tmp_path.iterdir())


def test_non_finite_values_are_reported_and_the_metrics_are_not_run():
    result = ok("export", "poses", case("poses", "non_finite") / "outputs.pt", "--output", "out")
    assert set(result["not_run"]) == METRICS
    assert sum(item["values"] for item in manifest()["non_finite"]) == 2
    assert "Non-finite" in result["warnings"][0] and "not run" in result["warnings"][1]
