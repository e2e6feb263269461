"""What the reader accepts, refuses and leaves to others."""

import os
import pickle
from collections import OrderedDict
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import modelops
from modelops.base.errors import CheckError, InputError
from modelops.checkpoint.reading import Reading
from modelops.engine.ledger import Contents
from modelops.engine.plan import make_plan
from modelops.engine.runner import apply_plan
from modelops.jobs.plugins.installed import catalogue
from modelops.records.manifest import Manifest
from modelops.tensors.streams import MemorySource
from tests.families.stylegan.pickles import Call, convert, load, named_class, save, tiny
from tests.support.cases import case
from tests.support.checkpoints import index
from tests.support.command_line import fails, ok

FUZZ = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


def read(content):
    return index(MemorySource("input.pkl", content), False)[0]


def digest_of(path):
    return Manifest.of(Contents.of(read(Path(path).read_bytes()))).digest


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("tf_ada_options", "9c5827d1c155f739e1f4f721531843e82c23bbccda8d2896a438e97c13f8ffda"),
        ("pt_ada", "08adbb51b0655bea0133ca1cca0246a6aa13d0cd0fc1cb63d76e290c44afe74d"),
        ("pt_encoder", "35b5b504e19a6be98cc2e9e2b462f546ac01f2d133a8b4ea5b9a993777812b87"),
    ],
)
def test_imported_versions_keep_their_digests(name, digest):
    assert digest_of(case("stylegan", name) / "input.pkl") == digest


def test_the_pickle_protocol_makes_no_difference():
    assert len({digest_of(save(tiny(), protocol=protocol)) for protocol in (2, 3, 4, 5)}) == 1


def test_embedded_source_is_neither_run_nor_copied():
    source = "open('sentinel', 'w')  # EMBEDDED"
    networks, snapshot = tiny(), load("pt_encoder")
    networks[0].build_module_src = snapshot["E"].meta["module_src"] = source
    for top in (networks, snapshot):
        convert(save(top), "--samples", 1)
        assert b"EMBEDDED" not in Path("converted.pt").read_bytes()
    assert not Path("sentinel").exists()


def in_options(call):
    networks = tiny()
    networks[1].static_kwargs["truncation_psi"] = call
    return networks


def as_tf_source(call):
    networks = tiny()
    networks[2].components["mapping"].build_module_src = call
    return networks


def as_persistent_source(call):
    snapshot = load("pt_encoder")
    snapshot["E"].meta["module_src"] = call
    return snapshot


def as_attribute(call):
    snapshot = load("pt_encoder")
    snapshot["E"].state("head")["_hook"] = call
    return snapshot


def in_a_storage(call):
    bare = pickle.dumps(call, 2)
    legacy = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
    return as_attribute(Call(torch.storage._load_from_bytes, legacy + bare + pickle.dumps([], 2)))


@pytest.mark.parametrize("hide", [in_options, as_tf_source, as_persistent_source, as_attribute, in_a_storage])
def test_any_other_global_is_refused_by_name_wherever_it_is(hide):
    save(hide(Call(os.mkdir, "sentinel")))
    assert "posix.mkdir" in fails(2, "transform", "--model", "input.pkl", "--output", "out.pt")
    assert sorted(os.listdir()) == ["input.pkl"]


def test_calling_a_function_of_the_training_package_is_refused():
    save(as_attribute(Call(named_class("training.misc", "download"), "somewhere")))
    assert "training.misc.download" in fails(2, "transform", "--model", "input.pkl", "--dry-run")


def test_drop_unknown_leaves_a_forbidden_value_out_and_says_so():
    save(load("pt_encoder") | {"callback": Call(os.mkdir, "sentinel")})
    reply, found = convert("input.pkl", "--drop-unknown")
    assert "callback" not in found and not Path("sentinel").exists()
    assert "posix.mkdir" in reply["warnings"][0]


@pytest.mark.parametrize("hide", [as_tf_source, as_attribute])
def test_a_value_that_was_left_out_is_in_the_ledger_once_and_is_not_compared(hide):
    def count_dropped(value):
        reply, _ = convert(save(hide(value)), "--drop-unknown")
        return sum(row["count"] for row in reply["ledger"] if row["action"] == "dropped")

    assert count_dropped("known") + 1 == count_dropped(Call(named_class("made_up", "Hook")))
    assert ok("diff", "input.pkl", "input.pkl")["not_compared"] == ["made_up.Hook"]
    assert "may differ" in fails(3, "diff", "input.pkl", "input.pkl", "--check")


@pytest.mark.parametrize("name", ["tf_ada_options", "pt_ada", "pt_encoder"])
def test_an_ordinary_pickle_reports_nothing_that_would_change_a_jobs_key_or_stop_its_reuse(name):
    assert read((case("stylegan", name) / "input.pkl").read_bytes()).reading == Reading()


def test_a_forks_package_names_make_no_difference():
    original = case("stylegan", "pt_plain_classes") / "input.pkl"
    content = original.read_bytes()
    Path("fork.pkl").write_bytes(content.replace(b"training.networks_stylegan2", b"nsr.networks_stylegan2_fork"))
    assert Path("fork.pkl").read_bytes() != content
    assert convert("fork.pkl")[0]["digest"] == convert(original)[0]["digest"]


def test_a_snapshots_other_entries_come_along_in_types_that_load_safely():
    helper = named_class("training.helpers", "Schedule")()
    helper.steps = 3
    snapshot = load("pt_encoder") | {"progress": {"kimg": torch.tensor(25), "fid": np.float64(3.5)}, "plan": helper}
    snapshot["E"].state()["_init_args"] = (16, np.array([1, 2, 1]))
    snapshot["E"].state()["_init_kwargs"].update(norm=torch.nn.BatchNorm2d, data=PurePosixPath("faces.zip"))
    reply, found = convert(save(snapshot))
    assert found["progress"] == {"kimg": 25, "fid": 3.5}
    assert found["init_args"] == {"E": (16, [1, 2, 1])}
    assert found["init_kwargs"]["E"]["norm"] == "torch.nn.modules.batchnorm.BatchNorm2d"
    assert "faces.zip" in found["init_kwargs"]["E"]["data"]
    assert "only as text" in reply["warnings"][0] and "Schedule" in reply["warnings"][0]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: load("pt_encoder")["E"], "single network"),
        (lambda: {"encoder": load("pt_encoder")["E"]}, "entries encoder"),
        (lambda: load("pt_encoder") | {"modules": 1}, "needs for itself"),
        (lambda: {"Gs": tiny()[2]}, "not as the tuple"),
    ],
)
def test_stylegans_classes_in_another_arrangement_are_refused(make, reason):
    assert reason in fails(2, "inspect", save(make()))


@pytest.mark.parametrize(
    "top", [{"G": torch.nn.Linear(2, 2), "D": torch.nn.Linear(2, 1)}, OrderedDict(G_ema=np.ones(2)), (1, 2, 3)]
)
def test_other_pickles_are_left_to_the_ordinary_reader(top):
    found = ok("inspect", save(top))
    assert (found["layout"], found["container"]) == ("unknown", "pickle")


def test_a_variable_may_be_named_like_another_ones_scope():
    networks = tiny()
    networks[1].variables += [("Output/weight/u", np.ones(1, "f4")), ("4x4", np.ones(1, "f4"))]
    inspection = modelops.inspect(save(networks))
    assert sum(tensor.path.startswith("D/") for tensor in inspection.tensors) == len(networks[1].variables)
    assert inspection.details["cannot be converted"]


def converts_or_is_refused(content):
    try:
        checkpoint = read(content)
        assert not [note for note in checkpoint.findings if "The test for layout" in note.text]
        if checkpoint.layout.describe:
            checkpoint.layout.describe(checkpoint)
        plan = make_plan(catalogue(), "it", checkpoint.layout.name, None, (), {"force_fp16": True})
        Manifest.of(apply_plan(catalogue(), "it", checkpoint, plan).after)
    except (InputError, CheckError):
        pass


@cache
def whole(kind):
    return Path(save(tiny() if kind == "tf" else {"D": load("pt_ada")["D"]})).read_bytes()


@pytest.mark.parametrize("kind", ["tf", "snapshot"])
@settings(FUZZ, max_examples=60)
@given(st.randoms(use_true_random=True))
def test_damaged_bytes_end_in_one_of_our_errors(kind, random):
    content = bytearray(whole(kind))
    for _ in range(random.randint(1, 3)):
        content[random.randrange(len(content))] = random.randrange(256)
    converts_or_is_refused(bytes(content))


ODD = [None, True, 0, -1, 3, 1 << 70, 0.5, float("nan"), "", "x", b"x", [], [0, 0], [[1], [1, 2]], {}, {1: 2}, {1}]
ODD += [np.float32(2), np.ones((2, 2)), np.ones(0), np.array(["x"]), torch.ones(3), 1j]


def places(node):
    """Each container within a pickle's objects, with each of its keys."""
    node = vars(node) if hasattr(node, "__dict__") and not isinstance(node, dict | torch.Tensor) else node
    if isinstance(node, dict | list | tuple):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            if not isinstance(node, tuple) and "hook" not in str(key):
                yield node, key
            yield from places(item)


@pytest.mark.parametrize("kind", ["tf", "G", "D"])
@settings(FUZZ, max_examples=20)
@given(st.randoms(use_true_random=True))
def test_odd_values_end_in_one_of_our_errors(kind, random):
    top = tiny() if kind == "tf" else {kind: load("pt_ada")[kind]}
    by_key = {}
    for node, key in places(top):
        by_key.setdefault(key if isinstance(key, str) else 0, []).append((node, key))
    by_key.pop("meta", None)  # not part of the pickle
    node, key = random.choice(random.choice(list(by_key.values())))
    node[key] = random.choice(ODD)
    if random.random() < 0.15:
        del node[key]
    converts_or_is_refused(Path(save(top)).read_bytes())
