"""The short cut past pydantic gives what typer gives."""

import pytest
import typer
from typer.core import TyperCommand

from modelops.cli import export
from tests.support.command_line import cli

COMMANDS = typer.main.get_command(export.app).commands
REQUIRED = {"features": ["--conf", "c.yaml", "--batchsize", "16"], "poses": ["outputs.pt"]}
NUMBERS = ["0", "7", "007", "+7", "-7", " 7", "7\n", "1_000", "7.0", "7.", ".5", "0.1", "1e3", "9" * 18, "9" * 5000]
TEXTS = ["", "keep", "KEEP", "kee", "nan", "inf", "True", "\u0667", "\u00b2", "a b", "\udcff.yaml", "--force"]


def read(command, args):
    try:
        context = command.make_context(command.name, list(args))
    except typer.TyperException as error:
        return error.format_message()
    return {name: repr(value) for name, value in context.params.items()}, context.args


def lines(name):
    required = REQUIRED[name]
    yield from (required[:count] for count in range(len(required) + 1))
    yield from ([*required, *more] for more in (["extra"], ["--wat"], ["--", "--force"], required))
    for flag in (flag for param in COMMANDS[name].params for flag in param.opts if flag.startswith("--")):
        yield [*required, flag]
        for text in NUMBERS + TEXTS:
            yield [*required, flag, text]
            yield [f"{flag}={text}", *required]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_line_gives_the_values_or_the_error_that_typer_gives(name, monkeypatch):
    command = COMMANDS[name]
    ours = {tuple(line): read(command, line) for line in lines(name)}
    monkeypatch.setattr(type(command), "parse_args", TyperCommand.parse_args)
    assert ours == {line: read(command, line) for line in ours}
    assert {type(outcome) for outcome in ours.values()} == {tuple, str}


@pytest.mark.parametrize("name", COMMANDS)
def test_no_option_has_what_the_short_cut_would_skip(name):
    assert [param.name for param in COMMANDS[name].params if param.callback or param.envvar] == []


@pytest.mark.parametrize("flag", ["--help", "-h"])
@pytest.mark.parametrize("words", [[], ["export"], ["export", "poses"], ["export", "poses", "outputs.pt"]])
def test_help_is_shown_even_for_a_line_that_could_run(words, flag):
    ran = cli(*words, flag)
    assert ran.code == 0 and ran.stdout.startswith(" ".join(["Usage: modelops", *words[:2]]))
