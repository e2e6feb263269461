"""Checkpoints whose parts are easily mistaken for one another."""

import pytest
import torch

from tests.general_steps.trained import apply, refusal, weights
from tests.support.checkpoints import assert_same
from tests.support.command_line import fails

FLAT = weights(3, "optimizer.state.exp_avg.")
PIPELINE = {"unet": weights(1), "vae": weights(2), "tiny_vae": weights(3)}


def test_flat_optimizer_keys_and_counters_are_not_weights():
    tree = weights(1) | FLAT | {"epoch": 3}
    assert_same(apply(tree, "strip-training-state")[0], weights(1) | {"epoch": 3})
    assert_same(apply({"model": tree}, "strip-training-state")[0], {"model": weights(1) | {"epoch": 3}})
    assert apply(tree, "cast", "--dtype", "float16")[0]["optimizer.state.exp_avg.0.bias"].dtype == torch.float32
    assert "flat keys" in refusal(3, tree, "rename-keys", "--rule", "^ -> net.")


def test_mmengines_schedulers_are_training_state():
    tree = {"state_dict": weights(1), "param_schedulers": [{"last_step": 3, "base_values": [0.1]}]}
    assert list(apply(tree, "strip-training-state")[0]) == ["state_dict"]


def test_placeholders_are_refused_under_any_entry():
    tree = {"nets": {"generator": {"a.weight": torch.empty(0), "a.bias": torch.ones(3)}}}
    assert "ZeRO-3" in refusal(2, tree, "cast", "--dtype", "float16")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("vae/", {"vae/0.weight", "vae/0.bias"}),
        ("^(vae|unet)/.*bias", {"unet/0.bias", "vae/0.bias"}),
        ("vae/|bias", {"vae/0.weight", "vae/0.bias", "unet/0.bias", "tiny_vae/0.bias"}),
    ],
)
def test_keep_can_name_a_network(pattern, expected):
    result, _ = apply(PIPELINE, "cast", "--dtype", "float16", "--keep", pattern)
    kept = {f"{name}/{key}" for name in result for key, item in result[name].items() if item.dtype == torch.float32}
    assert kept == expected


def test_rules_and_drops_can_name_a_network():
    for rule in ("vae/ -> net.", "vae/0 -> vae/net.0"):
        assert_same(apply(PIPELINE, "rename-keys", "--rule", rule)[0], PIPELINE | {"vae": weights(2, "net.")})
    result, _ = apply(PIPELINE, "drop-keys", "--pattern", "vae/.*bias")
    assert [len(state) for state in result.values()] == [2, 1, 2]
    assert "matches no key" in refusal(2, PIPELINE, "drop-keys", "--pattern", "vae")


def test_the_average_reaches_a_second_name_and_ema_pytorchs_live_copy():
    raw = weights(1)
    state = {f"{prefix}{key}": item for prefix in ("model.", "alias.") for key, item in raw.items()}
    ema = weights(1, "online_model.") | weights(2, "ema_model.")
    result, _ = apply({"state_dict": state, "ema": ema}, "use-ema", "--plain-entry", "state_dict/model.*")
    assert all((item == 2).all() for state in result.values() for item in state.values())


def test_another_average_that_shares_the_plain_tensors_stays():
    raw = weights(1)
    state = {f"{prefix}{key}": item for prefix in ("model.", "ema_a.") for key, item in raw.items()}
    result, _ = apply(state | weights(2, "ema_b."), "use-ema", "--ema-entry", "ema_b.*")
    assert [result[f"{name}.0.bias"][0] for name in ("model", "ema_a")] == [2, 1]


@pytest.mark.parametrize(("averaged", "expected"), [(0.0, 5), (4.0, 4)], ids=["untrained", "only its counter is"])
def test_statistics_are_taken_only_if_they_have_seen_data(averaged, expected):
    def norm(mean, count):
        statistics = {"running_mean": torch.full((2,), mean), "running_var": torch.ones(2)}
        return {f"bn.{key}": item for key, item in (statistics | {"num_batches_tracked": torch.tensor(count)}).items()}

    result, _ = apply({"model": weights(1) | norm(5.0, 40), "ema": weights(2) | norm(averaged, 0)}, "use-ema")
    assert (result["model"]["0.bias"][0], result["model"]["bn.running_mean"][0]) == (2, expected)


def test_safetensors_does_not_strand_schedule_free_weights():
    state = {number: {"z": value} for number, value in enumerate(weights(0).values())}
    optimizer = {"state": state, "param_groups": [{"params": list(state), "train_mode": True}]}
    torch.save({"model": weights(1), "optimizer": optimizer}, "in.pt")
    assert "--accept training-mode" in fails(3, "transform", "--model", "in.pt", "--output", "out.safetensors")
