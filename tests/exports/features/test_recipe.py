"""The config and the text files beside it, as people write them, and the paths in them."""

import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from examples import make_features
from modelops.base.errors import InputError
from modelops.exports.features.batches import Batching
from modelops.exports.features.config import parse_config
from modelops.exports.features.tables import parse_labels, parse_scp, parse_vocabulary
from modelops.jobs.export import Destination, run_feature_export
from modelops.operations.export_features import export_features
from modelops.registry.client.store import Store
from tests.exports.trees import edit, manifest, tree, with_flags
from tests.support.command_line import fails, ok

CONF, SCP, LABELS, UNITS = "conf/ctc_config.yaml", "data/dev/fbank.scp", "data/dev/phn_text", "data/units"
UNTIDY = {
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "no last newline": lambda text: text.replace(" ", "  ").rstrip().encode(),
}


def assert_same_export(first, second):
    assert tree(f"{first}/batches") == tree(f"{second}/batches")
    for key in ("batches", "vocabulary", "settings"):
        assert manifest(first)[key] == manifest(second)[key]


@pytest.mark.parametrize("untidy", UNTIDY.values(), ids=UNTIDY)
def test_untidy_files_read_as_clean_ones(features, untidy):
    ok(*features, "--output", "clean")
    for path in map(Path, (CONF, SCP, LABELS, UNITS)):
        path.write_bytes(untidy(path.read_text()))
    ok(*features, "--output", "out")
    assert_same_export("out", "clean")


def test_tabs_may_part_the_fields_of_a_table_but_not_of_the_config(features):
    ok(*features, "--output", "clean")
    for path in (SCP, LABELS):
        Path(path).write_text(Path(path).read_text().replace(" ", "\t"))
    ok(*features, "--output", "out")
    assert_same_export("out", "clean")
    edit(CONF, "left_ctx: ", "left_ctx:\t")
    assert "line 4: it has a tab" in fails(2, *features, "--output", "other")


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        ("a\nb\n".encode("utf-16"), "line 1: the text is not UTF-8"),
        ("a\nb\n".encode("utf-16-le"), "line 1: '.x00' is not text"),
        (b"\xef\xbb\xbfa\r\n\xe9\r\n", "line 2: the text is not UTF-8"),
        (b"a\nb\n\x1a", "line 3: '.x1a' is not text"),
    ],
)
def test_table_that_is_not_utf8_text_is_refused_with_its_line(raw, cause):
    with pytest.raises(InputError, match=f"units, {cause}"):
        parse_vocabulary(raw, "units")


def test_settings_may_be_quoted_or_in_another_case():
    typed = make_features.CONFIG.replace("right_ctx: 2", "Right_Ctx: '2'").replace("frame: 2", "frame: 2.0")
    found, clean = (dict(parse_config(text.encode(), "a")) for text in (f"{typed}mel: 'False'", make_features.CONFIG))
    assert found == clean | {"mel": "False"}


def test_every_problem_of_a_config_is_reported_at_once(features):
    edit(CONF, "left_ctx: 0", "feature_type: waveform")
    edit(CONF, "right_ctx: 2", "right_ctx: true")
    edit(CONF, "n_downsample: 2", "n_downsample: 0")
    message = fails(2, *features, "--output", "out")
    for part in ("waveform is unsupported", "no `left_ctx`", "line 5: `right_ctx`", "line 7: `n_downsample`"):
        assert part in message


@pytest.mark.parametrize(
    ("path", "old", "new", "cause"),
    [
        (SCP, "utt0001", "utt0000", "line 2: utterance utt0000 is on line 1 already"),
        (SCP, " data/dev/fbank.ark:8", "", "utt0000 has no location"),
        (SCP, "ark:8", "ark:8[3:1]", "range 3:1"),
        (SCP, "ark:8", "ark:8[0:1,0:1,0:1]", "not rows and columns"),
        (SCP, "ark:8", "ark", "an archive needs an offset"),
        (SCP, "ark:8", "ark:9", "the offset does not fit"),
        (SCP, "data/dev/fbank.ark:8", "| touch ran", "never runs a command"),
        (SCP, "data/dev/fbank.ark:8", "touch ran |[0:1]", "never runs a command"),
        (CONF, "data/units", "touch ran |", "never runs a command"),
        (LABELS, "utt0001", "utt0000 z\nutt0001", "line 2: utterance utt0000 has another label"),
        (CONF, "right_ctx: 2", "right_ctx: -1", "greater than or equal to 0"),
    ],
)
def test_a_bad_line_is_named(features, path, old, new, cause):
    edit(path, old, new)
    assert cause in fails(2, *features, "--output", "out")
    assert not Path("ran").exists()


def test_an_empty_scp_is_an_error(features):
    Path(SCP).write_text("\n")
    assert "would be empty" in fails(2, *features, "--output", "out")


@pytest.mark.parametrize("flag", [("--batchsize", 0), ("--pad-frames", -1), ("--remainder", "all")])
def test_impossible_flags_are_refused(features, flag):
    assert flag[0] in fails(2, *with_flags(features, *flag, "--output", "out"))


def test_a_batch_over_the_limit_is_refused(features):
    huge = ["--remainder", "pad", "--batchsize", 10**6, "--pad-frames", 10**6]
    assert "limit" in fails(2, *with_flags(features, *huge, "--output", "out"))


def test_odd_values_and_ranges_are_exported_with_a_warning(features):
    with open("data/dev/fbank.ark", "r+b") as archive:
        archive.seek(8 + 15)
        archive.write(np.float32("nan").tobytes())
    ok(*features, "--output", "whole")
    edit(SCP, "ark:8", f"ark:8[0:{manifest('whole')['batches'][0]['raw_frames'][0]}]")
    non_finite, cut = ok(*features, "--output", "out")["warnings"]
    assert "Non-finite" in non_finite and "utt0000" in non_finite and "cut to fit, in utt0000" in cut
    assert np.isnan(np.fromfile("out/batches/inputs_1.bin", "<f4")[0])
    assert_same_export("out", "whole")


def test_a_missing_file_says_where_it_was_looked_for(features, tmp_path):
    Path("recipe").mkdir()
    shutil.move("data", "recipe")
    message = fails(2, *features, "--output", "out")
    assert f"{tmp_path}/data/units does not exist" in message and "--root" in message
    Path("recipe/data/dev/fbank.ark").unlink()
    message = fails(2, *features, "--root", "recipe", "--output", "out")
    assert "utt0000" in message and f"{tmp_path}/recipe/data/dev/fbank.ark does not exist" in message


def test_the_config_is_looked_for_in_the_root_too():
    make_features.write("recipe", frames=12)
    args = ["export", "features", "--batchsize", 5, "--root", "recipe", "--output", "out", "--conf"]
    assert ok(*args, CONF)["status"] == "written"
    message = fails(2, *args, "conf/other.yaml")
    assert "working folder" in message and "recipe/conf/other.yaml does not exist" in message


def test_each_utterance_may_have_a_file_of_its_own(features):
    for number in range(150):
        Path(f"data/{number} .mat").write_text(f"[ {number} ]")
    Path(SCP).write_text("".join(f"u{number} data/{number % 150} .mat\n" for number in range(300)))
    Path(LABELS).write_text("".join(f"u{number}\n" for number in range(300)))
    ok(*with_flags(features, "--batchsize", 300, "--output", "out"))
    assert np.fromfile("out/batches/inputs_1.bin", "<f4")[::30].tolist() == [*range(150)] * 2


def test_a_config_picked_from_a_folder_finds_its_recipe_there():
    make_features.write("bundle/artifacts/recipe", frames=12)
    export_features("bundle", file="ctc_config.yaml", batchsize=5, output="out")
    assert all("/bundle/artifacts/recipe/" in origin["uri"] for origin in manifest()["inputs"])


@pytest.mark.parametrize(("path", "old"), [(CONF, "data/units"), (SCP, "data/dev/fbank.ark")])
def test_a_recipe_cannot_lead_out_of_the_allowed_places(features, tmp_path, path, old):
    conf = make_features.write("allowed")
    fenced = Store.at().within([str(tmp_path / "allowed")])
    run_feature_export(fenced, conf, None, Batching(5), Destination(folder=Path("first")), "allowed")
    for outside in (f"../{old}", str(tmp_path / old)):
        make_features.write("allowed")
        edit(f"allowed/{path}", old, outside)
        with pytest.raises(InputError, match="outside the places"):
            run_feature_export(fenced, conf, None, Batching(5), Destination(folder=Path("second")), "allowed")


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.integers(0, 150), st.text("[]:,|-09 \t\r\n\0{}&*!é\ufeff", max_size=6).map(str.encode) | st.binary(max_size=3)
)
def test_damaged_text_ends_in_our_error(position, patch):
    scp = b"a data/a.ark:9[2:6,0:1]\nb b.mat[:]\n"
    samples = {parse_config: make_features.CONFIG.encode(), parse_scp: scp, parse_labels: scp, parse_vocabulary: scp}
    for parse, sample in samples.items():
        cut = position % len(sample)
        with suppress(InputError):
            assert parse(sample[:cut] + patch + sample[cut + 1 :], "sample")
