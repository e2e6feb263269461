"""The feature export against the files that the original script wrote."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from tests.exports.trees import manifest, tree
from tests.support.cases import case, cases
from tests.support.command_line import fails, ok

MESSAGES = {
    "error_mel": ["ctc_config.yaml", "mel conversion is unsupported"],
    "error_missing_label": ["phn_text", "no label", "utterance spk"],
    "error_mixed_width": ["fbank.ark", "spk4_u02", "4 columns", "has 3"],
    "error_no_full_batch": ["fbank.scp", "3 utterances", "batch of 4", "empty"],
    "error_pipe": ["fbank.scp", "p0", "never runs a command"],
    "error_too_long": ["fbank.ark", "utterance spk", "392", "781", "390"],
    "error_truncated_ark": ["fbank.ark:", "utterance spk", "cut short"],
    "error_vector": ["fbank.ark", "utterance ", "vector"],
}


def arguments(folder):
    facts = json.loads((folder / "case.json").read_text())
    args = ["export", "features", "--conf", folder / facts["conf"], "--root", folder, "--output", "out"]
    padding = ["--pad-frames", facts["pad_frames"]] if facts["pad_frames"] else []
    return facts, [*args, "--batchsize", facts["batch_size"], *padding]


def assert_batch(found, expected, folder, atol):
    content = Path("out/batches", expected["file"]).read_bytes()
    assert found["sha256"] == hashlib.sha256(content).hexdigest()
    for key in ("file", "shape", "utterances", "raw_frames", "frames", "length_fractions", "targets"):
        assert found[key] == expected[key]
    if atol:
        theirs = np.fromfile(folder / expected["file"], "<f4")
        np.testing.assert_allclose(np.frombuffer(content, "<f4"), theirs, rtol=0, atol=atol)
    else:
        assert found["sha256"] == expected["sha256"]


@pytest.mark.parametrize("folder", cases("features", "[!e]*/case.json"))
def test_batches_are_those_of_the_original(folder):
    facts, args = arguments(folder)
    left = facts.get("remainder") or {"utterances": []}
    result = ok(*args, *(["--remainder", "drop"] if left["utterances"] else []))
    assert set(tree("out/batches")) == set(tree(folder / "expected"))
    assert manifest()["vocabulary"] == facts["vocabulary"]
    for found, expected in zip(manifest()["batches"], facts["batches"], strict=True):
        assert_batch(found, expected, folder / "expected", facts["atol"])
    assert [item["utterance"] for item in manifest()["dropped"]] == left["utterances"]
    assert result["metrics"]["utterances.dropped"] == len(left["utterances"])
    assert any("Dropped" in text for text in result["warnings"]) == bool(left["utterances"])
    shapes_differ = len({tuple(batch["shape"]) for batch in facts["batches"]}) > 1
    assert any("--pad-frames (390" in text for text in result["warnings"]) == shapes_differ
    if left["utterances"]:
        ok(*args, "--remainder", "keep", "--overwrite")
        assert_batch(manifest()["batches"][-1], left, folder / "expected_remainder", facts["atol"])


@pytest.mark.parametrize("folder", cases("features", "error_*/case.json"))
def test_bad_input_is_named_and_nothing_is_written(folder, tmp_path):
    message = fails(2, *arguments(folder)[1])
    assert [part for part in MESSAGES[folder.name] if part not in message] == []
    assert not list(tmp_path.iterdir())


def test_no_utterance_is_dropped_unasked_even_if_an_earlier_export_did():
    args = arguments(case("features", "skip_downsample_remainder"))[1]
    assert "leaves 1 for a last batch of 3" in fails(2, *args) and not Path("out").exists()
    ok(*args, "--remainder", "drop")
    assert "--remainder pad" in fails(2, *args)


def test_full_batches_are_the_same_export_as_with_drop(features):
    ok(*features, "--output", "out", "--remainder", "drop")
    assert ok(*features, "--output", "out")["status"] == "reused"


def test_padded_remainder_is_the_kept_one_with_marked_zero_rows():
    folder = case("features", "skip_downsample_remainder")
    result = ok(*arguments(folder)[1], "--remainder", "pad")
    kept = (folder / "expected_remainder/inputs_3.bin").read_bytes()
    assert Path("out/batches/inputs_3.bin").read_bytes() == kept + bytes(2 * len(kept))
    assert [batch["padding_rows"] for batch in manifest()["batches"]] == [[], [], [1, 2]]
    assert manifest()["batches"][-1]["shape"] == [3, 8, 9]
    assert result["metrics"] == {
        "batches": 3,
        "utterances.exported": 7,
        "utterances.dropped": 0,
        "frames.exported": 48,
        "frames.padding": 36,
        "rows.padding": 2,
        "tokens.unknown": 0,
    }


def test_unknown_tokens_are_counted_with_a_warning():
    result = ok(*arguments(case("features", "unknown_tokens"))[1])
    assert result["metrics"]["tokens.unknown"] > 0
    assert any("became UNK" in text for text in result["warnings"])
