"""Text that nests too deeply, or holds a huge number, is refused wherever it is read."""

from pathlib import Path

import pytest
import torch

from modelops import InputError
from modelops.base.bounds import load_json
from modelops.families.diffsinger.sidecars import read_names
from modelops.families.jasper.manifests import parse_manifest
from modelops.families.jasper.v1_config import read_toml
from modelops.formats.containers.mlmodel import parse_mlmodel
from tests.families.diffsinger.singers import refusal, release
from tests.support.command_line import fails

HUGE = "9" * 5000
READERS = {
    "json": lambda value: load_json(f'{{"a": {value}}}', "config.json"),
    "yaml": lambda value: parse_mlmodel(f"a: {value}".encode()),
    "toml": lambda value: read_toml(f"a = {value}".encode(), "jasper.toml"),
    "map": lambda value: read_names({"spk_map.json": f'{{"a": {value}}}'.encode()}, 1),
    "manifest": lambda value: parse_manifest(f'{{"a": {value}}}'.encode(), Path("dev.json")),
}


def nested(depth):
    return "[" * depth + "1" + "]" * depth


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("value", "limit"),
    [
        (nested(101), "100 levels"),
        (nested(600), "100 levels"),
        (nested(5000), "100 levels"),
        ("9" * 301, "300 digits"),
        (HUGE, "300 digits"),
    ],
    ids=["101 deep", "600 deep", "5000 deep", "301 digits", "5000 digits"],
)
def test_every_reader_names_the_limit(reader, value, limit):
    with pytest.raises(InputError, match=limit):
        READERS[reader](value)


@pytest.mark.parametrize("reader", ["json", "yaml", "toml"])
def test_values_at_the_limits_are_read(reader):
    assert READERS[reader]("9" * 300)["a"] == 10**300 - 1
    assert str(READERS[reader](nested(99))["a"]) == nested(99)


@pytest.mark.parametrize("reader", ["yaml", "toml"])
def test_a_hexadecimal_number_has_the_same_limit(reader):
    with pytest.raises(InputError, match="300 digits"):
        READERS[reader]("0x" + "f" * 290)


def test_deep_tables_of_toml_are_refused():
    with pytest.raises(InputError, match="100 levels"):
        read_toml(("[" + "a." * 600 + "a]").encode(), "jasper.toml")


@pytest.mark.parametrize("number", [HUGE, "9" * 25, "2147483648"], ids=len)
@pytest.mark.parametrize("form", ["net@v{}", "models:/net/{}", "models:/net@v{}"])
def test_a_version_number_that_mlflow_cannot_hold_is_refused(form, number):
    assert "no version has the number" in fails(2, "inspect", form.format(number))


@pytest.mark.parametrize("number", [HUGE, "9" * 400], ids=len)
def test_a_huge_number_is_refused_in_a_flag_and_in_a_recipe(number):
    assert "--seed" in refusal(2, release(), "--drop", "1", "--seed", number)
    Path("r.yaml").write_text(f"steps:\n  - {{step: spk-embed, with: {{drop: 1, seed: {number}}}}}")
    assert "r.yaml, line 2 has a number of more than 300 digits" in refusal(2, release(), "--recipe", "r.yaml")


@pytest.mark.parametrize(
    ("value", "limit"), [(nested(600), "100 levels"), (f"[{HUGE}]", "300 digits")], ids=["deep", "long"]
)
def test_json_in_a_flag_has_the_same_limits(value, limit):
    torch.save({"a": torch.ones(1)}, "in.pt")
    assert limit in fails(
        2, "transform", "--model", "in.pt", "--apply", "drop-keys", "--pattern", value, "--output", "o.pt"
    )


def test_a_run_id_that_mlflow_would_reject_is_refused():
    assert "is not a run's id" in fails(2, "inspect", f"runs:/{HUGE}/model")


@pytest.mark.parametrize(("value", "limit"), [(nested(600), "100 levels"), (HUGE, "300 digits")], ids=["deep", "long"])
def test_a_model_folders_config_has_the_same_limits(value, limit):
    Path("model").mkdir()
    torch.save({"a": torch.ones(1)}, "model/pytorch_model.bin")
    Path("model/config.json").write_text(f'{{"model_type": "bert", "a": {value}}}')
    assert limit in fails(2, "transform", "--model", "model", "--apply", "cast", "--dtype", "float16", "--output", "o")
