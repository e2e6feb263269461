"""rename-keys and drop-keys."""

import pytest
import torch

from tests.general_steps.trained import apply, network, refusal, training_checkpoint
from tests.support.checkpoints import assert_same


def test_renamed_weights_load_strictly_into_the_renamed_model():
    tree = training_checkpoint()
    result, reply = apply(tree, "rename-keys", "--rule", r"^(norm|head)\. -> x.\1.", "--rule", r"^x\.norm->bn")
    old = network()
    new = torch.nn.ModuleDict({"embed": old.embed, "bn": old.norm, "x": torch.nn.ModuleDict({"head": old.head})})
    new.load_state_dict(result["model"])
    assert list(result["model"]) == list(result["model_ema"]) == list(new.state_dict())
    assert result["model"]._metadata["bn"] == {"version": 2}
    assert_same(list(result["model"].values()), list(tree["model"].values()))
    assert_same(result["opt"], tree["opt"])
    assert reply["metrics"]["tensors.renamed"] == 14
    assert "goes by position" in reply["notes"][0] and not reply["warnings"]


def test_an_optimizer_that_knows_names_gets_the_new_ones():
    model = network()
    tree = {"model": model.state_dict(), "optimizer": torch.optim.SGD(model.named_parameters()).state_dict()}
    (group,) = apply(tree, "rename-keys", "--rule", "^ -> net.")[0]["optimizer"]["param_groups"]
    assert group["param_names"] == [f"net.{name}" for name, _ in model.named_parameters()]


def test_other_values_in_a_state_dict_are_renamed_with_it():
    state = {"module.a.weight": torch.ones(2), "module.a.bias": torch.ones(1), "module.a._extra_state": {"n": 1}}
    assert list(apply(state, "rename-keys", "--rule", r"^module\. ->")[0]) == ["a.weight", "a.bias", "a._extra_state"]


def test_state_dicts_are_found_under_any_name_and_at_any_depth():
    tree = {"nets": {"gen": {"w": torch.ones(1)}, "disc": {"w": torch.ones(2)}}, "step": 1}
    result, _ = apply(tree, "rename-keys", "--rule", "w -> v")
    assert [list(state) for state in result["nets"].values()] == [["v"], ["v"]]


@pytest.mark.parametrize(
    ("code", "flags", "message"),
    [
        (3, ("--rule", "^(norm|head) -> x"), "'norm.weight' and 'head.weight' both become 'x.weight'"),
        (2, ("--rule", "^norm -> x", "--rule", "^norm -> y"), "--rule '^norm' matches no key"),
        (3, ("--rule", "norm -> norm"), "matched nothing"),
        (2, ("--rule", ".+ ->"), "without a name"),
        (2, ("--rule", "norm=x"), "PATTERN -> REPLACEMENT"),
        (2, ("--rule", "(norm -> x"), "not a regular expression"),
        (2, ("--rule", r"norm -> \2"), "the replacement is wrong"),
        (2, ("--rule", "(norm) -> $1"), "not $1"),
        (2, (), "--rule is required"),
    ],
)
def test_rules_that_do_not_fit_are_refused(code, flags, message):
    assert message in refusal(code, training_checkpoint(), "rename-keys", *flags)


def test_dropped_weights_lose_their_averages_and_their_slots():
    tree = training_checkpoint()
    result, reply = apply(tree, "drop-keys", "--pattern", r"^norm\.", "--pattern", "bias$")
    assert list(result["model"]) == list(result["model_ema"]) == ["embed.weight", "head.weight"]
    assert_same(result["opt"]["state"], {0: tree["opt"]["state"][0]})
    assert result["opt"]["param_groups"][0]["params"] == [0] and not reply["warnings"]
    assert not apply(tree["model"], "drop-keys", "--pattern", "bias")[1]["warnings"]


def test_entries_are_dropped_by_path():
    tree = {**training_checkpoint(), "extra": {"a[0]": torch.ones(1)}}
    result, reply = apply(tree, "drop-keys", "--entry", "model_ema", "extra/a[0]", "epoch", "model_ema/head.bias")
    assert result["extra"] == {} and not {"model_ema", "epoch"} & result.keys() and not reply["warnings"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--pattern", "bias", "--pattern", "nope"), "'nope' matches no key"),
        (("--pattern", "^opt$"), "for the entry 'opt', use --entry"),
        (("--pattern", "."), "every key of model"),
        (("--pattern", "*.bias"), "write .*"),
        (("--pattern", "[12]"), "(?:[12])"),
        (("--pattern", ""), "not empty"),
        (("--entry", "model_emma"), "did you mean 'model_ema'"),
        (("--entry", "model", "model_ema"), "no weights"),
        ((), "give --pattern or --entry"),
    ],
)
def test_drops_that_do_not_fit_are_refused(flags, message):
    assert message in refusal(2, training_checkpoint(), "drop-keys", *flags)


@pytest.mark.parametrize("tree", [[1, 2], {"epoch": 1}, torch.ones(2)])
@pytest.mark.parametrize(
    "flags",
    [("rename-keys", "--rule", "a->b"), ("drop-keys", "--pattern", "a"), ("cast", "--dtype", "fp16"), ("use-ema",)],
)
def test_a_file_without_weights_is_refused(tree, flags):
    assert "no state dict" in refusal(2, tree, *flags)
