"""The ledger accounts for every tensor, value and sidecar, on both sides."""

from dataclasses import replace

import numpy as np
import pytest

from modelops import Checkpoint, Effects, Tensor
from modelops.engine.ledger import Contents, build_ledger, with_own_origins


def tensor(*values):
    return Tensor.from_numpy(np.array(values, np.float32))


SOURCE = with_own_origins(Checkpoint({"a": tensor(1), "b": tensor(2), "epoch": 3}, {"config.json": b"{}"}))
A, B = SOURCE.tree["a"], SOURCE.tree["b"]


def ledger(tree, sidecars=SOURCE.sidecars, by_hash=True, source=SOURCE):
    return build_ledger(Contents.of(source), Contents.of(Checkpoint(tree, sidecars)), by_hash=by_hash)


def changes(*args, **options):
    entries = ledger(*args, **options).entries
    return {entry.path: (entry.action, *entry.origins) for entry in entries if entry.action != "kept"}


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({"a": A, "b": B}, {}),
        ({"a": A}, {"b": ("dropped",)}),
        ({"a": A, "c": B}, {"c": ("renamed", "b")}),
        ({"a": B, "b": A}, {"a": ("renamed", "b"), "b": ("renamed", "a")}),
        ({"a": A, "b": B, "c": B}, {"c": ("added", "b")}),
        ({"a": A, "b": tensor(5)}, {"b": ("changed", "b")}),
        ({"a": A, "c": B.map(np.negative)}, {"c": ("changed", "b")}),
        ({"a": A, "b": B, "c": tensor(2)}, {"c": ("added",)}),
    ],
)
def test_each_tensor_is_followed_by_its_origin(tensors, expected):
    assert changes({**tensors, "epoch": 3}) == expected


def test_values_and_sidecars_are_compared_by_their_contents():
    assert changes({"a": A, "b": B, "epoch": 3.0, "step": 1}, {"vocab.txt": b""}) == {
        "epoch": ("changed",),
        "step": ("added",),
        "sidecar:vocab.txt": ("added",),
        "sidecar:config.json": ("dropped",),
    }


def test_a_computed_tensor_counts_as_changed_until_its_hash_shows_otherwise():
    tree = {**SOURCE.tree, "a": A.map(np.abs)}
    assert (changes(tree, by_hash=False), changes(tree)) == ({"a": ("changed", "a")}, {})


def test_the_same_bytes_in_another_shape_are_a_change():
    assert changes({**SOURCE.tree, "a": replace(A, shape=(1, 1))}) == {"a": ("changed", "a")}


def test_a_tensor_that_moves_and_changes_needs_both_effects():
    moved = ledger({"a": A, "c": B.map(np.negative), "epoch": 3})
    assert moved.undeclared(Effects(changes=("b",))) == ["renamed b"]
    assert moved.undeclared(Effects(renames=("b",))) == ["changed c"]
    assert moved.undeclared(Effects(changes=("b",), renames=("b",))) == []


def test_one_change_stays_visible_among_many_renames():
    source = with_own_origins(Checkpoint({f"block{n}.{name}": tensor(n) for n in range(9) for name in "uvwxyz"}))
    tree = {f"new.{key}": item for key, item in source.tree.items()} | {"new.block0.u": tensor(7), "extra": tensor(1)}
    groups = ledger(tree, {}, source=source).groups(5)
    assert len(groups) <= 5 and sum(group.count for group in groups) == 56
    assert ("dropped", "block0.u", 1) in [(group.action, group.path, group.count) for group in groups]
