"""`--check` gives CI an exit code, and changes nothing else."""

from pathlib import Path

import pytest
import torch

from modelops.base.errors import StoreError
from tests.registry_hooks.support import register
from tests.support.command_line import cli, fails, ok

pytestmark = pytest.mark.slow


class Settings:
    def __init__(self, rate):
        self.rate = rate


def test_diff_fails_on_any_difference():
    for name, content in {"a": 1, "same": 1, "b": 2}.items():
        torch.save({"w": torch.ones(2), "epoch": content}, f"{name}.pt")
    assert ok("diff", "a.pt", "same.pt", "--check")["identical"]
    ran = cli("diff", "a.pt", "b.pt", "--check", "--json")
    assert (ran.code, ran.json) == (3, ok("diff", "a.pt", "b.pt"))


def test_diff_does_not_pass_values_of_unknown_classes_that_differ():
    for name, rate in {"a": 1, "same": 1, "b": 2}.items():
        torch.save({"w": torch.ones(2), "settings": Settings(rate)}, f"{name}.pt")
    assert ok("diff", "a.pt", "same.pt", "--check")["warnings"] == []
    assert cli("diff", "a.pt", "b.pt", "--check").code == 3


def test_status_fails_until_every_version_is_migrated(imported):
    ran = cli("status", "--check", "--json")
    assert (ran.code, ran.json) == (3, ok("status"))
    ok("transform", "--model", "jasper@v1")
    assert ok("status", "--check")["behind"]


def test_status_passes_a_version_without_a_checkpoint_but_not_one_that_is_out_of_reach(store, monkeypatch):
    Path("notes.txt").write_text("not a checkpoint")
    register(store.client, "readme", "notes.txt")
    assert ok("status", "--check")["unreadable"]

    def away(*_):
        raise StoreError("S3 is away.")

    monkeypatch.setattr("modelops.storage.local.LocalLocation.files", away)
    assert (cli("status").code, cli("status", "--check").code) == (0, 4)


def test_diff_does_not_pass_what_it_could_not_read():
    torch.save({"w": torch.ones(2)}, "a.pt", _use_new_zipfile_serialization=False)
    # A call whose result is thrown away belongs to no entry, so no record can stand for it.
    top, stray_call = b"}q\x00X\x01\x00\x00\x00w", b"cmade_up\nfunction\n)R0"
    Path("a.pt").write_bytes(Path("a.pt").read_bytes().replace(top, stray_call + top))
    assert ok("diff", "a.pt", "a.pt")["not_compared"] == ["made_up.function"]
    assert "may differ in their values of made_up.function" in fails(3, "diff", "a.pt", "a.pt", "--check")
