"""What follows a change of keys, and what is refused because it cannot."""

import itertools
import random
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file
from torch import nn

from examples import make_jasper
from modelops.checkpoint.slots import Slot, assignment
from modelops.tensors.tensor import Tensor
from tests.general_steps.trained import apply, refusal, weights
from tests.support.checkpoints import assert_same
from tests.support.command_line import fails, ok

STRIP = ("--apply", "strip-training-state")
OWN = """
from modelops import Effects, step

@step("own", revision=1, effects=Effects(renames="*", changes="*", drops="*", adds="*"))
def own(checkpoint):
    "Change the model, and nothing else."
    old = checkpoint.get("model")
    return checkpoint.with_entries({"model": %s})
"""


def stepped(names, frozen="", bias=True, kind=torch.optim.Adam, groups=None):
    """Equal layers, whose moments tell the parameters apart."""
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=bias) for name in names})
    trained = [item for key, item in model.named_parameters() if key[0] not in frozen]
    optimizer = kind([{"params": model[name].parameters()} for name in groups] if groups else trained)
    for number, parameter in enumerate(trained, 1):
        parameter.grad = torch.full_like(parameter, 10.0 * number)
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def moments(tree):
    saved = tree["optimizer"]
    slots = [slot for group in saved["param_groups"] for slot in group["params"]]
    return [round(saved["state"][slot]["exp_avg"].flatten()[0].item()) for slot in slots]


def recipe(*rules):
    Path("r.yaml").write_text(yaml.safe_dump({"steps": [{"step": "remap", "with": {"rules": list(rules)}}]}))
    return "transform", "--model", "in.pt", "--recipe", "r.yaml", "--output", "out.pt"


def test_assignments_agree_with_trying_them_all():
    chance = random.Random(0)
    for _ in range(300):
        shapes = [(chance.randint(1, 3),) for _ in range(chance.randint(1, 6))]
        wanted = [[(chance.randint(1, 3),) for _ in range(chance.randint(0, 2))] for _ in range(2)]
        dealt = (
            [[index for index, owner in enumerate(owners) if owner == group] for group in range(2)]
            for owners in itertools.product(range(3), repeat=len(shapes))
        )
        fits = [deal for deal in dealt if [[shapes[index] for index in group] for group in deal] == wanted]
        groups = [[Slot(0, {"exp_avg": Tensor.from_numpy(torch.ones(it).numpy())}) for it in run] for run in wanted]
        assert assignment(groups, shapes) == ("several" if len(fits) > 1 else fits[0] if fits else None)


def test_a_frozen_layer_among_equals_has_to_be_named():
    tree, drop = stepped("abc", frozen="a"), ("drop-keys", "--pattern", r"^b\.")
    said = refusal(3, tree, *drop)
    assert "several ways" in said and "`untrained`" in said and "strip-training-state" in said
    assert "--accept" not in said
    assert moments(apply(tree, *drop, "--untrained", r"^a\.")[0]) == [3, 4]
    result, reply = apply(tree, *drop, *STRIP)
    assert list(result) == ["model"] and not reply["notes"]


def test_where_both_orders_fit_the_user_says_which():
    tree, drop = stepped("ba", bias=False), ("drop-keys", "--entry", "model/a.weight")
    assert "slots: sorted" in refusal(3, tree, *drop)
    assert moments(apply(tree, *drop, "--slots", "declared")[0]) == [1]
    assert moments(apply(tree, *drop, "--slots", "sorted")[0]) == [2]


def test_no_binding_is_needed_where_no_slot_changes():
    tree = stepped("abc", frozen="a")
    tree["model"]["table"] = torch.ones(3, 3)
    result, _ = apply(tree, "drop-keys", "--pattern", "table", "--apply", "rename-keys", "--rule", "^ -> net.")
    assert_same(result["optimizer"], tree["optimizer"])


def test_layers_that_trade_names_take_their_moments_along():
    result, _ = apply(stepped("ab"), "rename-keys", "--rule", r"^a\. -> x.", r"^b\. -> a.", r"^x\. -> b.")
    assert next(iter(result["model"])) == "a.weight" and moments(result) == [3, 4, 1, 2]


def test_layers_that_a_remap_swaps_take_their_moments_along():
    torch.save(old := stepped("ab"), "in.pt")
    job = recipe({"from": {"a.<p>": "x ...", "b.<p>": "y ..."}, "to": {"b.<p>": "x ...", "a.<p>": "y ..."}})
    assert "--reverse restores the keys, shapes and order." in ok(*job)["notes"]
    result = torch.load("out.pt")
    assert list(result["model"]) == list(old["model"]) and moments(result) == [3, 4, 1, 2]
    assert torch.equal(result["model"]["a.weight"], old["model"]["b.weight"])


def test_numbered_layers_that_would_stand_out_of_order_need_the_new_codes_order():
    torch.save(stepped("01"), "in.pt")
    assert "`like`" in fails(3, *recipe({"from": "<i>.<p>", "to": "<2-i>.<p>", "for": {"i": 2}}))


def test_a_copied_parameter_gets_a_slot_and_moments_of_its_own():
    torch.save(stepped("a"), "in.pt")
    ok(*recipe({"from": {"a.<p>": "..."}, "to": {"a.<p>": "...", "b.<p>": "..."}}))
    result = torch.load("out.pt")
    assert moments(result) == [1, 2, 1, 2]
    assert len({item.data_ptr() for slot in result["optimizer"]["state"].values() for item in slot.values()}) == 12


def test_a_familys_conversion_keeps_an_optimizer_that_has_no_state_yet():
    tree = make_jasper.checkpoint()
    tree["optimizer"]["state"] = {}
    tree["state_dict"] = {"audio_preprocessor.featurizer.window": torch.ones(320), **tree["state_dict"]}
    torch.save(tree, "in.pt")
    ok("transform", "--model", "in.pt", "--to", "v2", "--output", "out.pt")
    assert_same(torch.load("out.pt")["optimizer"], tree["optimizer"])


def test_each_of_two_optimizers_follows_its_own_network():
    other = nn.Linear(3, 5)
    (optimizer := torch.optim.Adam(other.parameters())).zero_grad()
    other(torch.ones(3)).sum().backward()
    optimizer.step()
    tree = {**stepped("ab"), "critic": other.state_dict(), "critic_optimizer": optimizer.state_dict()}
    result, _ = apply(tree, "drop-keys", "--pattern", r"^a\.")
    assert moments(result) == [3, 4]
    assert_same(result["critic_optimizer"], tree["critic_optimizer"])


JOIN = {"from": {"a.<p>": "a ...", "b.<p>": "b ..."}, "to": {"ab.<p>": "(a+b) ..."}}


def behind_by_a_step():
    tree = stepped("ab")
    tree["optimizer"]["state"][0]["step"] += 1
    return tree


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (behind_by_a_step, "whose step differs"),
        (lambda: stepped("ab", kind=torch.optim.Adafactor), "does not have its shape"),
        (lambda: stepped("ab", groups="ab"), "several ways"),
    ],
)
def test_a_join_that_the_optimizer_cannot_make_is_refused(make, reason):
    torch.save(make(), "in.pt")
    assert reason in fails(3, *recipe(JOIN))


def test_added_rows_have_no_moments_and_are_filled_in_the_averages():
    tree = stepped("a")
    tree |= {"shadow_params": list(weights(2).values()), "callbacks": {"EMA": {"a.weight": torch.full((2, 2), 3.0)}}}
    torch.save(tree, "in.pt")
    ok(
        *recipe(
            {"from": {"a.<p>": "n ..."}, "to": {"a.<p>": "(n+new) ..."}, "sizes": {"new": 1}, "fill": {"new": "mean"}}
        )
    )
    result = torch.load("out.pt")
    assert result["optimizer"]["state"][1]["exp_avg"].tolist() == pytest.approx([2, 2, 0])
    assert result["shadow_params"][1].tolist() == [2, 2, 2]
    assert_same(result["callbacks"]["EMA"], {"a.weight": torch.full((3, 2), 3.0)})


@pytest.mark.parametrize(
    "shape",
    [
        lambda of: {"model": of(1), "avg": {"n_averaged": torch.tensor(3)} | of(2, "module.")},
        lambda of: {"model": of(1, "module."), "model_ema": of(2)},
        lambda of: {"model": of(1), "ema": of(1, "online_model.") | of(2, "ema_model.") | {"step": torch.tensor(3)}},
        lambda of: {"state_dict": of(1), "callbacks": {"SWA": {"average_model_state": of(2)}}},
        lambda of: {
            "state_dict": of(1),
            "optimizer_states": [{"opt": {"state": {}, "param_groups": []}, "ema": of(2)}],
        },
        lambda of: {"state_dict": of(1, "model.") | of(2, "model_ema.module.")},
        lambda of: {"state_dict": of(1, "model.") | {f"model_ema.{k.replace('.', '')}": v for k, v in of(2).items()}},
    ],
    ids=["AveragedModel", "DDP", "ema-pytorch", "callback", "wrapper", "module", "latent diffusion"],
)
def test_an_average_follows_however_it_spells_its_keys(shape):
    def layers(*names):
        return lambda value, prefix="": {k: v for name in names for k, v in weights(value, prefix + name).items()}

    tree, start = shape(layers("old.", "rest.")), r"^((?:module\.|model\.)?)old\."
    assert_same(apply(tree, "rename-keys", "--rule", rf"{start} -> \1new.")[0], shape(layers("new.", "rest.")))
    assert_same(apply(tree, "drop-keys", "--pattern", start)[0], shape(layers("rest.")))


def test_a_rule_that_only_a_copy_matches_is_for_that_copy():
    tree = {"model": weights(1), "ema": weights(2, "module.")}
    assert_same(apply(tree, "rename-keys", "--rule", r"^module\. ->")[0], {"model": weights(1), "ema": weights(2)})


def test_a_wrappers_listed_average_follows_with_its_optimizer():
    tree = stepped("ab")
    wrapper = {"opt": tree.pop("optimizer"), "ema": (*weights(2).values(), *weights(3).values())}
    result, _ = apply({**tree, "optimizer_states": [wrapper]}, "drop-keys", "--pattern", r"^a\.")
    assert_same(result["optimizer_states"][0]["ema"], tuple(weights(3).values()))


def test_master_weights_in_another_form_are_refused_and_stripped():
    tree = stepped("ab")
    tree["optimizer"] = {"optimizer_state_dict": tree["optimizer"], "fp32_from_fp16": [[torch.ones(12)]]}
    assert "not in torch's form" in refusal(3, tree, "drop-keys", "--pattern", r"^a\.")
    assert list(apply(tree, "drop-keys", "--pattern", r"^a\.", *STRIP)[0]) == ["model"]


def test_a_trainers_optimizer_file_is_refused_only_where_a_slot_would_change():
    tree = stepped("ab")
    Path("run").mkdir()
    save_file(tree["model"], "run/model.safetensors")
    torch.save(tree["optimizer"], "run/optimizer.pt")
    Path("run/config.json").write_text('{"model_type": "toy"}')
    job = ("transform", "--model", "run", "--output", "out", "--overwrite", "--accept", "load", "--apply")
    said = fails(3, *job, "drop-keys", "--pattern", r"^a\.")
    assert "optimizer.pt" in said and "strip-training-state" in said
    ok(*job, "rename-keys", "--rule", "^a -> c")
    assert Path("out/optimizer.pt").exists()
    ok(*job, "drop-keys", "--pattern", r"^a\.", *STRIP)
    assert not Path("out/optimizer.pt").exists()


def own(tree, model):
    Path("own.py").write_text(OWN % model)
    return tree, "own", "--plugin", "own.py"


@pytest.mark.parametrize(
    "model",
    [
        '{key: old[key] for key in ("b.weight", "b.bias")}',
        '{key: old[key] for key in ("b.weight", "b.bias", "a.weight", "a.bias")}',
        '{**old, "a.bias": old["a.bias"].map(lambda values: values[:1], shape=[1])}',
    ],
    ids=["dropped", "reordered", "resized"],
)
def test_an_own_step_cannot_leave_the_optimizer_behind(model):
    said = refusal(3, *own(stepped("ab"), model))
    assert "own changed" in said and "strip-training-state" in said and "--accept" not in said
    assert list(apply(*own(stepped("ab"), model), *STRIP)[0]) == ["model"]


def test_an_own_step_that_changes_only_values_and_names_passes():
    model = '{f"net.{key}": item.map(lambda values: 2 * values) for key, item in old.items()}'
    assert moments(apply(*own(stepped("ab"), model))[0]) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ('{key.replace("a.0", "c.0"): item for key, item in old.items()}', "still has a.0.weight"),
        ("dict(zip(old, [*old.values()][2:] + [*old.values()][:2]))", "the average of another weight"),
        ('{**old, "extra.bias": old["a.0.bias"].map(abs)}', "lacks extra.bias"),
    ],
)
def test_an_own_step_cannot_leave_an_average_behind(model, reason):
    job = own({"model": weights(1, "a.") | weights(2, "b."), "ema": weights(3, "a.") | weights(4, "b.")}, model)
    said = refusal(3, *job)
    assert reason in said and "--accept ema" in said
    assert_same(apply(*job, "--accept", "ema")[0]["ema"], job[0]["ema"])


@pytest.mark.parametrize(
    ("slots", "reason"), [((2, 3), None), ((0, 2), "slots do not fit"), ((0, 1), "slot of a weight that is gone")]
)
def test_an_own_step_that_sees_to_the_optimizer_itself_must_keep_the_right_slots(slots, reason):
    optimizer = (
        f'{{"state": dict(enumerate(checkpoint.get("optimizer")["state"][slot] for slot in {slots})), '
        '"param_groups": [{**checkpoint.get("optimizer")["param_groups"][0], "params": [0, 1]}]}'
    )
    model = '{key: old[key] for key in ("b.weight", "b.bias")}'
    job = own(stepped("ab"), f'{model}, "optimizer": {optimizer}')
    if reason is None:
        assert moments(apply(*job)[0]) == [3, 4]
    else:
        assert reason in refusal(3, *job)


def flipping(expression):
    """The new model of an own step that computes the first layer's weight by `expression`."""
    return f'{{**old, "a.weight": old["a.weight"].map(lambda values: {expression})}}'


@pytest.mark.parametrize("later", [(), ("--apply", "cast", "--dtype", "float16")])
@pytest.mark.parametrize("expression", ["values[::-1]", "values.T"])
def test_an_own_step_cannot_shuffle_a_weight_and_leave_its_moments(expression, later):
    job = own(stepped("ab"), flipping(expression))
    said = refusal(3, *job, *later)
    assert "the elements of model/a.weight have moved, but not in 'optimizer'" in said and "--accept" not in said
    assert list(apply(*job, *later, *STRIP)[0]) == ["model"]


def test_an_own_step_may_compute_new_values_under_an_optimizer():
    tree = stepped("ab")
    found, reply = apply(*own(tree, flipping("values * 2")))
    assert torch.equal(found["model"]["a.weight"], tree["model"]["a.weight"] * 2)
    assert {check["name"]: check["outcome"] for check in reply["checks"]}[
        "the moments lie as the weights do"
    ] == "passed"


def test_an_own_step_may_shuffle_the_moments_and_the_average_with_the_weights():
    tree = stepped("ab")
    tree["ema"] = {key: item + 1 for key, item in tree["model"].items()}
    everything = "checkpoint.map_tensors(lambda _, it: it.map(lambda values: values[::-1]) if it.shape else it)"
    Path("own.py").write_text(OWN.partition("    old =")[0] + f"    return {everything}")
    found, _ = apply(tree, "own", "--plugin", "own.py")
    assert all(torch.equal(found[entry]["a.weight"], tree[entry]["a.weight"].flip(0)) for entry in ("model", "ema"))


@pytest.mark.parametrize("as_list", [False, True])
def test_an_own_step_cannot_shuffle_a_weight_and_leave_its_average(as_list):
    model = stepped("ab")["model"]
    average = {key: item + 1 for key, item in model.items()}
    job = own(
        {"model": model, "ema": {"shadow_params": [*average.values()]} if as_list else average}, flipping("values.T")
    )
    assert "--accept ema" in refusal(3, *job)
    assert torch.equal(apply(*job, "--accept", "ema")[0]["model"]["a.weight"], model["a.weight"].T)


@pytest.mark.parametrize(
    "job",
    [
        ("transform", "--model", "run", *STRIP, "--output", "out"),
        ("transform", "--model", "run", "--output", "out.safetensors"),
        ("pull", "run", "--as", "torch", "--output", "kept"),
    ],
)
def test_a_schedule_free_optimizer_in_a_trainers_file_counts_too(job):
    Path("run").mkdir()
    Path("run/config.json").write_text('{"model_type": "toy"}')
    save_file(weights(1), "run/model.safetensors")
    state = {number: {"z": value} for number, value in enumerate(weights(0).values())}
    for is_training in (True, False):
        torch.save(
            {"state": state, "param_groups": [{"params": [0, 1], "train_mode": is_training}]}, "run/optimizer.pt"
        )
        if is_training and "kept" not in job:
            assert "'optimizer.pt' was saved in training mode" in fails(3, *job)
        else:
            ok(*job, "--overwrite")
    assert Path("kept/optimizer.pt").exists() == ("kept" in job)


@pytest.mark.parametrize("flags", [("strip-training-state",), ("drop-keys", "--entry", "optimizer")])
def test_a_schedule_free_optimizer_stays_while_it_is_in_training_mode(flags):
    state = {number: {"z": value} for number, value in enumerate(weights(0).values())}
    group = {"params": [0, 1], "train_mode": True}
    tree = {"model": weights(1), "optimizer": {"state": state, "param_groups": [group]}}
    assert "--accept training-mode" in refusal(3, tree, *flags)
    group["train_mode"] = False
    assert_same(apply(tree, *flags)[0], {"model": weights(1)})


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_graft_keeps_the_ties_of_the_base_and_so_its_slots(is_tied):
    net, values = torch.nn.ModuleDict({name: torch.nn.Linear(3, 3, bias=False) for name in "abc"}), torch.rand(3, 3)
    if is_tied:
        net.c.weight = net.a.weight
    optimizer = torch.optim.AdamW(net.parameters())
    sum(weight.square().sum() for weight in net.parameters()).backward()
    optimizer.step()
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, "in.pt")
    torch.save({"a.weight": values, "c.weight": values.clone() if is_tied else values}, "donor.pt")
    ok("transform", "--model", "in.pt", "--apply", "graft", "--donor", "donor.pt", "--take", ".", "--output", "out.pt")
    found = torch.load("out.pt")
    a, c = found["model"]["a.weight"], found["model"]["c.weight"]
    assert torch.equal(a, values) and torch.equal(c, values) and (a.data_ptr() == c.data_ptr()) == is_tied
    optimizer.load_state_dict(found["optimizer"])
    assert [weight is net.b.weight for weight in optimizer.state] == [True]
