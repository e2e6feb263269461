"""`--fits` looks at the EMA and the optimizer too."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.checkpoint.test_anatomy import stepped
from tests.general_steps.trained import apply, refusal, weights

FITS = ("--fits", "fresh.pt")


@pytest.mark.parametrize("beside", [{}, {"ema": weights(0, "module.new.")}], ids=["alone", "with an EMA"])
def test_an_ema_that_the_rule_missed_does_not_fit(beside):
    torch.save({"model": weights(0, "new."), **beside}, "fresh.pt")
    tree = {"model": weights(1, "old."), "ema": weights(2, "module.old.")}
    assert "ema has 2 unexpected" in refusal(
        3, tree, "rename-keys", "--rule", "^old -> new", r"^module\.old -> module.older", *FITS
    )
    assert "module.new.0.bias" in apply(tree, "rename-keys", "--rule", "old -> new", *FITS)[0]["ema"]


def test_another_order_fits_only_without_the_optimizer():
    old, new = (nn.ModuleDict({name: nn.Linear(2, 2) for name in names}) for names in ("ab", "ba"))
    tree = {"model": old.state_dict(), "optimizer": stepped(old.parameters())}
    job = (tree, "cast", "--dtype", "float16")
    torch.save(new.state_dict(), "fresh.pt")
    assert "misaligned: a.bias comes before b.weight" in refusal(3, *job, *FITS)
    assert list(apply(*job, "--apply", "strip-training-state", *FITS)[0]) == ["model"]
    torch.save(old.state_dict(), "fresh.pt")
    assert "optimizer" in apply(*job, *FITS)[0]
    save_file(old.state_dict(), "fresh.safetensors")
    assert "in no known order" in str(apply(*job, "--fits", "fresh.safetensors")[1]["checks"])
