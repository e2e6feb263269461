"""Which tensors are paired, and above all which are not."""

import pytest
import torch

from modelops.pairing.migration import find_migration
from tests.pairing.refactors import refactor
from tests.pairing.states import assert_equal, fresh, in_doubt, migrated, moves, state, suggested


def test_no_random_refactor_is_paired_wrongly_and_most_are_paired_fully():
    solved = []
    for seed in [*range(300), 21092]:  # the last has reordered blocks that only withdrawn pairs give away
        case = refactor(seed)
        found = find_migration({(): case.old}, {(): case.new}, may_be_ordered=True)
        wrong = [pair for pair in found.pairs.values() if case.old_truth[pair.old] != case.new_truth[pair.new]]
        assert wrong == [], (seed, case.steps)
        left = {case.old_truth[key] for key in case.old if key not in found.dropped}
        assert left >= set(case.old_truth.values()) & set(case.new_truth.values()), (seed, case.steps)
        if case.keeps_every_layer:
            solved.append(not found.doubts)
    assert sum(solved) > 0.6 * len(solved) > 100


CERTAIN = {
    "abbreviations in the same order": (
        "a.query a.key a.value",
        "a.q_proj a.k_proj a.v_proj",
        "a.q_proj a.k_proj a.v_proj",
    ),
    "the same names in another order": ("attn.q attn.k attn.v x:2x4", "mix.v mix.k mix.q x:2x4", "mix.q mix.k mix.v x"),
    "a dropout in a Sequential": ("n.0 n.2 n.4 n.6", "n.0 n.3 n.6 n.9", "n.0 n.3 n.6 n.9"),
    "numbers that start at 0": ("fc1 fc2 fc3", "fc0 fc1 fc2", "fc0 fc1 fc2"),
    "a Sequential with names": ("net.0+ net.2+ net.4+", "fc1+ fc2+ fc3+", "fc1 fc2 fc3"),
    "shapes of their own": ("z:8x4 y:6x8 x:2x6", "head:2x6 stem:8x4 body:6x8", "stem body head"),
    "names swapped between shapes": ("up:8x4 down:4x8", "down:8x4 up:4x8", "down up"),
    "the last of several": ("q k v wo", "q k v dense", "q k v dense"),
    "norms that follow their blocks": (
        "a.fc:8x4 a.norm:4 b.fc:6x4 b.norm:4",
        "y.fc:6x4 y.ln:4 x.fc:8x4 x.ln:4",
        "x.fc x.ln y.fc y.ln",
    ),
}


@pytest.mark.parametrize(("old", "new", "targets"), CERTAIN.values(), ids=CERTAIN)
def test_a_fresh_model_is_paired_where_shapes_names_and_order_agree(old, new, targets):
    found = suggested(before := state(old), fresh(new), output="migrate.yaml")
    assert found.status == "complete"
    names = dict(zip((layer.partition(":")[0].rstrip("+") for layer in old.split()), targets.split(), strict=True))
    expected = {f"{names[key.rpartition('.')[0]]}.{key.rpartition('.')[2]}": value for key, value in before.items()}
    assert_equal(migrated(), expected)


DOUBTFUL = {
    "query, key and value in another order": ("query key value", "k_proj q_proj v_proj", "query key"),
    "names that say nothing": ("left right", "foo bar", "left right"),
    "a name that may have passed on": ("proj out", "out final", "proj out"),
    "a layer fewer": ("z.0 z.1 z.2", "m.0 m.1", "z.0 z.1 z.2"),
    "a layer more": ("z.0 z.1", "z.0 z.1 z.2", "z.0 z.1"),
    "a name that may have been qualified": ("pooler head", "classifier aux_head", "pooler head"),
    "one of two heads": ("head aux.fc", "fc", "head aux.fc"),
    "numbers that changed roles": (
        "heads.0.layers.0 heads.0.layers.1 heads.1.layers.0 heads.1.layers.1",
        "layers.0.heads.0 layers.0.heads.1 layers.1.heads.0 layers.1.heads.1",
        "heads.0.layers.0 heads.0.layers.1 heads.1.layers.0 heads.1.layers.1",
    ),
    "lists that may be interleaved": ("c1.0 c1.1 c2.0 c2.1", "n.0 n.1 n.2 n.3", "c1.0 c1.1 c2.0 c2.1"),
    "a list that was reversed": ("up.0:2x4 up.1 up.2 up.3:6x4", "up.0:6x4 up.1 up.2 up.3:2x4", "up.1 up.2"),
    "a wider network": ("fc1:8x4 fc2:16x8", "fc1:16x8 fc2:32x16", "fc1 fc2"),
    "a chance spelling": ("norm1:4 post_layernorm:4", "ffn_norm:4 input_layernorm:4", "norm1 post_layernorm"),
    "a chance number": ("norm_in:4 norm2:4", "norm1:4 norm_out:4", "norm_in norm2"),
    "a layer that may have been replaced": ("body:8x4 head:2x8 aux", "stem body:8x4 head:2x8", "aux"),
}


@pytest.mark.parametrize(("old", "new", "doubtful"), DOUBTFUL.values(), ids=DOUBTFUL)
def test_two_readings_are_listed_and_get_no_rule(old, new, doubtful):
    found = suggested(state(f"zz:3x3 {old}"), fresh(f"zz:3x3 {new}"))
    assert found.status == "incomplete"
    assert in_doubt(found) == set(doubtful.split())
    assert in_doubt(found).isdisjoint(moves(found))
    assert found.dropped == []


def test_norms_are_not_left_behind_when_their_blocks_change_places():
    found = suggested(
        state("b.0.norm:4 b.0.fc:8x4 b.1.norm:4 b.1.fc:6x4"), fresh("b.0.norm:4 b.0.fc:6x4 b.1.norm:4 b.1.fc:8x4")
    )
    assert {"b.0.norm", "b.1.norm"} <= in_doubt(found)


def test_order_confirms_nothing_once_keys_have_been_sorted():
    old, new = state("z:3x3 q k v wo"), fresh("z:3x3 q k v dense")
    assert suggested(old, new).status == "complete"
    assert in_doubt(suggested(dict(sorted(old.items())), new)) == {"wo"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_values_overrule_names_and_carry_the_zero_biases_along(dtype):
    old = state("q+ k+ v+")
    old["q.bias"] += 1
    swap = {"q": "k", "k": "q", "v": "v"}
    new = {swap[key[0]] + key[1:]: value for key, value in old.items()}
    found = suggested(old, {key: value.to(dtype) for key, value in new.items()}, output="migrate.yaml")
    assert {pair.evidence for pair in found.renamed} == {"values"}
    assert_equal(migrated(), new)
    assert ("changes no types" in " ".join(found.warnings)) == (dtype != torch.float32)


def test_constant_norms_follow_blocks_that_values_show_to_be_reordered():
    old = state(" ".join(f"b.{number}.fc b.{number}.norm+:4" for number in range(3)))
    new = {f"b.{(int(key[2]) + 1) % 3}{key[3:]}": value for key, value in old.items()}
    found = suggested(old, new)
    assert found.status == "complete"
    assert moves(found) == {f"b.{n}.{name}": f"b.{(n + 1) % 3}.{name}" for n in range(3) for name in ("fc", "norm")}


def test_equal_constants_prove_nothing():
    old = state("fc before+:4 after+:4")
    found = suggested(old, {"fc.weight": old["fc.weight"], **state("x+:4 y+:4")})
    assert in_doubt(found) == {"before", "after"}


def test_a_frozen_layer_that_equals_a_fresh_one_by_its_seed_is_not_trusted():
    old, new = state("q k a:6x4 b:8x4"), fresh("k q a:6x4 b:8x4")
    new["k.weight"] = old["q.weight"]
    assert in_doubt(suggested(old, new)) == {"q", "k"}


def test_in_a_copy_a_layer_with_other_values_is_another_layer():
    old = state("a:6x4 b:8x4 c:9x4 aux")
    new = {**state("a:6x4 b:8x4 c:9x4"), **fresh("head")}
    assert in_doubt(suggested(old, new)) == {"aux"}


def test_tied_weights_are_renamed_dropped_or_named_as_missing():
    def tied(weights, *names):
        return {**weights, **{f"{name}.weight": next(iter(weights.values())) for name in names}}

    old = tied(state("wte:9x4 fc"), "lm_head")
    assert moves(suggested(old, tied(fresh("embed:9x4 fc"), "output"))) == {"wte": "embed", "lm_head": "output"}
    assert suggested(old, fresh("wte:9x4 fc")).dropped == ["lm_head.weight"]
    (doubt,) = suggested(state("wte:9x4 fc"), tied(fresh("wte:9x4 fc"), "lm_head")).doubts
    assert (doubt.kind, doubt.new, "tied" in doubt.reason) == ("no source", ["lm_head.weight"], True)


def test_counters_follow_their_batch_norms_or_are_dropped():
    def norms(**sizes):
        return torch.nn.ModuleDict({name: torch.nn.BatchNorm1d(size) for name, size in sizes.items()}).state_dict()

    old = norms(a=4, b=6)
    renamed = {pair.old: pair.new for pair in suggested(old, norms(y=6, x=4)).renamed}
    assert (renamed["a.num_batches_tracked"], renamed["b.num_batches_tracked"]) == (
        "x.num_batches_tracked",
        "y.num_batches_tracked",
    )
    found = suggested(old, {key: value for key, value in old.items() if value.ndim})
    assert [rule.text for rule in found.rules] == [r"\.num_batches_tracked$"]


def test_tensors_that_may_be_needed_for_a_new_one_are_not_dropped():
    found = suggested(state("q k v out:2x4"), fresh("qkv:12x4 out:2x4"))
    assert [(doubt.kind, doubt.old, doubt.new) for doubt in found.doubts] == [
        ("no source", (), ["qkv.weight"]),
        ("no place", ["q.weight", "k.weight", "v.weight"], ()),
    ]
    assert found.recipe is None


def test_the_same_name_with_another_shape_is_neither_renamed_nor_dropped():
    found = suggested(state("module.body module.head:2x4"), fresh("body head:3x4"))
    assert [(doubt.kind, doubt.reason) for doubt in found.doubts] == [("reshaped", "[2, 4] has become [3, 4]")]
    assert (moves(found), found.dropped) == ({"module.body": "body"}, [])


def test_a_rename_waits_while_a_doubtful_key_holds_its_name():
    old = state("a b:6x4 c:7x4 d:8x4")
    new = {"b.weight": old["a.weight"], **state("c:7x4 d:8x4"), **fresh("x:6x4 y:6x4")}
    found = suggested(old, new)
    assert (found.recipe, found.doubts[-1].kind, found.doubts[-1].old) == (None, "blocked", ["a.weight"])
