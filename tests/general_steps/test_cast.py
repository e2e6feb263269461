from pathlib import Path

import numpy as np
import pytest
import torch

from modelops.base.limits import CHUNK_BYTES
from tests.general_steps.trained import apply, offered, refusal, training_checkpoint
from tests.support.checkpoints import assert_same
from tests.support.command_line import ok

TYPES = ("float32", "float16", "bfloat16")


@pytest.mark.parametrize(
    ("source", "target"), [(source, target) for source in ("float64", *TYPES) for target in TYPES if source != target]
)
def test_every_bit_is_what_torch_gives(source, target):
    torch.manual_seed(0)
    values = torch.randn(50_000, dtype=torch.float64) * 10 ** torch.empty(50_000).uniform_(-10, 3)
    ties = torch.tensor(
        [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 2**-11 + 2**-30, -0.0, torch.inf], dtype=torch.float64
    )
    weight = torch.cat([values, ties]).to(getattr(torch, source))
    result, _ = apply({"weight": weight}, "cast", "--dtype", target)
    assert_same(result["weight"], weight.to(getattr(torch, target)))


def test_only_floating_weights_change_and_ties_hold():
    tree = {**training_checkpoint(), "stats": {"mean": torch.ones(4)}, "critic": {"fc.weight": torch.ones(2)}}
    result, reply = apply(tree, "cast", "--dtype", "FP16", "--keep", "running_")
    for entry in ("model", "model_ema", "critic"):
        for key, tensor in tree[entry].items():
            tree[entry][key] = tensor.half() if tensor.is_floating_point() and "running_" not in key else tensor
    assert_same(result, tree)
    assert result["model"]["head.weight"].data_ptr() == result["model"]["embed.weight"].data_ptr()
    assert reply["warnings"][0] == "Tensors outside the state dicts were left as they are: stats/mean."
    assert "optimizer state in 'opt' was not cast" in reply["warnings"][1]


def test_tensors_that_might_be_weights_are_never_left_in_silence():
    others = {"ema": {"shadow_params": [torch.ones(2)]}, "latent_avg": torch.ones(2), "best_loss": torch.tensor(0.5)}
    result, reply = apply({"model": {"fc.weight": torch.ones(2)}, **others}, "cast", "--dtype", "float16")
    assert_same(result, {"model": {"fc.weight": torch.ones(2).half()}, **others})
    assert reply["warnings"] == [
        "Tensors outside the state dicts were left as they are: ema/shadow_params/0, latent_avg."
    ]


def test_overflow_fails_the_check_and_writes_nothing():
    message = refusal(3, {"a": torch.ones(2), "b": torch.tensor([1.0, 70_000.0])}, "cast", "--dtype", "float16")
    assert "no new NaN or infinity: b gained 1" in message and not Path("out.pt").exists()


def test_eight_bit_weights_are_left_and_named():
    result, reply = apply({"a": torch.ones(2), "b": torch.ones(2).to(torch.float8_e4m3fn)}, "cast", "--dtype", "bf16")
    assert (result["a"].dtype, result["b"].dtype) == (torch.bfloat16, torch.float8_e4m3fn)
    assert reply["warnings"] == ["The 8-bit weights were left as they are: b."]


@pytest.mark.parametrize(
    ("code", "weight", "flags", "message"),
    [
        (3, torch.ones(1), ("--dtype", "float32"), "matched nothing"),
        (2, torch.ones(1), ("--dtype", "int8"), "'float32', 'float16' or 'bfloat16'"),
        (2, torch.ones(1), ("--dtype", "float16", "--keep", "nope"), "matches no key"),
        (2, np.ones(1, "f4"), ("--dtype", "bfloat16"), "NumPy has no bfloat16"),
    ],
)
def test_a_cast_that_does_not_fit_is_refused(code, weight, flags, message):
    assert message in refusal(code, {"weight": weight}, "cast", *flags)


@pytest.mark.parametrize(
    ("source", "target", "tiny"),
    [("float32", "float16", 1e-8), ("float64", "float32", 1e-60), ("float64", "bf16", 1e-42)],
)
def test_each_tensor_that_underflows_is_named_and_the_offered_flag_keeps_it(source, target, tiny):
    values = {"a.eps": [tiny], "b[0]": [-tiny, 0.0], "zero": [0.0, -0.0], "partly": [tiny, -1.0], "empty": []}
    state = {key: torch.tensor(value, dtype=getattr(torch, source)) for key, value in values.items()}
    message = refusal(3, {"model": state}, "cast", "--dtype", target)
    assert "zeros: model/a.eps, model/b[0]. " in message and not Path("out.pt").exists()
    result, _ = apply({"model": state}, "cast", "--dtype", target, "--accept", "zeros")
    assert [key for key in state if state[key].any() and not result["model"][key].any()] == ["a.eps", "b[0]"]
    result, reply = apply({"model": state}, "cast", "--dtype", target, *offered(message, "--keep")[0])
    assert [key for key, tensor in result["model"].items() if tensor.dtype == state[key].dtype] == ["a.eps", "b[0]"]
    assert not reply["warnings"]


def test_underflow_is_judged_over_all_of_a_tensors_chunks():
    late, lost = torch.full((2, CHUNK_BYTES // 4 + 1), 1e-8).clone().unbind()
    late[-1], lost[-1] = 1, 0
    assert "zeros: lost. " in refusal(3, {"late": late, "lost": lost}, "cast", "--dtype", "float16")


@pytest.mark.parametrize("packed", [torch.float8_e4m3fn, torch.int8])
def test_the_scales_of_quantised_weights_keep_their_type(packed):
    scales = {f"fc.{name}": torch.full((2,), 1e-7) for name in ("weight_scale_inv", "input_scale", "weight.nested")}
    state = {"fc.weight": torch.ones(2, 2).to(packed), **scales, "fc.bias": torch.ones(2)}
    result, _ = apply(state, "cast", "--dtype", "float16")
    assert [key for key in state if result[key].dtype != state[key].dtype] == ["fc.bias"]


def test_a_quantised_model_whose_scales_are_not_recognised_is_refused():
    Path("config.json").write_text('{"quantization_config": {"quant_method": "new"}}')
    state = {"fc.codes": torch.ones(2, 2, dtype=torch.int8), "fc.s": torch.ones(2)}
    assert "--accept quantised" in refusal(3, state, "cast", "--dtype", "float16", "--with", "config.json")


def test_a_dry_run_says_that_it_did_not_look_for_underflow():
    torch.save({"eps": torch.tensor(1e-8)}, "in.pt")
    reply = ok("transform", "--model", "in.pt", "--apply", "cast", "--dtype", "float16", "--dry-run")
    assert [check["outcome"] for check in reply["checks"] if "underflow" in check["name"]] == ["not run"]
