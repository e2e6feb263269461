"""The contract helper: every built-in step passes it, and each way of breaking the contract fails it."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

from examples import make_jasper, make_singer
from modelops import Checkpoint, Effects, InputError, Layout, Metric, Tensor, step
from modelops.jobs.plugins.installed import catalogue
from modelops.testing import check_step
from tests.general_steps.lora.adapters import write_by_hand
from tests.general_steps.trained import training_checkpoint
from tests.support.cases import DATA


def singer():
    make_singer.write_experiment(Path("singer"))
    return "singer"


def stylegan(name):
    return lambda: DATA / "stylegan" / name / "input.pkl"


def converted_stylegan():
    return check_step("stylegan-tf-to-pytorch", stylegan("tf_ada_options")())


def with_other():
    torch.save({"fc.weight": torch.zeros(4, 3)}, "other.pt")
    return {"fc.weight": torch.ones(4, 3)}


def with_adapter():
    write_by_hand()
    return "base.pt"


FILLS = ("zeros", "random", "mean", "mean-kept", "cyclic")
CONTRACTS = [
    ("jasper-v1-to-v2", make_jasper.checkpoint, {"sidecars": {"jasper.toml": make_jasper.config().encode()}}),
    *(("spk-embed", singer, {"drop": "bass,3", "fill": fill}) for fill in FILLS),
    ("rename-keys", training_checkpoint, {"rule": "^norm -> bn"}),
    ("drop-keys", training_checkpoint, {"pattern": "bias", "entry": "opt"}),
    ("cast", training_checkpoint, {"dtype": "bfloat16"}),
    ("average", with_other, {"other": "other.pt", "weights": "2,1"}),
    ("merge-adapter", with_adapter, {"adapter": "adapter"}),
    ("remap", training_checkpoint, {"rules": [{"from": "norm.<p>", "to": "bn.<p>"}]}),
    ("edit-config", training_checkpoint, {"fields": "size=2", "sidecars": {"config.json": b"{}"}}),
    ("graft", with_other, {"donor": "other.pt", "take": "fc"}),
    ("fold-weight-norm", lambda: {"weight_g": torch.ones(2, 1), "weight_v": torch.ones(2, 3)}, {}),
    ("use-ema", training_checkpoint, {}),
    ("use-ema", make_jasper.checkpoint, {"keep_original": True}),
    ("strip-training-state", training_checkpoint, {}),
    ("strip-training-state", singer, {}),
    ("stylegan-tf-to-pytorch", stylegan("tf_ada_options"), {"force_fp16": True}),
    ("stylegan-pickle-to-pytorch", stylegan("pt_ada"), {}),
    ("force-fp16", converted_stylegan, {}),
    ("use-ema", converted_stylegan, {}),
    ("cast", converted_stylegan, {"dtype": "float16"}),
    ("strip-training-state", converted_stylegan, {}),
]


@pytest.mark.parametrize(("name", "make", "params"), CONTRACTS, ids=[contract[0] for contract in CONTRACTS])
def test_a_built_in_step_keeps_its_contract(name, make, params):
    assert check_step(name, make(), **params).tensors()


def test_every_built_in_step_has_a_contract_case():
    built_in = {name for name, item in catalogue().steps.items() if item.function.__module__.startswith("modelops.")}
    assert built_in == {contract[0] for contract in CONTRACTS}


def doubled(checkpoint, function=lambda values: values * 2):
    return checkpoint.with_entries({"w": checkpoint.tree["w"].map(function)})


def in_place(checkpoint):
    checkpoint.tree["w"] = doubled(checkpoint).tree["w"]
    return checkpoint


_calls = itertools.count()
BREACHES = {
    "changed the checkpoint that it was given": in_place,
    "it is not pure: it changed": lambda checkpoint: checkpoint.tree["log"].append(1) or doubled(checkpoint),
    "opened log.txt": lambda checkpoint: (Path("log.txt").write_text(""), doubled(checkpoint))[1],
    "test_testing.py": lambda checkpoint: doubled(checkpoint, lambda values: values * len(Path(__file__).read_bytes())),
    "called os.mkdir": lambda checkpoint: Path("cache").mkdir(exist_ok=True) or doubled(checkpoint),
    "not repeatable: tensor w differs": lambda checkpoint: checkpoint.with_entries(
        {"w": Tensor.from_numpy(np.random.default_rng().random(2))}
    ),
    "different bytes when it was read again": lambda checkpoint: doubled(checkpoint, lambda w: w + next(_calls)),
    "metrics, notes or warnings differ": lambda checkpoint: doubled(checkpoint).with_findings(
        Metric("n", next(_calls))
    ),
    "undeclared: dropped log": lambda checkpoint: doubled(checkpoint).without_entries("log"),
    "matched nothing": lambda checkpoint: checkpoint,
    "no new NaN": lambda checkpoint: doubled(checkpoint, lambda values: values * np.nan),
    "where it declared": lambda checkpoint: doubled(checkpoint, lambda values: values[:1]),
    "not a Checkpoint": lambda checkpoint: None,
}


@pytest.mark.parametrize(("message", "function"), BREACHES.items(), ids=BREACHES)
def test_a_breach_is_found_and_named(message, function):
    with pytest.raises(AssertionError, match=message):
        check_step(step("mine", revision=1, effects=Effects(changes="w"))(function), {"w": torch.ones(2), "log": []})


def test_a_step_and_layout_need_not_be_installed_and_the_result_can_be_examined():
    mine = step("mine", revision=1, effects=Effects(changes="w"), accepts="my:*")(
        lambda checkpoint: doubled(checkpoint)
    )
    source = Checkpoint({"w": Tensor.from_numpy(np.ones(2))})
    assert check_step(mine, source, layouts=[Layout("my:v1", bool)]).tree["w"].numpy().tolist() == [2, 2]
    with pytest.raises(InputError, match="works on my"):
        check_step(mine, source)
    assert not list(Path().iterdir())
