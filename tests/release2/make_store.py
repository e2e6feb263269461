"""How tests/data/release2 was made: by this script, in an empty /srv/models, with commit e0ca530 on PYTHONPATH."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers

from modelops.cli.main import run

RECIPE = """\
steps:
  - {step: rename-keys, with: {rule: ["fc -> head"]}}
  - {step: cast, with: {dtype: float16}}
require: [non_finite==0]
"""
RULES = """\
rules:
  - name: halve
    model: net
    tags: {reviewed: yes, round: 2}
    steps: [{step: cast, with: {dtype: bfloat16}}]
    destination: "{model}-half"
    alias: live
  - name: mute
    model: singer
    steps: [{step: spk-embed, with: {drop: [2], fill: random, seed: 7}}]
    destination: "{model}-muted"
"""
SCORE = 'def score(path):\n    return {"accuracy": 0.75}\n'
COMMANDS = [
    "import inputs/llama --name llama --alias champion",
    "transform --model llama@v1 --apply cast --dtype bfloat16 --max-shard-size 4KB",
    "import inputs/lora --name lora",
    "transform --model llama@v1 --apply merge-adapter --adapter lora@v1 --name tuned",
    "import inputs/trained.pt --name trained",
    "transform --model trained@v1 --into llama@v1 --name filled",
    "import inputs/step-1.pt --name net",
    "import inputs/step-2.pt --name net",
    "transform --model net@v1 --apply average --other net@v2 --weights 3,1 --name mean",
    "transform --model mean@v1 --recipe recipe.yaml",
    "import inputs/singer --name singer",
    "export poses inputs/outputs.pt --output exported",
    "export poses inputs/outputs.pt --chunk-frames 32",
]


def modelops(line):
    with redirect_stdout(io.StringIO()) as reply:
        assert run([*line.split(), "--json"]) == 0, reply.getvalue()
    return json.loads(reply.getvalue())


def make_inputs(examples):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2)
    transformers.LlamaForCausalLM(config).save_pretrained("inputs/llama", max_shard_size="2KB")
    torch.save(transformers.LlamaForCausalLM(config).state_dict(), "inputs/trained.pt")
    Path("inputs/lora").mkdir()
    Path("inputs/lora/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    # Quarters multiply and add exactly, so the merge replays on any processor.
    factors = {"lora_A": torch.randint(-4, 5, (2, 8)) / 4, "lora_B": torch.randint(-4, 5, (8, 2)) / 4}
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    torch.save({f"{layer}.{name}.weight": factors[name] for name in factors}, "inputs/lora/adapter_model.bin")
    for step in (1, 2):
        torch.save(torch.nn.ModuleDict({"fc": torch.nn.Linear(8, 4)}).state_dict(), f"inputs/step-{step}.pt")
    subprocess.run([sys.executable, examples / "make_singer.py", "inputs/singer"], check=True)
    subprocess.run([sys.executable, examples / "make_poses.py", "inputs"], check=True)
    for name, text in {"recipe.yaml": RECIPE, "rules.yaml": RULES, "score.py": SCORE}.items():
        Path(name).write_text(text)


def review(version):
    from mlflow import MlflowClient

    for key, value in {"reviewed": "True", "round": "2"}.items():
        MlflowClient("sqlite:////srv/models/mlflow.db").set_model_version_tag("net", version, key, value)


def main(examples, replies):
    make_inputs(examples)
    made = {line: modelops(line) for line in COMMANDS}
    modelops("promote llama@v2 --alias champion")
    evaluation = modelops("transform --model mean@v1 --eval score.py:score")
    review("1")
    modelops("hooks reconcile --wait")
    review("2")
    modelops("hooks reconcile")
    kept = ("name", "version", "run_id", "digest")
    frozen = {
        "made": {line: {key: reply[key] for key in kept if key in reply} for line, reply in made.items()},
        "evaluation": evaluation,
        "jobs": modelops("hooks jobs")["jobs"],
    }
    replies.write_text(json.dumps(frozen, indent=1) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
