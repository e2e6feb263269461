"""The guide is true: typed in order in one folder, its commands print what it shows.

In shown output, `...` stands for any text within a line, and a line of only `...` for any number of lines. A command
must succeed unless `$ echo $?` follows it. A block of code whose first line is `# PATH` is an excerpt of that file.
"""

import io
import re
import runpy
import shlex
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from modelops.cli.main import run
from tests.support.cases import ROOT

GUIDE = ROOT / "docs" / "guide"
PAGES = [GUIDE / name for name in re.findall(r"^\d+\. \[.*?\]\((.*?)\)", (GUIDE / "README.md").read_text(), re.M)]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
EXAMPLE = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)(?:\$ echo \$\?\n(\d+)\n)?", re.M)
SERVERS = ("modelops ui", "modelops hooks serve", "modelops hooks install", "export ")
"""These start servers or need them. tests/test_docs.py runs examples/hooks/run.sh, which has them."""


@dataclass(frozen=True)
class Example:
    command: str
    output: str
    code: int


def blocks(page):
    return BLOCK.findall(page.read_text())


def examples(page):
    for language, text in blocks(page):
        for command, output, code in EXAMPLE.findall(text) if language == "console" else ():
            yield Example(re.sub(r" *\\\n *", " ", command), output, int(code or 0))


def type_in(command):
    """Run a command in this process, with stdout and stderr in one stream, as on a terminal."""
    program, *words = shlex.split(command)
    screen, code = io.StringIO(), 0
    with redirect_stdout(screen), redirect_stderr(screen):
        if program == "modelops":
            code = run(words)
        elif program == "python":
            with mock.patch.object(sys, "argv", words):
                runpy.run_path(words[0], run_name="__main__")
        elif program == "ls":
            print(*sorted(path.name for path in Path(*words).iterdir()), sep="  ")
        else:
            assert program == "cat", f"The test cannot run {command}"
            print(Path(*words).read_text(), end="")
    return Example(command, screen.getvalue(), code)


def matches(shown, printed):
    """Spaces after `...` only keep a table's columns in line, so they count as part of it."""
    lines = (
        r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, re.split(r"\.\.\. *", line))) + r" *\n"
        for line in shown.splitlines()
    )
    return re.fullmatch("".join(lines), printed) is not None


@pytest.mark.slow
def test_commands_print_what_the_guide_shows(empty_database, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    shutil.copy(empty_database, "mlflow.db")
    Path("production").mkdir()
    shutil.copy(empty_database, "production/mlflow.db")
    shutil.copytree(ROOT / "examples", "examples")
    wrong = []
    for page in PAGES:
        for shown in examples(page):
            if shown.command.startswith(SERVERS):
                assert not shown.output, f"Nothing checks the output of {shown.command}"
                continue
            real = type_in(shown.command)
            said = f"{page.name}: $ {real.command}\n{real.output}"
            assert real.code == shown.code, said
            if not matches(shown.output, real.output):
                wrong.append(f"{said}but the guide shows\n{shown.output}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("a 1\nb\n", True),
        ("a ...\nb\n", True),
        ("...\nb\n", True),
        ("a 2\nb\n", False),
        ("a ...\n", False),
        ("", False),
    ],
)
def test_only_dots_may_differ_from_what_is_printed(shown, expected):
    assert matches(shown, "a 1\nb\n") == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_is_a_session_or_an_excerpt_of_an_example(page):
    for language, text in blocks(page):
        first, _, rest = text.partition("\n")
        if language == "console":
            assert first.startswith("$ ")
        else:
            assert first.startswith("# examples/") and rest in (ROOT / first.removeprefix("# ")).read_text()


def test_guide_lists_every_page_and_stays_short():
    files = set(GUIDE.glob("*.md"))
    assert files == {GUIDE / "README.md", *PAGES}
    assert sum(len(file.read_text().split()) for file in files) <= 6000
