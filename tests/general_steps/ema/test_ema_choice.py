"""use-ema puts the right average in the right network, or refuses. The average is 2 and the raw weights are 1."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from tests.general_steps.trained import apply, offered, refusal, weights
from tests.support.checkpoints import assert_same

RAW, AVERAGE = weights(1), weights(2)
MMENGINE = {"state_dict": AVERAGE, "ema_state_dict": {"steps": torch.tensor(9), **weights(1, "module.")}}
LIGHTNING = {"state_dict": AVERAGE, "current_model_state": RAW, "averaging_state": {"n_averaged": torch.tensor(4)}}


def buffers(prefix=""):
    return {f"{prefix}ema_{key.replace('.', '_')}": tensor for key, tensor in RAW.items()}


@pytest.mark.parametrize(
    ("tree", "flags"),
    [
        ({**MMENGINE, "meta": {"mmengine_version": "0.10.7"}}, ()),
        ({**MMENGINE, "meta": {"mmengine_version": "0.10.7"}}, ("--ema-entry", "ema_state_dict")),
        ({**MMENGINE, "message_hub": {}}, ("--ema-entry", "ema_state_dict/module.*")),
        (LIGHTNING, ()),
        (LIGHTNING, ("--ema-entry", "current_model_state")),
        ({"state_dict": AVERAGE | buffers()}, ()),
        (weights(2, "module.") | buffers("module."), ()),
        ({"ema": AVERAGE}, ()),
        ({"G_ema": AVERAGE, "E_ema": AVERAGE}, ()),
        ({"state_dict": weights(2, "model_ema.")}, ()),
    ],
)
def test_an_average_that_is_in_place_is_recognised(tree, flags):
    message = refusal(2, tree, "use-ema", *flags)
    assert "already" in message and "--ema-entry" not in message


def test_mmengines_shape_without_its_name_gets_both_readings():
    message = refusal(2, MMENGINE, "use-ema")
    assert "already holds the average" in message and "other way round" in message
    (flags,) = offered(message, "--ema-entry")
    assert_same(apply(MMENGINE, "use-ema", *flags)[0]["state_dict"], RAW)


def test_torchs_own_averaged_model_is_not_taken_for_mmengines():
    model = nn.Sequential(nn.Linear(2, 2))
    model.load_state_dict(AVERAGE)
    result, _ = apply({"state_dict": RAW, "ema_state_dict": AveragedModel(model).state_dict()}, "use-ema")
    assert_same(result["state_dict"], AVERAGE)


@pytest.mark.parametrize("name", ["non_ema", "state_dict_no_ema", "ema_backup"])
def test_raw_weights_with_ema_in_their_name_are_neither_used_nor_offered(name):
    assert "--ema-entry" not in refusal(2, {"state_dict": AVERAGE, name: RAW}, "use-ema")


@pytest.mark.parametrize(
    ("tree", "names"),
    [
        ({"teacher": weights(5), "student": RAW}, ["teacher", "student"]),
        ({"model": RAW, "best model": weights(5)}, ["model", "best model"]),
        ({"state_dict": [weights(5), RAW]}, ["state_dict/0", "state_dict/1"]),
        ({"state_dict": weights(5, "a.") | weights(1, "b.")}, ["state_dict/a.*", "state_dict/b.*"]),
    ],
)
def test_several_networks_that_fit_are_named_and_each_offer_works(tree, names):
    tree = {**tree, "ema": AVERAGE}
    offers = offered(refusal(2, tree, "use-ema"), "--plain-entry")
    assert [name for _, name in offers] == names
    for flags in offers:
        changed = [row["path"] for row in apply(tree, "use-ema", *flags)[1]["ledger"] if row["action"] == "changed"]
        assert len(changed) == 2 and all(path.startswith(flags[1].rstrip("*")) for path in changed)


@pytest.mark.parametrize(
    "other",
    [{"main.weight": torch.ones(3)}, {**RAW, "0.bias": torch.ones(3)}, {"0.bias": torch.ones(2)}],
    ids=["other keys", "other shapes", "some of the keys"],
)
def test_the_one_network_that_fits_is_found_wherever_it_stands(other):
    result, _ = apply({"netD": other, "netG": RAW, "ema": AVERAGE}, "use-ema")
    assert_same(result, {"netD": other, "netG": AVERAGE, "ema": AVERAGE})


@pytest.mark.parametrize(
    "tree",
    [
        {"D": RAW, "G_ema": AVERAGE},
        {"G": {"w.weight": torch.ones(1)}, "D": RAW, "G_ema": AVERAGE},
    ],
)
def test_a_network_that_fits_by_chance_is_replaced_only_on_the_users_word(tree):
    (flags,) = offered(refusal(2, tree, "use-ema"), "--plain-entry")
    assert_same(apply(tree, "use-ema", *flags)[0]["D"]["0.bias"], AVERAGE["0.bias"])


@pytest.mark.parametrize(
    ("tree", "flags"),
    [
        ({"model": {"0.bias": RAW["0.bias"], "out.weight": torch.ones(2)}, "ema": AVERAGE}, ("--plain-entry", "model")),
        (
            {"model": RAW, "ema": AVERAGE, "vae": {"a.weight": torch.ones(3)}, "vae_ema": {"b.weight": torch.ones(3)}},
            (),
        ),
    ],
)
def test_an_ema_is_not_taken_in_part(tree, flags):
    assert "--accept ema" in refusal(3, tree, "use-ema", *flags)
    assert_same(apply(tree, "use-ema", *flags, "--accept", "ema")[0]["model"]["0.bias"], AVERAGE["0.bias"])


def test_of_several_averages_the_one_that_fits_is_used_and_the_other_named():
    result, reply = apply({"model": RAW, "ema_vae": {"x.weight": torch.ones(2)}, "modelEMA": AVERAGE}, "use-ema")
    assert_same(result["model"], AVERAGE)
    assert "ema_vae" in reply["warnings"][0]


@pytest.mark.parametrize(
    ("holder", "path"),
    [
        ({"callbacks": {"EMA": {"ema_state_dict": AVERAGE}}}, "callbacks/EMA/ema_state_dict"),
        ({"callbacks": {"EMACallback{'a/b': 1}": {"w": AVERAGE}}}, "callbacks/EMACallback{'a%2Fb': 1}/w"),
        ({"optimizer_states": [{"state": {}, "param_groups": [], "ema": AVERAGE}]}, "optimizer_states/0/ema"),
        ({"extra_state": {"ema": (AVERAGE, 0.99)}}, "extra_state/ema/0"),
    ],
)
def test_an_average_is_found_and_can_be_named_anywhere(holder, path):
    tree = {"state_dict": RAW, **holder}
    assert_same(apply(tree, "use-ema")[0], {**tree, "state_dict": AVERAGE})
    tree["ema"] = weights(3)
    assert "several EMA entries" in refusal(2, tree, "use-ema")
    assert_same(apply(tree, "use-ema", "--ema-entry", path)[0], {**tree, "state_dict": AVERAGE})


def test_hints_lead_to_an_average_under_another_name_and_offer_no_flag_that_was_given():
    tree = {"state_dict": RAW, "callbacks": {"SWA": {"average_model_state": AVERAGE}}}
    (flags,) = offered(refusal(2, tree, "use-ema"), "--ema-entry")
    assert_same(apply(tree, "use-ema", *flags)[0]["state_dict"], AVERAGE)
    message = refusal(2, tree, "use-ema", "--ema-entry", "callbacks/SWA")
    assert flags[1] in message and "--ema-entry" not in message
    assert "--plain-entry" not in refusal(2, tree, "use-ema", *flags, "--plain-entry", "nope")
    assert "--ema-entry" not in refusal(2, {"state_dict": RAW}, "use-ema")


def test_an_average_of_another_type_is_pointed_out():
    half = {key: tensor.half() for key, tensor in RAW.items()}
    assert "0.weight is now float32" in apply({"model": half, "ema": AVERAGE}, "use-ema")[1]["warnings"][0]
