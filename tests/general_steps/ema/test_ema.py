from copy import deepcopy

import pytest
import torch

from tests.general_steps.trained import apply, network, refusal, training_checkpoint
from tests.support.checkpoints import assert_same

PLAIN = {"unet.fc.weight": torch.zeros(2, 2), "unet.fc.bias": torch.zeros(2)}
AVERAGED = {key: tensor + 1 for key, tensor in PLAIN.items()}
COUNTERS = {"decay": torch.tensor(0.99), "num_updates": torch.tensor(7), "initted": torch.tensor(True)}


def under(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def test_the_ema_weights_become_the_models_and_are_stored_once():
    tree = training_checkpoint()
    result, reply = apply(tree, "use-ema", "--keep-original")
    assert_same(dict(result["model"]), tree["model_ema"])
    assert_same(result["raw_state_dict"], tree["model"])
    assert result["model"]._metadata == tree["model"]._metadata
    assert result["model"]["head.bias"].data_ptr() == result["model_ema"]["head.bias"].data_ptr()
    assert "belongs to the plain weights" in reply["warnings"][0]
    assert "already shares" in refusal(3, result, "use-ema")


def test_a_wrapped_ema_of_the_parameters_alone_keeps_the_plain_buffers():
    model = network()
    ema = {f"module.{key}": tensor.detach() + 1 for key, tensor in model.named_parameters(remove_duplicate=False)}
    result, reply = apply({"state_dict": model.state_dict(), "ema": {"n_averaged": torch.tensor(3), **ema}}, "use-ema")
    model.load_state_dict(result["state_dict"])
    assert model.norm.weight.tolist() == [2.0] * 4
    assert "lacks 3 keys" in reply["warnings"][0]


def test_the_ema_replaces_its_namesake():
    tree = {name: {"fc.weight": torch.full((2,), float(number))} for number, name in enumerate(("d", "g", "g_ema"))}
    result, _ = apply(tree, "use-ema")
    assert [state["fc.weight"][0] for state in result.values()] == [0, 2, 2]


def test_an_ema_under_another_name_can_be_named():
    tree = {"model": {"fc.weight": torch.zeros(2)}, "swa": {"fc.weight": torch.ones(2)}}
    assert "--ema-entry" in refusal(2, tree, "use-ema")
    assert apply(tree, "use-ema", "--ema-entry", "swa")[0]["model"]["fc.weight"].all()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"ema_state_dict": None}, "no EMA weights"),
        ({"ema": {"other.weight": torch.ones(2)}}, "not have the model's keys"),
        ({"ema": dict.fromkeys(("fc.weight", "a.weight", "b.weight"), torch.ones(2))}, "not have the model's keys"),
        ({"ema": {"fc.weight": torch.ones(3)}}, "float32[3], not float32[2]"),
        ({"ema": {"fc.weight": torch.ones(2)}, "ema_slow": {"fc.weight": torch.ones(2)}}, "several EMA entries"),
    ],
)
def test_an_ema_that_does_not_fit_is_refused(entries, message):
    assert message in refusal(2, {"model": {"fc.weight": torch.zeros(2)}, **entries}, "use-ema")


@pytest.mark.parametrize(
    ("plain", "ema"),
    [
        ("model.", under("model_ema.", {key.replace(".", ""): item for key, item in AVERAGED.items()} | COUNTERS)),
        ("model.", under("ema_model.", AVERAGED)),
        ("net.", under("ema.module.", AVERAGED)),
        ("module.net.", under("module.EMA.", AVERAGED)),
        ("_orig_mod.net.", under("_orig_mod.ema.", AVERAGED)),
        ("net.", under("ema.", under("ema_model.", AVERAGED) | under("online_model.", PLAIN) | COUNTERS)),
        ("", under("ema.", AVERAGED)),
    ],
    ids=[
        "latent diffusion",
        "a copy",
        "AveragedModel",
        "DistributedDataParallel",
        "compiled",
        "ema-pytorch",
        "of the whole model",
    ],
)
@pytest.mark.parametrize("is_bare", [False, True])
def test_an_ema_that_is_a_module_of_the_model_replaces_the_one_that_it_averages(plain, ema, is_bare):
    rest = {"vae.conv.weight": torch.full((3,), 5.0), **ema}
    state, expected = under(plain, PLAIN) | rest, under(plain, AVERAGED) | rest
    expected |= {key: tensor for key, tensor in under("ema.online_model.", AVERAGED).items() if key in state}
    result, _ = apply(state if is_bare else {"state_dict": state}, "use-ema")
    assert_same(result, expected if is_bare else {"state_dict": expected})


def test_an_entry_from_ema_pytorch_gives_its_average_and_not_its_live_copy():
    ema = COUNTERS | under("online_model.", PLAIN) | under("ema_model.", AVERAGED)
    assert_same(apply({"model": PLAIN, "ema": ema}, "use-ema")[0]["model"], AVERAGED)


def test_among_modules_that_fit_only_the_namesake_is_replaced():
    plain = under("critic.", deepcopy(PLAIN)) | under("actor.", PLAIN)
    result, _ = apply(plain | under("ema_actor.", AVERAGED), "use-ema")
    assert_same(result, plain | under("actor.", AVERAGED) | under("ema_actor.", AVERAGED))
    assert "any of critic.*, actor.*" in refusal(2, plain | under("ema.", AVERAGED), "use-ema")


def test_one_of_several_averaged_modules_can_be_named():
    tree = {"state_dict": under("net.", PLAIN) | under("ema_fast.", PLAIN) | under("ema_slow.", AVERAGED)}
    assert "state_dict/ema_fast.*, state_dict/ema_slow.*" in refusal(2, tree, "use-ema")
    result, _ = apply(tree, "use-ema", "--ema-entry", "state_dict/ema_slow.*", "--keep-original")
    assert_same(result["state_dict"], tree["state_dict"] | under("net.", AVERAGED))
    assert_same(result["raw_state_dict"], tree["state_dict"])


def test_a_bare_state_dict_cannot_keep_the_original():
    assert "no room" in refusal(2, PLAIN | under("ema.", AVERAGED), "use-ema", "--keep-original")


def test_a_codebooks_running_averages_are_not_taken_for_an_ema():
    state = {"quantizer.w": torch.zeros(2), "quantizer.ema_w": torch.ones(2), "ema_count": torch.ones(2)}
    assert "no EMA weights" in refusal(2, state, "use-ema")


def test_an_ema_kept_as_a_list_is_refused_for_what_it_is():
    tree = {"model": PLAIN, "ema": {"decay": 0.99, "shadow_params": list(AVERAGED.values())}}
    assert "ema/shadow_params lists its tensors without names" in refusal(2, tree, "use-ema")
