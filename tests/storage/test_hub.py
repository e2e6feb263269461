"""`hf://` refs, against a mock of the Hub."""

import json
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from modelops.base.errors import InputError
from modelops.base.refs import HubPath, parse_ref
from modelops.storage.fence import Fence
from modelops.storage.locate import locate
from tests.support import folders
from tests.support.command_line import fails, in_new_process, modules_imported_by, ok
from tests.support.folders import HALF, contents
from tests.support.hub import TOKEN, hub  # noqa: F401

REF = "hf://acme/toy"


@pytest.fixture(name="mock")
def with_a_model(hub):  # noqa: F811
    folders.model("toy", **{"vocab.txt": "a\nb\n"})
    hub.commit = hub.push("acme/toy", "toy")
    return hub


def value_of(ref, *more):
    ok("pull", ref, "--output", "out", "--overwrite", *more)
    return load_file("out/model.safetensors")["fc.bias"][0].item()


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("hf://a/b", ("a/b", None, "")),
        ("HF://a/b.c/", ("a/b.c", None, "")),
        ("hf://a/b@v1.0/sub/x@2.pt", ("a/b", "v1.0", "sub/x@2.pt")),
        ("hf://a/b@refs/pr/12/sub", ("a/b", "refs/pr/12", "sub")),
        ("hf://a/b@team%2Fbranch", ("a/b", "team/branch", "")),
    ],
)
def test_ref_keeps_its_parts(text, parts):
    assert HubPath.parse(parse_ref(text).uri) == HubPath(*parts)


@pytest.mark.parametrize(
    "text", ["hf://gpt2", "hf://", "hf:/a/b", "hf://a/b@", "hf://datasets/a/b", "hf://u:secret@a/b"]
)
def test_malformed_ref_is_told_the_form(text):
    said = fails(2, "inspect", text)
    assert "hf://OWNER/REPO[@REVISION][/PATH]" in said and "secret" not in said


def test_lineage_has_the_commit_and_replays_after_the_branch_has_moved(mock, store):
    ok("transform", "--model", REF, *HALF, "--name", "toy")
    folders.model("toy", 2.0)
    mock.push("acme/toy", "toy")
    assert [item["ref"] for item in ok("lineage", "toy@v1")["ancestors"]] == [f"{REF}@{mock.commit}"]
    ok("verify", "toy@v1", "--replay")
    assert ok("transform", "--model", REF, *HALF, "--name", "toy")["version"] == 2
    assert (value_of("toy@v1"), value_of("toy@v2")) == (1, 2)


def test_rerun_is_reused_and_fetches_nothing(mock, store):
    ok("transform", "--model", REF, *HALF, "--name", "toy")
    mock.fetched.clear()
    assert ok("transform", "--model", REF, *HALF, "--name", "toy")["status"] == "reused"
    assert mock.fetched == []


def test_of_several_checkpoints_only_the_chosen_one_is_fetched(mock):
    Path("zoo").mkdir()
    for name in ("small.pt", "large.pt"):
        torch.save(folders.weights(), f"zoo/{name}")
    mock.push("acme/zoo", "zoo")
    assert "--file" in fails(2, "inspect", "hf://acme/zoo")
    ok("inspect", "hf://acme/zoo", "--file", "small.pt")
    ok("inspect", "hf://acme/zoo/small.pt")
    assert mock.fetched == ["small.pt"]


def test_revisions_select_their_files(mock):
    for value, revision in enumerate(["v2", "refs/pr/7", "team/x"], 2):
        folders.model("toy", float(value))
        mock.push("acme/toy", "toy", revision)
    names = ["", "@main", f"@{mock.commit}", "@v2", "@refs/pr/7", "@team%2Fx"]
    assert [value_of(REF + name) for name in names] == [1, 1, 1, 2, 3, 4]


def test_path_names_a_folder_a_file_an_adapter_or_a_sidecar(mock, store):
    folders.model("all/small", 2.0)
    folders.model("all/small-2", 3.0)
    folders.adapter("all/lora")
    commit = mock.push("acme/all", "all")
    merge = ("--apply", "merge-adapter", "--adapter", "hf://acme/all/lora")
    made = ok("transform", "--model", "hf://acme/all/small", *merge, "--name", "toy")
    assert made["source"] == f"hf://acme/all@{commit}/small"
    assert f"hf://acme/all@{commit}/lora" in [item["ref"] for item in ok("lineage", "toy@v1")["ancestors"]]
    assert not [path for path in mock.fetched if path.startswith("small-2")]
    ok("import", "hf://acme/all/small-2/model.safetensors", "--with", f"{REF}/vocab.txt", "--name", "lone")
    assert value_of("lone@v1") == 3 and Path("out/vocab.txt").read_text() == "a\nb\n"


def test_only_the_weights_that_load_are_fetched_and_the_others_are_named(mock, store):
    spare = ["pytorch_model.bin", "model.fp16.safetensors", "tf_model.h5", "onnx/model.onnx", "metal/model.bin"]
    kept = contents("toy") | {"README.md": b"# Toy", "extra_head.pt": b"small"}
    for name in [*spare, "original/part.pth", ".gitattributes", "README.md", "extra_head.pt"]:
        Path("toy", name).parent.mkdir(exist_ok=True)
        Path("toy", name).write_bytes(b"x" * 500 if name in spare else kept.get(name, b"x"))
    mock.push("acme/toy", "toy")
    said = " ".join(ok("import", REF, "--name", "toy")["warnings"])
    assert sorted(mock.fetched) == sorted(kept)
    assert [name for name in [*spare, "original/part.pth"] if name not in said] == []
    ok("pull", "toy@v1", "--output", "out")
    assert contents("out") == kept
    ok("verify", "toy@v1", "--replay")


def test_shards_are_fetched_without_the_bin_copy(mock):
    folders.sharded("big", 3)
    wanted = contents("big")
    torch.save({}, "big/pytorch_model.bin")
    mock.push("acme/big", "big")
    ok("pull", "hf://acme/big", "--output", "out")
    assert contents("out") == wanted and sorted(mock.fetched) == sorted(wanted)


def test_trained_weights_beside_an_adapter_still_stop_a_merge(mock):
    folders.adapter("lora")
    torch.save(folders.weights(), "lora/non_lora_trainables.bin")
    mock.push("acme/lora", "lora")
    merge = ("--apply", "merge-adapter", "--adapter", "hf://acme/lora", "--output", "out")
    assert "non_lora_trainables.bin" in fails(3, "transform", "--model", REF, *merge)


@pytest.mark.parametrize(
    ("ref", "said"),
    [
        ("hf://acme/none", "does not exist, or is private"),
        (f"{REF}@v9", "has no revision 'v9'"),
        (f"{REF}@{'0' * 40}", "has no revision"),
        (f"{REF}/model.safetensor", "did you mean 'model.safetensors'?"),
        (f"{REF}/../other", "not a plain path"),
        ("hf://acme/to--y", "cannot be a repository"),
    ],
)
def test_what_is_missing_is_bad_input(mock, ref, said):
    assert said in fails(2, "inspect", ref)


@pytest.mark.parametrize(("access", "code", "said"), [("gated", 4, "is gated"), ("private", 2, "or is private")])
def test_closed_repository_needs_a_token_which_is_never_stored(mock, store, monkeypatch, access, code, said):
    mock.push("acme/toy", "toy", access=access)
    refusal = fails(code, "import", REF, "--name", "toy")
    assert said in refusal and "HF_TOKEN" in refusal
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "Invalid credentials" in fails(4, "import", REF, "--name", "toy")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert ok("import", REF, "--name", "toy")["version"] == 1
    stored = contents(Path(store.uri.removeprefix("sqlite:///")).parent)
    assert stored and not [path for path, content in stored.items() if TOKEN.encode() in content]


@pytest.mark.parametrize("status", [0, 503])
def test_unreachable_hub_is_a_storage_failure_unless_the_cache_has_the_model(mock, status):
    mock.status = status
    said = fails(4, "inspect", REF)
    assert mock.url in said and "run it again" in said
    mock.status = None
    value_of(REF)
    mock.status = status
    assert value_of(REF) == 1


def test_offline_mode_reads_the_cache_alone(mock, monkeypatch):
    value_of(REF)
    mock.log.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert value_of(REF) == 1
    assert "HF_HUB_OFFLINE" in fails(4, "inspect", "hf://acme/other")
    assert mock.log == []


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_edited_cache_is_not_taken_for_the_commit(mock, name):
    value_of(REF)
    cached = next(Path(constants.HF_HUB_CACHE).glob(f"*/snapshots/*/{name}")).resolve()
    cached.chmod(0o644)
    cached.write_bytes(cached.read_bytes().replace(b"1.0", b"2.0").replace(b"\x80?", b"\x00@"))
    assert str(cached) in fails(3, "pull", REF, "--output", "other")
    cached.unlink()
    assert value_of(REF) == 1


@pytest.mark.parametrize(
    ("prefix", "allowed"),
    [
        ("hf://", "plain pinned part sibling other"),
        ("hf://acme", "plain pinned part sibling"),
        ("hf://Acme/Toy/", "plain pinned part"),
        ("hf://acme/toy@v1", "pinned"),
        ("hf://acme/toy/unet", "part"),
        ("https://huggingface.co", ""),
    ],
)
def test_fence_allows_an_owner_a_repository_a_revision_or_a_path(prefix, allowed):
    places = {
        "plain": REF,
        "pinned": f"{REF}@v1/vae",
        "part": f"{REF}/unet/x",
        "sibling": f"{REF}2",
        "other": "hf://acme2/toy",
    }
    assert [name for name, place in places.items() if Fence([prefix]).allows(place)] == allowed.split()


def test_fence_refuses_before_any_request(mock):
    with pytest.raises(InputError, match="outside the places"):
        locate(REF, Fence(["s3://models"]))
    assert mock.log == []


def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install 'modelops[hf]'" in fails(2, "inspect", REF)


@pytest.mark.slow
def test_new_process_takes_the_endpoint_and_token_from_its_environment_and_prints_only_its_reply(mock):
    mock.push("acme/toy", "toy", access="private")
    ran = in_new_process("pull", REF, "--output", "out", "--json", env={"HF_TOKEN": TOKEN})
    assert (ran.code, ran.stderr) == (0, "") and json.loads(ran.stdout)
    assert contents("out") == contents("toy")


@pytest.mark.slow
def test_job_on_another_checkpoint_imports_neither_library():
    torch.save(folders.weights(), "toy.pt")
    imported = modules_imported_by("transform", "--model", "toy.pt", *HALF, "--output", "half.pt")
    assert not imported & {"huggingface_hub", "transformers"}
