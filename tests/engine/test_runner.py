"""The runner, not the step, says what happened, and stops a step that does more than it declares."""

from pathlib import Path

import numpy as np
import pytest
import torch

from modelops import Effects, Tensor, rename_keys, step
from modelops.jobs.plugins.installed import catalogue
from tests.support.command_line import fails, ok

EVERYTHING = Effects(renames="*", changes="*", drops="*", adds=("*", "sidecar:*"))
RUN = ("transform", "--model", "in.pt", "--apply", "trial", "--output", "out.pt")


@pytest.fixture
def install(monkeypatch):
    torch.save({"a": torch.ones(2), "b": torch.zeros(3), "c": torch.tensor([float("nan"), 1]), "epoch": 1}, "in.pt")
    return lambda function, effects: monkeypatch.setitem(
        catalogue().steps, "trial", step("trial", revision=1, effects=effects)(function)
    )


def mapped(key, function, **options):
    return lambda checkpoint: checkpoint.with_entries({key: checkpoint.get(key).map(function, **options)})


def renamed(names):
    return lambda checkpoint: checkpoint.with_tree(rename_keys(checkpoint.tree, lambda key: names.get(key, key)))


DEEDS = {
    "changed a": mapped("a", lambda values: values + 1),
    "renamed a": renamed({"a": "z"}),
    "dropped b": lambda checkpoint: checkpoint.without_entries("b"),
    "added d": lambda checkpoint: checkpoint.with_entries({"d": Tensor.from_numpy(np.ones(1))}),
    "changed epoch": lambda checkpoint: checkpoint.with_entries({"epoch": 2}),
    "added sidecar:x.txt": lambda checkpoint: checkpoint.with_sidecar("x.txt", b"x"),
}


@pytest.mark.parametrize("deed", DEEDS)
def test_effect_is_refused_unless_declared_and_then_is_in_the_ledger(install, deed):
    install(DEEDS[deed], Effects(renames="c", changes="c", drops="c", adds="c"))
    assert f"undeclared: {deed}" in fails(3, *RUN)
    assert not Path("out.pt").exists()
    install(DEEDS[deed], EVERYTHING)
    rows = [f"{row['action']} {row['origin'] or row['path']}" for row in ok(*RUN)["ledger"] if row["action"] != "kept"]
    assert rows == [deed]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda checkpoint: checkpoint, "matched nothing"),
        (mapped("a", lambda values: values * 1), "identical to the source"),
        (mapped("a", lambda values: values * np.inf), "a gained 2"),
        (mapped("c", lambda values: values * np.nan), "c gained 1"),
        (mapped("a", lambda values: values[:1]), "computed shape [1]"),
        (renamed({"a": "b"}), "both become 'b'"),
        (lambda checkpoint: checkpoint.tree, "not a Checkpoint"),
        (lambda checkpoint: checkpoint.with_entries({"d": object()}), "cannot hold"),
    ],
)
def test_faulty_step_writes_nothing(install, function, expected):
    install(function, EVERYTHING)
    assert expected in fails(3, *RUN)
    assert not Path("out.pt").exists()


def test_step_that_changes_its_input_in_place_is_still_seen(install):
    def careless(checkpoint):
        del checkpoint.tree["b"]
        return checkpoint

    install(careless, Effects(changes="a"))
    assert "undeclared: dropped b" in fails(3, *RUN)


@pytest.mark.parametrize(
    "function", [lambda checkpoint: 1 / 0, mapped("a", lambda values: 1 / 0)], ids=["now", "later"]
)
def test_crash_names_the_step(install, function):
    install(function, EVERYTHING)
    assert "the step trial failed: ZeroDivisionError" in fails(1, *RUN)


def test_old_nan_is_counted_but_is_no_failure(install):
    install(mapped("c", lambda values: values + 1), EVERYTHING)
    result = ok(*RUN)
    assert (result["metrics"]["non_finite"], result["metrics"]["weights.identical_share"]) == (1, 5 / 7)
    assert "1 value of NaN" in result["warnings"][0]


def test_sidecar_cannot_be_written_outside_its_folder(install):
    install(lambda checkpoint: checkpoint.with_sidecar("../x.txt", b"x"), EVERYTHING)
    assert "plain file name" in fails(2, *RUN)
