"""A program written against release 1 keeps working: names, arguments, flags and JSON fields are only ever added."""

import pytest

from tests.release1 import surface
from tests.release1.conftest import frozen
from tests.support.command_line import cli

RELEASED = frozen("surface")


def positional(parameters):
    return [item["name"] for item in parameters if item["kind"] != "KEYWORD_ONLY"]


@pytest.mark.parametrize("name", RELEASED["python"])
def test_python_name_takes_the_arguments_that_it_took(name):
    before, now = RELEASED["python"][name], surface.python_api()[name]
    assert [item for item in before if item not in now] == []
    assert positional(now)[: len(positional(before))] == positional(before)
    assert [item for item in now if item not in before and item["default"] == "required"] == []


def test_every_command_and_step_takes_the_flags_that_it_took_and_requires_no_more():
    commands = surface.command_line()
    for name, before in RELEASED["command line"].items():
        now = commands[name]
        assert before.keys() <= now.keys(), name
        assert [flag for flag, need in now.items() if need == "required" and before.get(flag) != need] == [], name


def test_every_reply_has_the_json_fields_that_it_had(released):
    assert list(RELEASED["json"]) == surface.COMMANDS
    for line, fields in RELEASED["json"].items():
        assert set(fields) - surface.json_fields(cli(*line.split(), "--json").json) == set(), line
