import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from modelops.jobs.plugins.installed import catalogue
from modelops.testing import check_step
from tests.formats.containers.models import save
from tests.support.cases import ROOT
from tests.support.command_line import cli, fails, in_new_process, ok

IMPORTS = "from modelops import *\nANY = dict(revision=1, effects=Effects(changes='*'))\n"
HALVE = """
@step("halve", **ANY)
def halve(checkpoint):
    return checkpoint.map_tensors(lambda path, tensor: tensor.map(lambda values: values / 2))
"""
TO_FILE = ("transform", "--model", "in.pt", "--output", "out.pt", "--overwrite")


@pytest.fixture(scope="module")
def example_site(tmp_path_factory):
    """The example, built and installed by pip into a folder of its own."""
    site = tmp_path_factory.mktemp("site")
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check")
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", site, ROOT / "examples" / "plugin"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return site


@pytest.fixture
def use_site(monkeypatch):
    def use(folder):
        monkeypatch.syspath_prepend(folder)
        catalogue.cache_clear()

    yield use
    catalogue.cache_clear()
    for name in [name for name in sys.modules if name.startswith(("plugin_", "modelops_prune"))]:
        del sys.modules[name]


@pytest.fixture
def install(use_site, tmp_path):
    """Make each keyword a plug-in with that source, as pip would leave it."""

    def install(**sources):
        (info := tmp_path / "site" / "mine-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
        points = "".join(f"{name} = plugin_{name}\n" for name in sources)
        (info / "entry_points.txt").write_text(f"[modelops.plugins]\n{points}")
        for name, source in sources.items():
            (info.parent / f"plugin_{name}.py").write_text(IMPORTS + source)
        torch.save({"w": torch.ones(2)}, "in.pt")
        use_site(info.parent)

    return install


@pytest.mark.slow
def test_the_installed_example_is_found_by_a_new_process(example_site):
    ran = in_new_process("steps", "prune", env={"PYTHONPATH": str(example_site)})
    assert "--share" in ran.stdout and "share of each row" in ran.stdout and not ran.stderr


def test_the_example_gets_flags_dry_run_ledger_and_lineage(example_site, use_site, store):
    use_site(example_site)
    before = save("llama").model.layers[0].mlp.up_proj.weight.detach()
    assert ok("import", "model", "--name", "net")["layout"] == "text:decoder"
    prune = ("transform", "--model", "net@v1", "--apply", "prune", "--share", "0.5")
    planned = ok(*prune, "--dry-run")
    assert (planned["status"], planned["metrics"]["tensors.changed"], store.versions("net")) == ("planned", 14, [1])

    assert ok(*prune)["metrics"].items() >= {"tensors.changed": 14, "pruned.matrices": 14}.items()
    assert store.client.get_model_version("net", "2").tags["modelops.parent"] == "net@v1"
    ok("pull", "net@v2", "--output", "out")
    after = hf.AutoModelForCausalLM.from_pretrained("out").model.layers[0].mlp.up_proj.weight
    assert torch.equal(after, before * (before.abs() > before.abs().median(1, keepdim=True).values))
    tied = {"model.embed_tokens.weight": before + 1, "a_proj.weight": before, "b_proj.weight": before}
    result = check_step("prune", tied, share=0.5).tree
    assert result["a_proj.weight"].data is result["b_proj.weight"].data


def test_a_whole_family_needs_only_public_names(install):
    install(
        toy="""
import numpy
OLD = Layout("toy:v1", lambda checkpoint: checkpoint.get("w") is not None, sidecars=("*.txt",))
NEW = Layout(
    "toy:v2",
    lambda checkpoint: checkpoint.get("weight") is not None,
    check=lambda checkpoint: [Check.of("it is a toy", []), Note("Hello.")],
    describe=lambda checkpoint: {"size": checkpoint.get("weight").numel},
)

def read(file, drop_unknown):
    if bytes(file.read(0, 3)) == b"TOY":
        return Checkpoint({"w": Tensor.from_numpy(numpy.frombuffer(file.read(3, file.size - 3), "u1"))})

def write(checkpoint, sink):
    sink.write(b"TOY" + checkpoint.get("weight").numpy().tobytes())
    return []

READER, WRITER = Reader("toy", read), Writer("toy", ".toy", write)

@step("toy-upgrade", revision=1, effects=Effects(renames="w"), accepts="toy:v1", to="toy:v2")
def upgrade(checkpoint):
    return checkpoint.with_tree(rename_keys(checkpoint.tree, lambda key: "weight"))
"""
    )
    Path("in.pt").write_bytes(b"TOY123")
    assert ok(*TO_FILE)["notes"] == ["Hello."]
    assert ok("inspect", "out.pt")["details"] == {"size": 3}
    assert Path(ok("pull", "out.pt", "--output", "back", "--as", "toy")["checkpoint"]).read_bytes() == b"TOY123"


BROKEN = {
    "ModuleNotFoundError": "import no_such_module",
    "SyntaxError": "def (",
    "SystemExit": "raise SystemExit(1)",
    "has no steps": "print('chatter')",
    "step 'cast', but that name is taken": HALVE.replace('"halve"', '"cast"'),
    "step 'odd', but its effects": "odd = step('odd', revision=1, effects=None)(lambda checkpoint: checkpoint)",
    "layout 'unknown', but": "L = Layout('unknown', bool)",
    "step 'odd', but its parameters cannot be flags": """
class Odd(Params):
    kind: type(len)
    model_config = {"arbitrary_types_allowed": True}

@step("odd", **ANY)
def odd(checkpoint, params: Odd): ...
""",
}


@pytest.mark.parametrize(("problem", "source"), BROKEN.items(), ids=range(len(BROKEN)))
def test_a_broken_plug_in_is_named_and_stops_nothing_else(install, problem, source):
    install(bad=source, good=HALVE)
    listing = ok("steps")
    assert {"halve", "cast"} <= {step["name"] for step in listing["steps"]}
    (warning,) = listing["warnings"]
    assert "plug-in 'bad'" in warning and problem in warning
    assert ok(*TO_FILE, "--apply", "halve", "--apply", "cast", "--dtype", "float16")["status"] == "written"
    assert torch.load("out.pt")["w"].equal(torch.full((2,), 0.5).half())
    assert "plug-in 'bad'" in fails(2, *TO_FILE, "--apply", "missing")


@pytest.mark.parametrize("fault", [("return checkpoint", "return {}[0] + checkpoint"), ("values / 2", "{}[0]")])
def test_a_step_that_raises_is_named_and_writes_nothing(install, fault):
    install(bad=HALVE.replace(*fault))
    assert "the step halve failed: KeyError" in fails(1, *TO_FILE, "--apply", "halve")
    assert not Path("out.pt").exists()


def test_a_layout_or_reader_that_raises_only_warns(install):
    install(bad="L, R = Layout('bad:one', lambda checkpoint: 1 / 0), Reader('bad', lambda *_: 1 / 0)")
    Path("in.pkl").write_bytes(pickle.dumps({"epoch": 1}))
    reader, layout = ok("inspect", "in.pkl")["warnings"]
    assert "reader 'bad' failed" in reader and "bad:one failed" in layout


def test_a_parameter_named_like_one_of_transforms_flags_is_offered_through_set(install):
    install(
        mine="""
class Tag(Params):
    name: str

@step("tag", revision=1, effects=Effects(adds="tag"))
def tag(checkpoint, params: Tag):
    return checkpoint.with_entries({"tag": params.name})
"""
    )
    assert "--set tag.name=VALUE" in cli("steps", "tag").stdout
    ok(*TO_FILE, "--apply", "tag", "--set", "tag.name=x")
    assert torch.load("out.pt")["tag"] == "x"


FORMATS = """
import numpy as np

def write(checkpoint, sink):
    sink.write(b"MINE" + checkpoint.tree["w"].numpy().tobytes())
    return []

def read(file, drop_unknown):
    raw = bytes(file.read(0, file.size))
    if raw.startswith(b"MINE") and len(raw) % 4:
        raise InputError("it is cut short.")
    return Checkpoint({"values": Tensor.from_numpy(np.frombuffer(raw[4:], "f4"))}) if raw.startswith(b"MINE") else None

READER, WRITER = Reader("mine", read), Writer("mine", ".mine", write)
SHORT = Writer("short", ".mine", lambda checkpoint, sink: sink.write(b"MINE1") or [])
OPAQUE = Writer("opaque", ".bin", lambda checkpoint, sink: sink.write(b"nobody reads this") or [])
"""


def test_a_plugins_format_is_read_back_if_it_has_a_reader_and_otherwise_said_not_to_be(install, store):
    install(formats=FORMATS)
    written = ok(*TO_FILE, "--as", "mine")
    assert written["digest"] == ok("import", "out.pt", "--name", "net")["digest"]
    assert [(row["action"], row["origin"], row["path"]) for row in written["ledger"]] == [("renamed", "w", "values")]
    assert "cut short" in fails(3, *TO_FILE, "--as", "short")
    outcomes = {check["name"]: check["outcome"] for check in ok(*TO_FILE, "--as", "opaque")["checks"]}
    assert outcomes["the written file reads back"] == "not run"


SETS = """
import atexit, pathlib
atexit.register(pathlib.Path("ended").touch)

class Names(Params):
    names: set[str]
    groups: dict[str, list[frozenset[str]]] = {"all": [frozenset("abcdefgh")]}

@step("pick", **ANY)
def pick(checkpoint, params: Names):
    return checkpoint.map_tensors(lambda path, tensor: tensor.map(lambda values: values / 2))
"""


@pytest.mark.slow
def test_a_set_is_recorded_in_one_order_by_every_process_and_exit_handlers_run(install):
    install(sets=SETS)
    command = (*TO_FILE, "--apply", "pick", "--names", *"hgfedcba", "--json")
    for seed in "12":
        ran = in_new_process(*command, env={"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": seed})
        assert ran.json["steps"][0]["params"] == {"names": [*"abcdefgh"], "groups": {"all": [[*"abcdefgh"]]}}
    assert Path("ended").exists()
