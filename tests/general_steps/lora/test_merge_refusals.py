"""An adapter that cannot be merged rightly is refused, by name, before anything is written."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.formats.containers.models import edit_json, said, tokenizer
from tests.general_steps.lora.adapters import (
    CONFIG,
    FACTORS,
    FC,
    MERGE,
    WEIGHTS,
    edit_tensors,
    merge,
    refusal,
    save_base,
    train,
    write_by_hand,
)
from tests.support.command_line import fails


def refused(*flags):
    message = fails(2, "transform", "--model", "base.pt", *MERGE, *flags, "--output", "out.pt")
    assert not Path("out.pt").exists()
    return message


def merged(*flags):
    reply = merge(*flags, source="base.pt", output="out.pt")
    return torch.load("out.pt"), said(reply)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(
            ("init_lora_weights", name)
            for name in ("pissa_niter_4", "OLoRA", "corda", "loftq", "astra", "lora_ga", "new")
        ),
        ("peft_type", "ADALORA"),
        ("target_parameters", ["experts.up"]),
        ("layer_replication", [[0, 2]]),
        ("alora_invocation_tokens", [5]),
        ("arrow_config", {"top_k": 3}),
        ("use_qalora", True),
        ("use_bdlora", {"nblocks": 2}),
        ("from_the_future", 1),
        ("r", 0),
        ("lora_alpha", "much"),
        ("rank_pattern", {"(": 2}),
    ],
)
def test_an_unmergeable_or_malformed_setting_is_named(field, value):
    write_by_hand(**{field: value})
    assert f" {field}" in refused()


def test_settings_that_are_off_or_harmless_pass_however_the_file_was_saved():
    write_by_hand(
        from_the_future=None, use_qalora=False, loftq_config={}, init_lora_weights="gaussian", rank_pattern=None
    )
    Path(CONFIG).write_text(Path(CONFIG).read_text() + "\r\n", encoding="utf-8-sig")
    assert merged()[0]["fc.weight"].unique().tolist() == [9]


TOKENS = "fc.token_adapter.trainable_tokens_delta"
CONVOLUTION = {"fc.lora_A.weight": torch.ones(2, 4, 3), "fc.lora_B.weight": torch.ones(4, 1, 1)}
MISFITS = {
    "fc.lora_B.weight is missing": (FC, {"fc.lora_A.weight": torch.ones(2, 3)}, {}),
    "fc.lora_magnitude_vector is missing": (FC, FACTORS, {"use_dora": True}),
    "lora_magnitude_vector is not called for": (FC, {**FACTORS, "fc.lora_magnitude_vector": torch.ones(4)}, {}),
    "but the magnitude": (FC, {**FACTORS, "fc.lora_magnitude_vector": torch.ones(3)}, {"use_dora": True}),
    "fc.lora_E is not named as": (FC, {**FACTORS, "fc.lora_E": torch.ones(2)}, {}),
    "stray.weight is not in the base": (FC, {**FACTORS, "stray.weight": torch.ones(2)}, {}),
    "rank 2, but adapter_config.json says 4": (FC, FACTORS, {"r": 4}),
    "do not fit": ({"fc.weight": torch.ones(5, 3)}, FACTORS, {}),
    "convolution with groups": ({"fc.weight": torch.ones(4, 2, 3)}, CONVOLUTION, {}),
    "int8 in the base, so it is quantised": ({"fc.weight": torch.ones(4, 3, dtype=torch.int8)}, FACTORS, {}),
    "fc.bias is not in the base": (
        {"fc.weight": torch.ones(4, 3)},
        {**FACTORS, "fc.lora_B.bias": torch.ones(4)},
        {"lora_bias": True},
    ),
    "float32[5] in the adapter": (FC, {**FACTORS, "fc.base_layer.bias": torch.ones(5)}, {}),
    "a second value for fc.bias": (FC, {"fc.bias": torch.ones(4), "fc.base_layer.bias": torch.zeros(4)}, {}),
    "does not say which": (FC, {TOKENS: torch.ones(1, 3)}, {}),
    "trained row 4": (FC, {TOKENS: torch.ones(1, 3)}, {"trainable_token_indices": [4]}),
    "head.weight is not in the base": (
        {**FC, "a.b.head.weight": torch.ones(2)},
        {**FACTORS, "head.weight": torch.ones(2)},
        {"modules_to_save": ["head"]},
    ),
    "lm_head.weight is not in the base": (
        {"embed_tokens.weight": torch.ones(4, 3)},
        {key.replace("fc", "lm_head"): tensor for key, tensor in FACTORS.items()},
        {},
    ),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_tensor_that_does_not_fit_is_named(message):
    base, adapter, settings = MISFITS[message]
    write_by_hand(base, adapter, **settings)
    assert message in refused()


def test_a_square_weight_is_not_transposed_on_the_word_of_the_flag():
    down, up = torch.tensor([[1.0, 0], [0, 0]]), torch.tensor([[0.0, 0], [1, 0]])
    factors = {"fc.lora_A.weight": down, "fc.lora_B.weight": up}
    write_by_hand({"fc.weight": torch.zeros(2, 2)}, factors, fan_in_fan_out=True, lora_alpha=2)
    assert "may or may not be stored transposed" in refusal(source="base.pt", code=3)
    for flags, change in {("--transposed", "fc"): (up @ down).T, ("--transposed", "[]"): up @ down}.items():
        assert merged(*flags, "--overwrite")[0]["fc.weight"].equal(change)


@pytest.mark.parametrize(
    ("kind", "key"), [("kohya", "lora_unet_mid_to_q.lora_down.weight"), ("diffusers", "unet.mid.to_q.lora_A.weight")]
)
def test_another_librarys_lora_is_refused_as_what_it_is(kind, key):
    write_by_hand()
    torch.save({key: torch.ones(2, 3)}, "lora.pt")
    job = ("transform", "--model", "base.pt", *MERGE[:-1], "lora.pt", "--output", "out.pt")
    assert f"is a {kind} LoRA" in fails(2, *job)


def test_what_is_beside_the_adapter_and_cannot_be_used_fails_a_check():
    model = save_base("untied llama")
    tokenizer().save_pretrained("model")
    model.resize_token_embeddings(44, mean_resizing=False)
    train(model, ["q_proj"])
    model.config.hidden_act = "relu"
    model.config.save_pretrained("adapter")
    torch.save({"model.norm.weight": torch.ones(16)}, "adapter/non_lora_trainables.bin")
    message = refusal(code=3)
    for words in ("non_lora_trainables.bin", "hidden_act = 'relu'", "brings no tokenizer", "--accept adapter"):
        assert words in message


def test_an_adapter_that_matches_nothing_is_an_error_that_lists_every_layer():
    write_by_hand(adapter={f"layers.{number}.{key}": item for number in range(30) for key, item in FACTORS.items()})
    message = refused()
    assert all(f"layers.{number}.fc.weight is not in the base" in message for number in range(30))
    assert "--adapter-rule 'nowhere' matches no key" in refused("--adapter-rule", "nowhere -> here")
    assert "is a second" in refused("--adapter-rule", r"layers\.\d+\. ->")


@pytest.mark.parametrize(
    "base",
    [{"state_dict": FC, "ema_state_dict": FC}, {f"{side}.{key}": FC[key].clone() for side in "ab" for key in FC}],
    ids=["state dicts", "prefixes"],
)
def test_two_places_are_both_named_and_the_hint_chooses_one(base):
    write_by_hand(base)
    message = refused()
    assert "several places" in message and ("ema_state_dict" in message or "under 'b.'" in message)
    result, _ = merged("--adapter-rule", message.rpartition("--adapter-rule ")[2].split("'")[1])
    weights = (
        [result[key]["fc.weight"] for key in base]
        if "state_dict" in base
        else [result["a.fc.weight"], result["b.fc.weight"]]
    )
    assert [weight.unique().tolist() for weight in weights] == [[9], [1]]


def test_one_prefix_must_hold_for_all_layers():
    other = {key.replace("fc", "out"): tensor for key, tensor in FACTORS.items()}
    write_by_hand({"a.fc.weight": torch.ones(4, 3), "b.out.weight": torch.ones(4, 3)}, {**FACTORS, **other})
    assert "is not in the base" in refused()


def test_an_untrained_adapter_and_one_that_overflows_fail_their_checks():
    job = ("transform", "--model", "base.pt", *MERGE, "--output", "out.pt")
    write_by_hand(adapter={**FACTORS, "fc.lora_B.weight": torch.zeros(4, 2)})
    assert "identical to the source" in fails(3, *job)
    write_by_hand({"fc.weight": torch.ones(4, 3).half()}, lora_alpha=1e6)
    assert "fc.weight gained 12" in fails(3, *job)


def test_what_is_not_one_adapter_with_its_config_is_refused():
    write_by_hand()
    job = ("transform", "--apply", "merge-adapter", "--output", "out")
    assert "has no adapter_config.json" in fails(2, *job, "--model", "base.pt", "--adapter", "base.pt")
    assert "the model is an adapter" in fails(2, *job, "--model", "adapter", "--adapter", "adapter")
    for name in ("first", "second"):
        shutil.copytree("adapter", f"logged/{name}")
    assert "first" in fails(2, *job, "--model", "base.pt", "--adapter", "logged")


def test_a_base_whose_config_could_not_be_kept_true_is_refused():
    model = save_base("untied llama")
    model.resize_token_embeddings(44, mean_resizing=False)
    train(model, ["q_proj"], modules_to_save=["lm_head"])
    edit_json("model/config.json", lambda config: config.update(vocab_size=39))
    assert "no vocab_size in the config" in refusal()

    edit_json("model/config.json", lambda config: config.update(vocab_size=40))
    edit_tensors(WEIGHTS, lambda old: {key: item for key, item in old.items() if "embed_tokens" not in key})
    assert "model.embed_tokens.weight has 40 rows" in refusal()

    edit_json("model/config.json", lambda config: config.update(tie_word_embeddings=True))
    edit_tensors("model/model.safetensors", lambda old: {key: old[key] for key in old if "embed_tokens" not in key})
    assert "cannot tell which" in refusal()

    edit_json("model/config.json", lambda config: config.update(quantization_config={"quant_method": "awq"}))
    assert "the base is quantised" in refusal()
