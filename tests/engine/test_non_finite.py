import pytest
import torch

from tests.general_steps.trained import apply, refusal, weights
from tests.support.command_line import ok

INFINITE, BROKEN = torch.tensor(torch.inf), torch.tensor([torch.nan, 1.0])
HALF = ("cast", "--dtype", "float16")
SCORES = {"ModelCheckpoint": {"kth_value": INFINITE, "best_k_models": {"epoch=1.ckpt": INFINITE}}}


@pytest.mark.parametrize(
    ("entries", "path"),
    [
        ({"state_dict": {**weights(1), "gain": INFINITE}}, "state_dict/gain"),
        ({"critics": [{"fc.weight": BROKEN}]}, "critics/0/fc.weight"),
        ({"opt": {"state": {0: {"exp_avg": BROKEN}}, "param_groups": []}}, "opt/state/0/exp_avg"),
        ({"optimizer_states": [{"flat": [BROKEN]}]}, "optimizer_states/0/flat/0"),
        ({"callbacks": {"EMA": {"fc.weight": BROKEN}}}, "callbacks/EMA/fc.weight"),
        ({"ema": {"shadow_params": [BROKEN]}}, "ema/shadow_params/0"),
    ],
)
def test_weights_and_optimizer_state_count_and_are_named(entries, path):
    tree = {"state_dict": weights(1), **entries}
    _, reply = apply(tree, *HALF)
    assert f"The checkpoint holds 1 value of NaN or infinity, in {path}." in reply["warnings"]
    assert "non_finite" in refusal(3, tree, *HALF, "--require", "non_finite==0")


@pytest.mark.parametrize(
    "entries", [{"callbacks": SCORES}, {"best_loss": INFINITE}, {"lr_schedulers": [{"best": INFINITE}]}]
)
def test_a_best_score_does_not_count(entries):
    _, reply = apply({"state_dict": weights(1), **entries}, *HALF, "--require", "non_finite==0")
    assert not reply["warnings"] and next(iter(entries)) in reply["notes"][0]


def test_an_array_that_does_not_count_still_gets_a_warning():
    _, reply = apply({"state_dict": weights(1), "latent": BROKEN}, "rename-keys", "--rule", "0 -> 1")
    assert reply["metrics"]["non_finite"] == 0 and "infinity in latent" in reply["warnings"][0]


@pytest.mark.parametrize(("tree", "count"), [({"state_dict": weights(1), "callbacks": SCORES}, 0), ([BROKEN], 1)])
def test_an_import_counts_alike_and_counts_everything_in_a_file_without_weights(store, tree, count):
    torch.save(tree, "in.pt")
    assert ok("import", "in.pt", "--name", "net")["metrics"]["non_finite"] == count
