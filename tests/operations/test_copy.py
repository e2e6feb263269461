"""A copy has its original's bytes and history, needs nothing of its source, and is never made of altered files."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch

import modelops
from modelops.jobs.check import transit
from tests.conftest import Registry, copy_store
from tests.release1.conftest import restore
from tests.support.cases import DATA
from tests.support.checkpoints import stored_file
from tests.support.command_line import cli, fails, ok

HALF = ("--apply", "cast", "--dtype", "float16")
ELSEWHERE = "in another registry"


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for step in (1, 2):
        torch.save({"a.weight": torch.full((2, 4), step / 2), "b.weight": torch.eye(2, 4)}, folder / f"step#{step}.pt")
    (folder / "notes.txt").write_text("trained on Monday")
    return folder


@pytest.fixture
def dev(store_after, inputs):
    """net@v1 and net@v2 are imports, net@v3 is their average, and net@v4 is that as safetensors."""
    store = store_after(
        ("import", inputs / "step#1.pt", "--name", "net", "--with", inputs / "notes.txt"),
        ("import", inputs / "step#2.pt", "--name", "net"),
        ("transform", "--model", "net@v1", "--apply", "average", "--other", "net@v2"),
        ("transform", "--model", "net@v3", *HALF, "--as", "safetensors", "--alias", "champion"),
    )
    return Registry(store.uri, "net")


@pytest.fixture(scope="session")
def _prod_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("prod")


@pytest.fixture
def prod(_prod_folder, empty_database):
    copy_store(empty_database.parent, _prod_folder)
    return Registry(f"sqlite:///{_prod_folder}/mlflow.db", "net")


def on(registry, *command):
    return ok(*command, "--tracking-uri", registry.uri)


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def flip(path, at=-1):
    raw = bytearray(path.read_bytes())
    raw[at] ^= 1
    path.write_bytes(raw)


def ancestors(registry, ref):
    return [(item["ref"], item["made_by"], item["flag"]) for item in on(registry, "lineage", ref)["ancestors"]]


@pytest.mark.parametrize("number", [1, 3, 4])
def test_copy_has_the_same_bytes_is_read_once_and_is_made_once(dev, prod, number, monkeypatch):
    original = contents(stored_file(dev, number, ""))
    with monkeypatch.context() as patch:
        patch.delattr(transit, "require_sound")
        made = modelops.copy(f"net@v{number}", to_uri=prod.uri)
    assert (made.status, made.ref) == ("created", "net@v1")
    assert contents(stored_file(prod, 1, "")) == original
    assert made.fingerprint == hashlib.sha256(original["manifest.json"]).hexdigest()
    verified = on(prod, "verify", "net@v1", "--expect", made.fingerprint.upper())
    assert (verified["fingerprint"], verified["digest"]) == (made.fingerprint, made.digest)
    again = ok("copy", f"net@v{number}", "--to-uri", prod.uri)
    assert (again["status"], again["version"], prod.versions()) == ("reused", 1, [1])


def test_another_fingerprint_exits_3(dev, prod, inputs):
    other = ok("verify", "net@v3")["fingerprint"]
    for expected in (other, ""):
        assert "not the expected version" in fails(3, "copy", "net@v4", "--to-uri", prod.uri, "--expect", expected)
        assert cli("verify", "net@v4", "--expect", expected).code == 3
    assert "no fingerprint" in cli("verify", inputs / "step#1.pt", "--expect", other).stdout
    assert prod.versions() == []


def test_fingerprint_catches_new_weights_whose_digest_tag_was_changed_to_match(dev):
    fingerprint = ok("verify", "net@v4")["fingerprint"]
    (weights,) = stored_file(dev, 4, "data").glob("*.safetensors")
    flip(weights)
    forged = ok("import", weights, "--name", "forged", "--with", weights.with_name("notes.txt"))
    dev.client.set_model_version_tag("net", "4", "modelops.digest", forged["digest"])
    assert cli("verify", "net@v4", "--expect", fingerprint).code == 3


def test_ancestors_are_in_another_registry_and_never_their_namesakes(dev, prod, inputs):
    for step in (1, 2):
        on(prod, "import", inputs / f"step#{step}.pt", "--name", "net")
    ok("copy", "net@v3", "--to-uri", prod.uri)
    on(prod, "transform", "--model", "net@v3", *HALF)
    assert ancestors(prod, "net@v4") == [
        ("net@v3", "copy", None),
        ("net@v3", "average", ELSEWHERE),
        ("net@v1", "import", ELSEWHERE),
        ("net@v2", "import", ELSEWHERE),
        *(((inputs / f"step#{step}.pt").as_uri(), None, None) for step in (1, 2)),
    ]
    drawn = cli("lineage", "net@v4", "--tracking-uri", prod.uri)
    assert f"net@v3 by average with net@v2 [{ELSEWHERE}] {dev.uri}\n" in drawn.stdout.replace(" (unknown)", "")
    assert "deleted" not in drawn.stdout + drawn.stderr
    assert on(prod, "lineage", "net@v1")["descendants"] == []
    assert on(prod, "list", "net")["versions"][2]["parent"] == f"net@v3 {ELSEWHERE}"
    assert ELSEWHERE in fails(2, "verify", "net@v3", "--replay", "--tracking-uri", prod.uri)
    assert on(prod, "verify", "net@v4", "--replay")["ok"]
    copy, child = (prod.client.get_model_version("net", number) for number in "34")
    assert "net/versions/1" not in copy.description and "net/versions/3" not in copy.description
    assert "net/versions/4" in copy.description and "net/versions/3" in child.description
    assert prod.artifact(child.run_id, "ancestry.svg").count(ELSEWHERE.encode()) == 2


def test_page_shows_the_source_the_history_and_the_originals_checks_and_metrics(store, prod):
    torch.save({"w": torch.tensor([float("nan"), 1.0])}, "nan.pt")
    original = ok("import", "nan.pt", "--name", "net", "--alias", "live", "--accept", "nan")
    made = ok("copy", "net@live", "--to-uri", prod.uri)
    assert made["checks"][: len(original["checks"])] == original["checks"]
    page = prod.client.get_model_version("net", "1").description
    for text in ("Copy of net@v1", store.uri, made["fingerprint"], "nan.pt", "**accepted**", "no weight is NaN"):
        assert text in page
    assert prod.client.get_run(made["run_id"]).data.metrics == original["metrics"] != {}
    to_live = ("copy", "net@v1", "--to-uri", prod.uri, "--alias", "live")
    assert "--accept nan" in fails(3, *to_live)
    assert prod.client.get_registered_model("net").aliases == {}
    assert ok(*to_live, "--accept", "nan")["alias"] == "live"
    assert int(prod.client.get_model_version_by_alias("net", "live").version) == 1


def test_alias_is_refused_to_a_copy_that_does_not_load_as_its_holder(dev, prod):
    ok("copy", "net@champion", "--to-uri", prod.uri, "--alias", "champion")
    assert "--accept loader" in fails(3, "copy", "net@v3", "--to-uri", prod.uri, "--alias", "champion")


def test_alias_is_refused_after_a_failed_evaluation_on_either_side(dev, prod):
    Path("score.py").write_text("def score(path):\n    return {'accuracy': 0.5}\n")
    evaluate = ("transform", "--eval", "score.py:score", "--require", "accuracy>=0.9", "--model")
    ok("copy", "net@v1", "--to-uri", prod.uri)
    fails(3, *evaluate, "net@v1", "--tracking-uri", prod.uri)
    fails(3, *evaluate, "net@v2")
    for ref, registry in (("net@v1", prod), ("net@v2", dev)):
        assert f"{ref} in {registry.uri} failed" in fails(3, "copy", ref, "--to-uri", prod.uri, "--alias", "live")
    assert prod.client.get_registered_model("net").aliases == {}


def test_copy_that_comes_back_finds_its_original_and_its_ancestors(dev, prod):
    ok("copy", "net@v3", "--to-uri", prod.uri)
    back = on(prod, "copy", "net@v1", "--to-uri", dev.uri)
    assert (back["status"], back["version"]) == ("reused", 3)
    on(prod, "copy", "net@v1", "--to-uri", dev.uri, "--name", "back")
    expected = [("net@v1", "copy", ELSEWHERE), ("net@v3", "average", None), ("net@v1", "import", None)]
    assert ancestors(dev, "back@v1")[:3] == expected
    assert ok("verify", "back@v1", "--replay")["ok"]


def test_copy_within_one_registry_is_a_child(dev):
    ok("copy", "net@v4", "--to-uri", dev.uri, "--name", "twin")
    assert [(item["ref"], item["made_by"]) for item in ok("lineage", "net@v4")["descendants"]] == [("twin@v1", "copy")]
    assert [flag for _, _, flag in ancestors(dev, "twin@v1") if flag] == []


def test_folder_carries_a_version_to_a_machine_without_its_store(dev, prod, monkeypatch):
    written = ok("copy", "net@v4", "--output", "usb")
    assert (written["status"], written["name"], written["version"]) == ("written", "net", None)
    assert contents("usb") == contents(stored_file(dev, 4, ""))
    assert ok("copy", "net@v4", "--output", "usb")["status"] == "reused"
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert ok("verify", "usb", "--expect", written["fingerprint"])["digest"] == written["digest"]
    made = ok("copy", "usb", "--to-uri", prod.uri, "--expect", written["fingerprint"])
    assert (made["name"], made["fingerprint"], Path("mlflow.db").exists()) == ("net", written["fingerprint"], False)
    assert on(prod, "import", "usb", "--name", "plain")["digest"] == written["digest"]
    shutil.rmtree("usb")
    assert ancestors(prod, "net@v1")[:2] == [
        (Path("usb").absolute().as_uri(), "cast", None),
        ("net@v3", "average", ELSEWHERE),
    ]
    assert on(dev, "copy", "net@v4", "--to-uri", prod.uri)["status"] == "reused"


def swap_tensors(folder):
    (path,) = folder.glob("data/*.safetensors")
    raw = path.read_bytes()
    path.write_bytes(raw[:-32] + raw[-16:] + raw[-32:-16])


def edit_sidecar_and_its_row(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "data/notes.txt").write_text("edited")
    manifest["files"]["data/notes.txt"] |= {"size": 6, "sha256": hashlib.sha256(b"edited").hexdigest()}
    (folder / "manifest.json").write_text(json.dumps(manifest))


ALTERATIONS = {
    "a tensor": (4, lambda folder: flip(next(folder.glob("data/*.safetensors")))),
    "two tensors swapped": (4, swap_tensors),
    "an imported file": (1, lambda folder: flip(next(folder.glob("data/*.pt")), 200)),
    "a sidecar and its row": (4, edit_sidecar_and_its_row),
    "an import's sidecar and its row": (1, edit_sidecar_and_its_row),
    "the lineage": (4, lambda folder: flip(folder / "lineage.json", 40)),
    "an extra file": (4, lambda folder: (folder / "data/more.py").write_text("")),
    "no MLmodel": (4, lambda folder: (folder / "MLmodel").unlink()),
    "no manifest": (4, lambda folder: (folder / "manifest.json").unlink()),
}


@pytest.mark.parametrize("what", ALTERATIONS)
def test_altered_folder_is_refused_by_every_command(dev, prod, what):
    number, alter = ALTERATIONS[what]
    ok("copy", f"net@v{number}", "--output", "usb")
    alter(Path("usb"))
    assert cli("verify", "usb").code == 3
    fails(3, "import", "usb", "--name", "net", "--tracking-uri", prod.uri)
    fails(3, "copy", "usb", "--to-uri", prod.uri)
    fails(3, "copy", "usb", "--output", "onward")
    assert prod.versions() == [] and [path.name for path in Path().iterdir()] == ["usb"]
    assert on(prod, "gc", "--older-than", "0")["bytes"] == 0


def test_damage_is_found_on_a_rerun_on_either_side(dev, prod):
    command = ("copy", "net@v4", "--to-uri", prod.uri)
    ok(*command)
    flip(next(stored_file(prod, 1, "data").glob("*.safetensors")))
    anew = ok(*command)
    assert (anew["status"], anew["version"]) == ("created", 2) and "net@v1 is damaged" in anew["warnings"][0]
    flip(next(stored_file(dev, 4, "data").glob("*.safetensors")))
    assert "tensor b.weight differs" in fails(3, *command)
    shutil.rmtree(stored_file(dev, 4, ""))
    assert "does not exist" in fails(3, *command) and cli("verify", "net@v4").code == 3


def test_output_replaces_nothing(dev):
    ok("copy", "net@v1", "--output", "usb")
    before = contents("usb")
    assert "already exists" in fails(2, "copy", "net@v2", "--output", "usb")
    assert "is a file" in fails(2, "copy", "net@v2", "--output", "usb/MLmodel")
    assert "inside" in fails(2, "copy", "usb", "--output", "usb/again")
    assert "MLflow store" in fails(2, "copy", "net@v2", "--output", stored_file(dev, 1, "more"))
    assert contents("usb") == before


def test_what_cannot_be_copied_is_refused(dev, prod, inputs):
    dev.client.create_model_version("net", str(inputs))
    assert "`modelops import net@v5 --name net`" in fails(2, "copy", "net@v5", "--to-uri", prod.uri)
    assert "modelops import" in fails(2, "copy", inputs / "step#1.pt", "--output", "usb")
    for flags in ((), ("--to-uri", ""), ("--to-uri", prod.uri, "--output", "usb")):
        assert "one destination" in fails(2, "copy", "net@v1", *flags)
    assert "no name or alias" in fails(2, "copy", "net@v1", "--output", "usb", "--alias", "live")


def test_gc_on_either_side_leaves_the_other_whole(dev, prod):
    for number in (3, 4):
        ok("copy", f"net@v{number}", "--to-uri", prod.uri)
    prod.client.delete_model_version("net", "1")
    freed = on(prod, "gc", "--older-than", "0", "--yes")
    assert ([item["name"] for item in freed["unused"]], freed["in_use"]) == (["net@v1"], 1)
    assert ok("verify", "net@v3")["ok"]
    dev.client.delete_registered_model("net")
    assert len(ok("gc", "--older-than", "0", "--yes")["unused"]) == 4
    assert on(prod, "verify", "net@v2")["ok"]


@pytest.mark.parametrize(("release", "refs"), [(1, ["jasper@v1", "jasper@v2"]), (2, ["llama@v2"])])
def test_versions_of_earlier_releases_are_copied_with_the_checks_they_allow(prod, tmp_path, release, refs):
    restore(DATA / f"release{release}/store.tar.xz", "/srv/models", tmp_path)
    for ref in refs:
        original, made = ok("verify", ref), ok("copy", ref, "--to-uri", prod.uri, "--name", "old")
        assert made["checks"][-2:] == original["checks"]
        assert ("no file table" in str(made["warnings"])) == (release == 1)
        copy, folder = f"old@v{made['version']}", Path(f"usb-{made['version']}")
        assert on(prod, "verify", copy, "--expect", original["fingerprint"])["digest"] == original["digest"]
        assert [flag for _, _, flag in ancestors(prod, copy)[:1]] == [ELSEWHERE]
        assert on(prod, "copy", copy, "--output", folder)["fingerprint"] == made["fingerprint"]
        weights = max(folder.glob("data/*"), key=lambda path: path.stat().st_size)
        flip(weights, weights.stat().st_size // 2)
        fails(3, "copy", folder, "--to-uri", prod.uri)


def test_frozen_copy_and_its_child_still_open(tmp_path):
    """Never regenerate tests/data/copied."""
    restore(DATA / "copied/store.tar.xz", "/srv/models", tmp_path)
    assert ok("verify", "net@v1", "--expect", "b8a4dc2629621f698017ea2b299fcbf429f28f91360456a0aa56f5fd0ce371f0")["ok"]
    assert ok("verify", "net@v2", "--replay")["ok"]
    history = [("net@v1", "sqlite:////srv/models/staging/mlflow.db"), ("net@v2", "sqlite:////srv/models/dev/mlflow.db")]
    for ref, own in (("net@v1", []), ("net@v2", [("net@v1", None)])):
        found = [(item["ref"], item["registry"]) for item in ok("lineage", ref)["ancestors"]]
        assert found == [*own, *history, ("net@v1", history[1][1]), ("file:///srv/models/dev/net.pt", None)]


def test_round_the_three_kinds_of_store_without_recording_credentials(s3_store, prod, server, jasper_v1, monkeypatch):
    import mlflow

    monkeypatch.setattr("sys.argv", ["modelops", "copy", "--to-uri", url := server.uri.replace("//", "//ana:s3cret@")])
    on(prod, "transform", "--model", jasper_v1, "--with", "jasper.toml", "--to", "v2", "--name", "net")
    first = on(prod, "copy", "net@v1", "--to-uri", url, "--name", server.name, "--alias", "live")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    second = ok("copy", f"{server.name}@live", "--tracking-uri", url, "--to-uri", s3_store.uri, "--name", "net")
    last = on(s3_store, "copy", "net@v1", "--to-uri", prod.uri, "--name", "back", "--expect", first["fingerprint"])
    assert contents(stored_file(Registry(prod.uri, "back"), 1, "")) == contents(stored_file(prod, 1, ""))
    found = on(prod, "lineage", "back@v1")["ancestors"]
    assert [item["registry"] for item in found] == [s3_store.uri, server.uri, None, None]
    for registry, made in ((server, first), (s3_store, second), (prod, last)):
        version = registry.client.get_model_version(made["name"], "1")
        files = [registry.artifact(version.run_id, name) for name in ("report.md", "lineage.json", "ancestry.svg")]
        assert "s3cret" not in repr([version, registry.client.get_run(version.run_id), files, made])
    shutil.rmtree(stored_file(prod, 1, ""))
    served = mlflow.pyfunc.load_model(f"models:/{server.name}@live")
    assert served.metadata.flavors["modelops"]["digest"] == first["digest"]


def test_copy_keeps_a_corrected_layout_and_a_folder_that_cannot_is_refused(imported, prod):
    imported.client.set_model_version_tag("jasper", "1", "modelops.layout", "jasper:v2")
    ok("copy", "jasper@v1", "--to-uri", prod.uri)
    assert prod.client.get_model_version("jasper", "1").tags["modelops.layout"] == "jasper:v2"
    assert "would say jasper:v1" in fails(2, "copy", "jasper@v1", "--output", "folder")
    assert not Path("folder").exists()
