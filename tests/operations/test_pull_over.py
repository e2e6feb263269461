"""`pull --overwrite` leaves the old model or the new one, and keeps what belongs to neither."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.support.command_line import cli, fails, ok
from tests.support.folders import adapter, contents, model, pipeline, sharded, write

PULL = ("pull", "new", "--output", "serve", "--overwrite")
MINE = {"notes.txt": b"mine", "checkpoint-5/model.safetensors": b"mine", "other.pt": b"mine"}


@pytest.fixture
def two_models():
    """The contents of `serve` before and after the pull."""
    sharded("serve", 3), sharded("new", 2, 2.0)
    write("serve/tokenizer.json", "{}"), write("serve/generation_config.json", "{}"), write("new/vocab.txt", "a")
    for path, content in MINE.items():
        Path("serve", path).parent.mkdir(exist_ok=True)
        Path("serve", path).write_bytes(content)
    return contents("serve"), contents("new") | MINE


def at_move(monkeypatch, number, act):
    move, count = shutil.move, iter(range(100))
    monkeypatch.setattr(shutil, "move", lambda *paths: (next(count) == number and act(), move(*paths)))


def test_the_earlier_models_files_go_only_with_overwrite_and_the_others_stay(two_models):
    fails(2, *PULL[:-1])
    assert contents("serve") == two_models[0]
    assert "tokenizer.json" in ok(*PULL)["warnings"][0]
    assert contents("serve") == two_models[1]


@pytest.mark.parametrize("number", range(12))
def test_a_failure_at_any_move_brings_the_old_model_back(two_models, monkeypatch, number):
    def fail():
        raise OSError(errno.EIO, "Input/output error")

    at_move(monkeypatch, number, fail)
    fails(4, *PULL)
    assert contents("serve") == two_models[0] and not list(Path("serve").glob(".*"))


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_the_swap_to_end(two_models, monkeypatch, interrupt):
    at_move(monkeypatch, 4, lambda: signal.raise_signal(interrupt))
    usual = signal.signal(interrupt, signal.default_int_handler)
    try:
        assert cli(*PULL).code == 130
    finally:
        signal.signal(interrupt, usual)
    assert contents("serve") == two_models[1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("number", range(1, 12))
def test_after_a_kill_the_folder_does_not_load_nothing_is_lost_and_a_rerun_finishes(two_models, monkeypatch, number):
    if (child := os.fork()) == 0:
        at_move(monkeypatch, number, lambda: os.kill(os.getpid(), signal.SIGKILL))
        os._exit(cli(*PULL).code)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    left = contents("serve")
    assert set(two_models[0].values()) <= set(left.values())
    index = left.get("model.safetensors.index.json")
    assert index is None or any(name.encode() in index and name not in left for name in two_models[0])
    ok(*PULL)
    assert contents("serve") == two_models[1]


def test_an_adapter_joins_its_base_and_leaves_with_it():
    model("serve", **{"tokenizer.json": "{}"}), adapter("new")
    base = contents("serve")
    ok(*PULL[:-1])
    adapter("new", 2.0)
    ok(*PULL)
    assert contents("serve") == base | contents("new")
    model("base", 3.0)
    ok("pull", "base", *PULL[2:])
    assert contents("serve") == contents("base")


def test_a_pipelines_networks_go_with_it():
    pipeline("serve", "unet", "vae"), model("new")
    ok(*PULL)
    assert sorted(os.listdir("serve")) == ["config.json", "model.safetensors"]


def test_a_tokenizer_that_belongs_to_no_earlier_model_stays():
    write("serve/tokenizer.json", "{}"), model("new")
    ok(*PULL[:-1])
    assert contents("serve") == contents("new") | {"tokenizer.json": b"{}"}


@pytest.mark.parametrize("scratch", [".modelops-tmp-x/new", ".modelops-replaced-0a/x", ".inner.0123abcd.replaced"])
def test_our_scratch_folders_are_never_imported(store, scratch):
    model("serve")
    clean = ok("import", "serve", "--name", "net")
    model(f"serve/{scratch}", 2.0)
    assert ok("import", "serve", "--name", "net")["version"] == clean["version"]
    write(f"empty/{scratch}/model.safetensors", {})
    assert "no files" in fails(2, "import", "empty", "--name", "net")
