"""Configs: v1's TOML as v2's YAML, and both as people write them."""

from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given

import modelops
from modelops.base.errors import InputError
from modelops.base.yaml_text import dump_yaml
from modelops.families.jasper.config import read_config
from modelops.families.jasper.settings import Setup
from modelops.families.jasper.v1_config import read_toml, translate
from tests.families.jasper.samples import TONES, config, converted, damaged, seeded, tones

TOML, YAML = ((TONES / name).read_text() for name in ("v1.toml", "v2.yaml"))
ODD_VALUES = [
    "-1",
    "0",
    "1e999",
    "inf",
    "nan",
    ".nan",
    "true",
    '"x"',
    "[]",
    "[[1]]",
    "{}",
    "null",
    "07:32:00",
    "9" * 400,
]

WITH_ANCHORS = """\
name: "Jasper"   # as in the original's own configs
labels: [" ", a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, "'"]
input_val:
  audio_dataset: &dataset
    sample_rate: &rate 16000
    trim_silence: true
  filterbank_features: &features
    {normalize: per_feature, sample_rate: *rate, window_size: 0.02, window_stride: 0.01, window: hann,
     n_filt: &mels 64, n_fft: 512, frame_splicing: &splicing 1, dither: 1e-5}
input_train:
  audio_dataset: {<<: *dataset, max_duration: 16.7}
  filterbank_features:
    <<: *features
    dither: 0.1
jasper:
  encoder:
    in_feats: *mels
    frame_splicing: *splicing
    activation: relu
    use_conv_masks: true
    blocks:
    - &plain {filters: 20, repeat: 1, kernel_size: [5], stride: [2], dilation: [1], dropout: 0.2, residual: false}
    - &dense {<<: *plain, repeat: 2, kernel_size: [3], stride: [1], residual: true, residual_dense: true}
    - {<<: *dense, repeat: 1}
    - {<<: *plain, kernel_size: [3], stride: [1], dilation: [2]}
    - {<<: *plain, filters: &width 32, kernel_size: [1], stride: [1]}
  decoder:
    in_feats: *width
"""


def written(*changes):
    """The YAML that the conversion writes for the changed TOML, and its warnings."""
    reply = converted(tones(), "--with", config(*changes))[0]
    return yaml.safe_load(Path("out.pt.sidecars/v1.yaml").read_text()), reply["warnings"]


def test_augmentation_settings_carry_over_to_training_only():
    masks = "\n".join(
        f"cutout_{key} = {value}"
        for key, value in {
            "x_regions": 2,
            "y_regions": 3,
            "x_width": 6,
            "y_width": 7,
            "rect_regions": 5,
            "rect_freq": 25,
            "rect_time": 60,
        }.items()
    )
    found, warnings = written(("speed_perturbation = false", f"speed_perturbation = true\n{masks}"))
    features = found["input_train"]["filterbank_features"]
    assert features["spec_augment"] == {
        "freq_masks": 2,
        "time_masks": 3,
        "min_freq": 6,
        "max_freq": 6,
        "min_time": 7,
        "max_time": 7,
    }
    assert features["cutout_augment"] == {"masks": 5, "min_freq": 25, "max_freq": 25, "min_time": 60, "max_time": 60}
    assert found["input_train"]["audio_dataset"]["ignore_offline_speed_perturbation"] is False
    assert found["input_val"] == yaml.safe_load(YAML)["input_val"]
    assert len(warnings) == 1 and "--dali_device none" in warnings[0]


def test_omitted_cutout_widths_take_v1s_defaults():
    regions = "speed_perturbation = false\ncutout_x_regions = 2\ncutout_y_regions = 1\ncutout_rect_regions = 3"
    features = written(("speed_perturbation = false", regions))[0]["input_train"]["filterbank_features"]
    sizes = ("min_freq", "max_freq", "min_time", "max_time")
    assert [features["spec_augment"][key] for key in sizes] == [10, 10, 10, 10]
    assert [features["cutout_augment"][key] for key in sizes] == [20, 20, 5, 5]


@pytest.mark.parametrize(
    ("source", "change", "text"),
    [
        ("v1.toml", ("convmask = true", "convmask = false"), "cannot train"),
        ("v1.toml", ("convmask = true", ""), "cannot train"),
        ("v2.yaml", ("use_conv_masks: true", "use_conv_masks: false"), "cannot train"),
        ("v2.yaml", ("speed_perturbation: true", "speed_perturbation: false"), "--dali_device none"),
    ],
)
def test_a_config_that_v2_cannot_train_with_is_warned_of(source, change, text):
    (warning,) = converted(tones(), "--with", config(change, source=source))[0]["warnings"]
    assert text in warning


@pytest.mark.parametrize(
    "change",
    [
        ("speed_perturbation = false", "speed_perturbation = false\ncutout_rect_regions = 0\ncutout_rect_time = 60"),
        ("kernel = [5]", "kernel = 5"),
        ('activation = "relu"', 'Activation\t=\t"ReLU"  # comment'),
        ("[[jasper]]", "  [[ Jasper ]]"),
    ],
)
def test_other_spellings_give_the_same_yaml(change):
    assert written(change) == (yaml.safe_load(YAML), [])


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (("max_duration = 8.0", "cutout_z = 1"), "no place for input.cutout_z"),
        (("pad_to = 16", 'pad_to = "max"'), "no place for input_eval.pad_to = 'max'"),
    ],
)
def test_what_does_not_carry_over_is_named(change, text):
    assert text in written(change)[1][0]


def test_settings_that_v1_ignored_do_not_take_effect():
    found, warnings = written(("silence = false", "silence = true"), ("transcripts = true", "transcripts = false"))
    assert found == yaml.safe_load(YAML) and "v1 ignored trim_silence" in warnings[1]


def test_a_yaml_config_of_the_users_own_is_not_replaced():
    converted(tones(), "--with", config(), "--with", config(source="v2.yaml"))
    assert sorted(path.name for path in Path("out.pt.sidecars").iterdir()) == ["v1.toml", "v2.yaml"]


def test_anchors_and_merges_are_followed():
    toml = TOML.replace("dither = 0.0", "dither = 0.00001")
    found = read_config({"real.yml": WITH_ANCHORS.encode(), "v1.toml": toml.encode()})
    assert found.architecture == read_config({"v2.yaml": YAML.encode()}).architecture
    assert found.features["dither"] == 1e-5


@pytest.mark.parametrize(("name", "text"), [("a.TOML", TOML), ("a.yaml", YAML)])
def test_a_config_saved_on_windows_reads_the_same_unless_it_is_not_utf8(name, text):
    assert read_config({name: text.replace("\n", "\r\n").encode("utf-8-sig")}) == read_config({name: text.encode()})
    with pytest.raises(InputError, match=f"{name}, line 1: the text is not UTF-8"):
        read_config({name: text.encode("utf-16")})


def test_other_files_in_a_folder_are_not_read_as_configs():
    assert read_config({"notes.yaml": "caf\xe9: [\n".encode("latin-1"), "pyproject.toml": b"[tool]"}) is None


def test_configs_that_disagree_are_refused():
    with pytest.raises(InputError, match="disagree about the masking"):
        read_config({"v1.toml": TOML.replace("convmask = true", "").encode(), "v2.yaml": YAML.encode()})


@pytest.mark.parametrize(
    ("source", "change", "cause"),
    [
        ("v1.toml", ("convmask = true", 'convmask = "false"'), "use_conv_masks: input should be a valid boolean"),
        ("v1.toml", ('"relu"', '"gelu"'), "activation: input should be 'relu', 'selu' or 'hardtanh'"),
        ("v1.toml", ("[labels]", "[alphabet]"), "it has no 'labels'"),
        ("v1.toml", ("dilation = [1]", "dilation = [2]"), "block 0 has both a stride and a dilation"),
        ("v1.toml", ("stride = [1]\ndilation = [1]", "stride = [2]"), "block 1 is residual, so it needs stride 1"),
        ("v1.toml", ("residual = false", "residual = true\nresidual_dense = true"), "block 0 is residual"),
        ("v2.yaml", ("decoder: {in_feats: 32", "decoder: {in_feats: 1024"), "the decoder's in_feats is not 32"),
        ("v2.yaml", ("n_filt: 64", "n_filt: 80"), "n_filt is 80, but the encoder's in_feats is 64"),
        ("v2.yaml", ("  encoder:", "\tencoder:"), "line 5: it has a tab"),
    ],
)
def test_a_config_that_v2_would_reject_or_misread_is_refused(source, change, cause):
    with pytest.raises(InputError, match=cause):
        modelops.transform(TONES / "input.pt", sidecars=[config(change, source=source)], output="out.pt")


def use(name, raw):
    if (found := read_config({name: raw})) is not None:
        assert len(found.architecture.shapes()) < 10_000
        Setup(None, {}, found, ()).settings()
    return found


@seeded
@given(damaged(TOML, ODD_VALUES))
def test_damaged_toml_is_refused_or_becomes_yaml_that_agrees_with_it(raw):
    with suppress(InputError):
        if (found := use("a.toml", raw)) is not None:
            again = use("a.yaml", dump_yaml(translate(read_toml(raw, "a.toml"), "a.toml")[0]))
            assert (again.architecture, again.labels) == (found.architecture, found.labels)


@seeded
@given(damaged(WITH_ANCHORS, [*ODD_VALUES, "*dense", "&mels [*mels]"]))
def test_damaged_yaml_ends_in_an_input_error(raw):
    with suppress(InputError):
        use("a.yaml", raw)
