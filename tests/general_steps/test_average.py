"""average gives the mean that torch computes in float64."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from modelops.base.limits import CHUNK_BYTES
from modelops.testing import check_step
from tests.formats.containers.models import ARCHITECTURES, edit_json, said, save_as_bin, to_folder
from tests.support.command_line import fails, ok
from tests.support.memory import traced

pytestmark = pytest.mark.slow


def network(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7))
    for _ in range(seed + 1):
        model(torch.randn(4, 5))
    return model.to(dtype).state_dict()


def mean(states, weights=None):
    weights = weights or [1] * len(states)
    return {
        key: (sum(w * state[key].double() for w, state in zip(weights, states, strict=True)) / sum(weights)).to(
            own.dtype
        )
        if own.is_floating_point()
        else own
        for key, own in states[0].items()
    }


def job(*checkpoints):
    for number, checkpoint in enumerate(checkpoints):
        torch.save(checkpoint, f"{number}.pt")
    others = [word for number in range(1, len(checkpoints)) for word in ("--other", f"{number}.pt")]
    return "transform", "--model", "0.pt", "--apply", "average", *others, "--output", "out.pt", "--overwrite"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("flag", "weights"), [((), None), (("--weights", "2,1,1"), [2, 1, 1])])
def test_the_mean_has_the_models_types_and_integer_buffers(flag, weights, dtype):
    states = [network(0, dtype), network(1, dtype), network(2)]
    assert ok(*job(*states), *flag)["metrics"].items() >= {"average.checkpoints": 3, "average.tensors": 6}.items()
    torch.testing.assert_close(torch.load("out.pt"), mean(states, weights), rtol=0, atol=1e-15)


@pytest.mark.parametrize("words", [["3, 0 ,1"], ["3", "0", "1"], ["[0.75, 0, 0.25]"], ["1.5e308,0,.5e308"]])
def test_weights_are_read_as_people_type_them_and_zero_leaves_a_checkpoint_out(words):
    states = [{"w": torch.tensor([value])} for value in (1.0, torch.nan, 5.0)]
    ok(*job(*states), "--weights", *words)
    assert torch.load("out.pt")["w"].item() == 2


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("1,1,1", "3 numbers for 2"),
        ("0,0", "all zero"),
        ("1,-1", "greater than"),
        ("1,nan", "finite"),
        ("1,,1", "number"),
    ],
)
def test_weights_that_give_no_mean_are_refused(weights, message):
    assert message in fails(2, *job(network(0), network(1)), "--weights", weights)


def test_what_all_share_keeps_its_bits_and_large_values_do_not_overflow():
    shared = {"frozen": torch.randn(1000), "mask": torch.tensor([-torch.inf, torch.finfo().min, -0.0])}
    states = [{**shared, "w": torch.tensor([6e4 + 32 * n]).half(), "z": torch.tensor([n * 1j])} for n in range(3)]
    assert ok(*job(*states))["metrics"].items() >= {"tensors.kept": 2, "tensors.changed": 2}.items()
    assert (torch.load("out.pt")["w"].item(), torch.load("out.pt")["z"].item()) == (60032, 1j)


def test_a_nan_in_another_parent_and_an_average_with_itself_fail():
    assert "w gained 1" in fails(3, *job({"w": torch.ones(2)}, {"w": torch.tensor([1, torch.nan])}))
    assert "identical" in fails(3, *job(network(0), network(0)))
    assert "weight 0" in fails(3, *job(network(0), network(1)), "--weights", "1,0")


def test_a_damaged_parent_fails_its_checksum():
    command = job({"w": torch.zeros(64)}, {"w": torch.ones(64)})
    raw = Path("1.pt").read_bytes()
    Path("1.pt").write_bytes(raw.replace(b"\0\0\x80\x3f" * 2, b"\0\0\x80\x40" * 2, 1))
    assert "CRC" in fails(3, *command)


def test_every_mismatch_is_listed_with_its_parent():
    base = {f"layer{number}.weight": torch.ones(2) for number in range(30)}
    wrong = {**base, "layer0.weight": torch.ones(1, 2), "extra.weight": torch.ones(2)}
    message = fails(2, *job(base, wrong, {"layer0.weight": torch.ones(2)}))
    assert (
        "1.pt: layer0.weight is float32[1, 2], but float32[2]" in message and "1.pt: extra.weight is not in" in message
    )
    assert all(f"2.pt: layer{number}.weight is missing" in message for number in range(1, 30))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_quantised_weights_are_not_passed_off_as_buffers(dtype):
    states = [{"fc.weight": torch.full((2,), n).to(dtype), "fc.scale": torch.tensor([n / 2])} for n in (1, 2)]
    assert "quantised" in fails(2, *job(*states))


def test_state_dicts_pair_by_name_and_the_rest_is_the_models():
    optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"params": [0]}]}
    base = {"state_dict": network(0), "ema_state_dict": network(1), "optimizer": optimizer, "epoch": 7}
    assert "optimizer state" in said(ok(*job(base, {"ema_state_dict": network(3), "state_dict": network(2)})))
    means = {"state_dict": mean([network(0), network(2)]), "ema_state_dict": mean([network(1), network(3)])}
    torch.testing.assert_close(torch.load("out.pt"), base | means)

    message = fails(3, *job(base, network(2)))
    assert "ema_state_dict is not in every parent" in message and "--accept ema" in message
    command = job(base, network(2))
    ok(*command[:3], "--apply", "drop-keys", "--entry", "ema_state_dict", *command[3:])
    torch.testing.assert_close(torch.load("out.pt")["state_dict"], means["state_dict"])
    assert "with those of D" in fails(2, *job({"G": network(0), "D": network(1)}, {"G": network(2)}))


def test_an_ema_in_a_callback_or_a_list_is_averaged_too():
    def saved(value):
        state = {"fc.weight": torch.full((2,), value)}
        callbacks = {"EMA": {"ema_state_dict": {"fc.weight": state["fc.weight"] * 10}}}
        return {"state_dict": state, "callbacks": callbacks, "ema": {"shadow_params": [state["fc.weight"] * 100]}}

    ok(*job(saved(1.0), saved(3.0)))
    torch.testing.assert_close(torch.load("out.pt"), saved(2.0))
    assert "--accept ema" in fails(3, *job(saved(1.0), saved(3.0)["state_dict"]))


@pytest.mark.parametrize(
    ("key", "dtype", "check"),
    [
        ("fc.lora_A.weight", torch.float32, "average"),
        ("lora_unet_fc.lora_up.weight", torch.float32, "average"),
        ("fc.weight_mask", torch.float32, "average"),
        ("fc.parametrizations.weight.0.mask", torch.bool, "average"),
        ("fc.W_q", torch.uint8, "quantised"),
    ],
)
def test_tensors_whose_mean_means_nothing_may_only_be_shared(key, dtype, check):
    one, other = ({"fc.bias": torch.full((2,), n), key: torch.eye(2).to(dtype)} for n in (1.0, 3.0))
    ok(*job(one, other))
    command = job(one, other | {key: other[key].flip(0)})
    assert f"--accept {check}" in fails(3, *command)
    ok(*command, "--accept", check)


def tokenizer(*tokens, **options):
    return json.dumps({"model": {"vocab": {token: row for row, token in enumerate(tokens)}}, **options})


@pytest.mark.parametrize(
    ("file", "own", "alike", "unlike"),
    [
        ("tokenizer.json", tokenizer("a", "b"), tokenizer("a", "b", padding={"pad_id": 0}), tokenizer("b", "a")),
        ("vocab.txt", "a\nb\n", "\ufeffa\r\nb", "b\na\n"),
        ("spk_map.json", '{"a": 0, "b": 1}', '{"b":1,"a":0}', '{"a": 1, "b": 0}'),
        ("config.json", '{"id2label": {"0": "a"}}', '{"id2label": {"0": "a"}, "n": 1}', '{"id2label": {"0": "b"}}'),
    ],
)
def test_parents_must_name_their_rows_alike(file, own, alike, unlike):
    for value, (folder, text) in enumerate({"own": own, "alike": alike, "unlike": unlike}.items()):
        Path(folder).mkdir()
        save_file({"fc.weight": torch.full((2,), float(value))}, f"{folder}/model.safetensors")
        Path(folder, "config.json").write_text('{"model_type": "toy"}')
        Path(folder, file).write_bytes(text.replace('{"id2label', '{"model_type": "toy", "id2label').encode())
    command = ("transform", "--model", "own", "--output", "out", "--apply", "average", "--other")
    assert "--accept parents" in fails(3, *command, "unlike")
    ok(*command, "alike")


def test_tokenizers_that_share_no_file_are_not_taken_to_be_alike():
    for folder, (file, text) in {
        "own": ("vocab.txt", "a\nb\n"),
        "other": ("tokenizer.json", tokenizer("b", "a")),
    }.items():
        Path(folder).mkdir()
        save_file({"fc.weight": torch.rand(2)}, f"{folder}/model.safetensors")
        Path(folder, "config.json").write_text('{"model_type": "toy"}')
        Path(folder, file).write_text(text)
    said = fails(3, "transform", "--model", "own", "--output", "out", "--apply", "average", "--other", "other")
    assert "vocab.txt differs" in said and "--accept parents" in said


def test_labels_inside_the_checkpoint_count_too():
    states = [
        {"state_dict": network(n), "meta": {"CLASSES": names}} for n, names in enumerate([["a", "b"], ["b", "a"]])
    ]
    assert "classes differs in" in fails(3, *job(*states))


@pytest.mark.parametrize(("base", "other"), [("shards", "bin"), ("bin", "shards")])
def test_containers_may_differ_in_which_tied_names_they_store(base, other):
    models = {"bin": save_as_bin("llama", "bin"), "shards": ARCHITECTURES["llama"]()}
    models["shards"].save_pretrained("shards", max_shard_size="3kB")
    assert to_folder("--apply", "average", "--other", other, source=base)["warnings"] == []
    loaded, report = hf.LlamaForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values()) and loaded.lm_head.weight is loaded.model.embed_tokens.weight
    torch.testing.assert_close(loaded.state_dict(), mean([model.state_dict() for model in models.values()]))

    shutil.rmtree("out")
    edit_json(f"{other}/config.json", lambda config: config.update(rms_norm_eps=0.1, transformers_version="4.0"))
    assert "config.json (rms_norm_eps)" in said(to_folder("--apply", "average", "--other", other, source=base))


def test_ties_stay_and_a_parent_without_them_is_refused():
    states = [dict.fromkeys(("a.weight", "b.weight"), torch.full((3,), value)) for value in (1.0, 2.0)]
    save_file({key: tensor.clone() for key, tensor in states[1].items()}, "copies.safetensors")
    result = check_step("average", states[0], other=["copies.safetensors"]).tree
    assert result["a.weight"].data is result["b.weight"].data and result["a.weight"].numpy().tolist() == [1.5] * 3
    assert "tied in the model" in fails(2, *job(states[0], {**states[1], "b.weight": torch.zeros(3)}))


def test_large_tensors_are_averaged_a_block_at_a_time_whatever_their_types_and_strides():
    torch.manual_seed(0)
    values = torch.randn(3001, 4001)
    states = [{"w": values[:, :4000].clone()}, {"w": values[:, 1:]}, {"w": values[:, :4000].bfloat16()}]
    command = job(*states)
    ok(*command, "--dry-run")  # so that no import is counted
    _, peak = traced(ok, *command)
    assert peak < 20 * CHUNK_BYTES < sum(state["w"].nbytes for state in states)
    torch.testing.assert_close(torch.load("out.pt"), mean(states))


def test_an_average_of_versions_is_registered_once(store):
    for seed in range(3):
        torch.save(network(seed), "in.pt")
        ok("import", "in.pt", "--name", "net")
    command = ("transform", "--model", "net@v3", "--apply", "average", "--other", "net@v1", "--other", "net@v2")
    assert (ok(*command)["version"], ok(*command)["version"]) == (4, 4)
    stored = torch.load(ok("pull", "net@v4", "--output", "out")["checkpoint"])
    torch.testing.assert_close(stored, mean([network(2), network(0), network(1)]))
