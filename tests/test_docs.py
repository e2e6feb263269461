"""The manual is true: its commands run, and its links lead somewhere."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from modelops.registry.client import tags
from tests.support.cases import ROOT
from tests.support.command_line import cli, ok
from tests.support.hub import require_public_model

pytestmark = pytest.mark.slow

README = ROOT / "README.md"
GUIDE, REFERENCE = ROOT / "docs" / "guide", ROOT / "docs" / "reference"
PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```$", re.M | re.S)
COMMAND = re.compile(r"^.*<<'(\w+)'\n(?s:.*?)^\1$|^(?:.*\\\n)*.+$", re.M)
"""A line, with its here-document or its continuations. Commands share no shell, so `cd` and `export` do not last."""
PLAIN = re.compile(r"(?:modelops|python) (?:[^'\"|&;<>$*`\n]|'[^']*')+")


def run(*command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PATH": path})
    assert done.returncode == 0, f"{command[-1]}\n{done.stdout[-1000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def public_models(page):
    return re.findall(r"hf://([\w.-]+/[\w.-]+)", "".join(code for _, code in BLOCK.findall(page.read_text())))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.server] if public_models(page) else [])
        for page in PAGES
        if BLOCK.search(page.read_text()) and page.parent != GUIDE  # test_guide.py runs the guide
    ],
)
def test_every_block_of_a_page_runs_in_order(page, empty_database, monkeypatch, tmp_path):
    for repo in public_models(page):
        require_public_model(repo, monkeypatch, tmp_path / "huggingface")
    shutil.copy(empty_database, "mlflow.db")
    shutil.copytree(ROOT / "examples", "examples")
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            run(sys.executable, "-c", code)
        for command in COMMAND.finditer(code) if language == "sh" else ():
            run_shell_command(command[0].replace("\\\n", " "), monkeypatch)


def run_shell_command(command, monkeypatch):
    """Lines that need no shell run in this process, which has imported MLflow and torch already."""
    must_fail, command = command.startswith("! "), command.removeprefix("! ")
    program, *words = shlex.split(command, comments=True) if PLAIN.fullmatch(command) else ["bash"]
    if program == "modelops":
        ran = cli(*words)
        assert ran.code == (3 if must_fail else 0), f"{command}\n{ran.stderr}"
    elif program == "python" and words[0].startswith("examples/"):
        monkeypatch.setattr(sys, "argv", words)
        runpy.run_path(words[0], run_name="__main__")
    else:
        run("bash", "-e", "-o", "pipefail", "-c", command)


def test_demo_prints_what_the_readme_shows():
    output = run("sh", ROOT / "examples" / "demo.sh", "demo")
    shown = re.search(r"^```console\n(\$ modelops import .*?)^```$", README.read_text(), re.M | re.S)[1]
    assert "created: jasper@v1 (jasper:v1) -> jasper@v2 (jasper:v2)" in shown
    assert shown in output


def test_readme_rule_fuses_three_layers(store):
    Path("fuse.yaml").write_text(re.search(r"^```yaml\n(.*?)^```$", README.read_text(), re.M | re.S)[1])
    state = {f"blocks.0.{name}.weight": torch.rand(512, 3) for name in "qkv"}
    torch.save(state, "net.pt")
    ok("import", "net.pt", "--name", "net")
    ok(*re.search(r"^\$ modelops (.*fuse.yaml)$", README.read_text(), re.M)[1].split())
    ok("pull", "net@v2", "--output", "fused")
    assert torch.equal(torch.load("fused/net.pt")["blocks.0.qkv.weight"], torch.cat([*state.values()]))
    ok("transform", "--model", "net@v2", "--recipe", "fuse.yaml", "--reverse")
    ok("diff", "net@v1", "net@v3", "--check")


@pytest.mark.server
def test_hooks_example_sees_a_v2_appear():
    assert "jasper@v2" in run("sh", ROOT / "examples" / "hooks" / "run.sh", "example")


def test_links_lead_to_pages_and_headings_that_exist():
    broken = []
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append(f"{page.relative_to(ROOT)}: {target}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: str(page.relative_to(ROOT)))
def test_every_page_is_listed_in_its_index(page):
    index = README if page.name == "README.md" else page.parent / "README.md"
    assert f"]({page.relative_to(index.parent)})" in index.read_text()


def test_every_tag_is_described():
    described = (REFERENCE / "formats.md").read_text()
    names = [value for name, value in vars(tags).items() if name.isupper() and value.startswith("modelops.")]
    assert names and [name for name in names if f"`{name}{'' if name.endswith('.') else '`'}" not in described] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}
