"""Text pasted from a web page or a word processor has spaces and quotes that only look plain."""

import shlex
from pathlib import Path

import pytest
import torch

from modelops import InputError
from modelops.base.yaml_text import load_yaml
from modelops.families.diffsinger.sidecars import read_names
from modelops.families.jasper.manifests import parse_manifest
from modelops.families.jasper.v1_config import read_toml
from tests.support.command_line import fails


def manifest(raw):
    return parse_manifest(raw, Path("dev.jsonl"))


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (lambda raw: load_yaml(raw, "a.yaml"), "a: 1\nb:\u00a02\nc: 3", "a.yaml, line 3"),
        (lambda raw: read_toml(raw, "a.toml"), "a = 1\nb = \u201cx\u201d", "line 2, column 5"),
        (lambda raw: read_names({"spk_map.json": raw}, 2), '{"a":\u00a00}', "at '\\xa0'"),
        (manifest, '{"text": "it\u2019s",\n"audio_filepath":\u00a0"a.wav"}', "line 2"),
    ],
)
def test_a_character_that_stops_a_file_from_parsing_is_refused_with_its_place(read, text, cause):
    with pytest.raises(InputError) as caught:
        read(text.encode())
    assert cause in caught.value.message


def test_such_characters_are_kept_within_values():
    assert load_yaml("a: x\u00a0\u201cy\u201d".encode(), "a.yaml") == {"a": "x\u00a0\u201cy\u201d"}


def test_a_suggested_command_survives_the_shell():
    name = "my model's $(copy).pt"
    torch.save({"w": torch.ones(2)}, name)
    hint = fails(2, "transform", "--model", name, "--to", "v2")
    assert shlex.split(hint.split("`")[1]) == ["modelops", "inspect", name]
