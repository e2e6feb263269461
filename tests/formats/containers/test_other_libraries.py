"""Folders with several networks, adapters, distributed checkpoints, and two published models."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests.formats.containers.models import BF16, assert_loads_as, assert_same_weights, contents, said, save, to_folder
from tests.support.command_line import fails, ok

pytestmark = pytest.mark.slow


def test_sentence_transformers_gets_both_its_networks_back(store):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    save("bert", "base")
    model = SentenceTransformer(modules=[modules.Transformer("base"), modules.Pooling(16), modules.Dense(16, 8)])
    model.save("model", create_model_card=False)
    ok("transform", "--model", "model", *BF16, "--max-shard-size", "5kB", "--name", "net")
    assert ok("inspect", "net@v1")["kind"] == "sentence-transformers" and ok("verify", "net@v1", "--replay")["ok"]
    ok("pull", "net@v1", "--output", "out")
    assert Path("out/2_Dense/model.safetensors").exists() and Path("out/model.safetensors.index.json").exists()
    loaded = SentenceTransformer("out")
    assert_same_weights(loaded, model, torch.bfloat16)
    assert loaded.encode(["good film"]).shape == (1, 8)


def test_a_diffusers_pipeline_keeps_its_components_apart():
    import diffusers

    def unet():
        blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
        return diffusers.UNet2DModel(
            sample_size=4, layers_per_block=1, norm_num_groups=4, attention_head_dim=4, **blocks
        )

    vqvae = diffusers.VQModel(block_out_channels=(8,), norm_num_groups=4, num_vq_embeddings=4)
    pipeline = diffusers.LDMPipeline(vqvae=vqvae, unet=unet(), scheduler=diffusers.DDIMScheduler())
    pipeline.save_pretrained("model", safe_serialization=False)
    Path("model/all-in-one.ckpt").write_text("the same weights")
    assert "all-in-one.ckpt" in said(to_folder(*BF16, "--as", "safetensors", "--max-shard-size", "5kB"))
    expected = {"unet/diffusion_pytorch_model.safetensors.index.json", "scheduler/scheduler_config.json"}
    assert expected < contents("out").keys()
    for name in ("unet", "vqvae"):
        assert_loads_as(f"out/{name}", getattr(pipeline, name), torch.bfloat16, torch_dtype=torch.bfloat16)
    assert diffusers.LDMPipeline.from_pretrained("out").unet.config.sample_size == 4
    assert "networks" in fails(
        2, "transform", "--model", "model", "--apply", "drop-keys", "--entry", "vqvae", "--output", "x"
    )
    Path("model/unet/diffusion_pytorch_model.bin").unlink()
    assert "unet has a config, but no weights" in fails(2, "inspect", "model")


def test_an_adapter_still_applies_to_its_base_and_is_never_sharded():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(save("llama", "base"), config)
    adapted.save_pretrained("model", safe_serialization=False)
    assert ok("inspect", "model")["kind"] == "peft"
    to_folder(*BF16, "--as", "safetensors")
    loaded = peft.PeftModel.from_pretrained(hf.LlamaForCausalLM.from_pretrained("base"), "out")
    found, expected = (peft.get_peft_model_state_dict(model) for model in (loaded, adapted))
    assert len(expected) == 8 and all(
        torch.equal(found[key], item.bfloat16().float()) for key, item in expected.items()
    )
    assert "shards" in fails(2, "transform", "--model", "model", "--max-shard-size", "1kB", "--output", "x")


def test_a_zero_folder_is_refused_by_name():
    Path("model/global_step5").mkdir(parents=True)
    Path("model/latest").write_text("global_step5")
    for name in ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"):
        torch.save({}, f"model/global_step5/{name}")
    assert "ZeRO" in fails(2, "inspect", "model")


DOWNLOAD = """
import sys, huggingface_hub
wanted = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"], "ignore_patterns": "*/*model*"}
print(huggingface_hub.snapshot_download(sys.argv[1], cache_dir="cache", **wanted))
"""


def download(name):
    """A cache snapshot, which is made of symbolic links."""
    online = {**os.environ, "HF_HUB_OFFLINE": "0"}
    done = subprocess.run([sys.executable, "-c", DOWNLOAD, name], capture_output=True, text=True, env=online)
    if done.returncode:
        pytest.skip(f"{name} cannot be downloaded: {done.stderr.strip().splitlines()[-1]}")
    return done.stdout.split()[-1]


@pytest.mark.server
def test_published_sentence_encoder_gives_nearly_the_same_embeddings():
    from sentence_transformers import SentenceTransformer

    source = download("sentence-transformers/all-MiniLM-L6-v2")
    to_folder(*BF16, "--max-shard-size", "20MB", source=source)
    before, after = SentenceTransformer(source), SentenceTransformer("out")
    assert_same_weights(after, before, torch.bfloat16)
    sentences = ["A checkpoint is converted.", "The weather is fine."]
    assert torch.cosine_similarity(*(torch.tensor(model.encode(sentences)) for model in (before, after))).min() > 0.999


@pytest.mark.server
def test_published_t5_loads_with_its_ties_omitted():
    source = download("google-t5/t5-small")
    to_folder(*BF16, "--max-shard-size", "50MB", source=source)
    loaded = assert_loads_as("out", hf.T5ForConditionalGeneration.from_pretrained(source), torch.bfloat16)
    words = hf.AutoTokenizer.from_pretrained("out")
    answer = loaded.generate(**words("translate English to German: The house is small.", return_tensors="pt"))
    assert "Haus" in words.decode(answer[0])
