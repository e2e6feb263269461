"""A modelops plug-in with one layout and one step, for state dicts that hold LoRA adapters beside their weights."""

from pydantic import Field

from modelops import Checkpoint, Effects, Layout, Metric, Params, rename_keys, step


def adapted_layers(state):
    return [key.removesuffix(".lora_A") for key in state if key.endswith(".lora_A")]


ADAPTED = Layout("lora:adapted", lambda checkpoint: any(map(adapted_layers, checkpoint.state_dicts().values())))


class Merge(Params):
    scale: float = Field(1.0, description="The adapters' alpha, divided by their rank.")


@step("merge-lora", revision=1, effects=Effects(changes="*.weight", drops="*.lora_[AB]"), accepts="lora:adapted")
def merge_lora(checkpoint: Checkpoint, params: Merge) -> Checkpoint:
    """Add each LoRA adapter to its layer's weight, and remove it."""
    states, count = {}, 0
    for entry, state in checkpoint.state_dicts().items():
        states[entry] = rename_keys(state, lambda key: None if key.endswith((".lora_A", ".lora_B")) else key)
        for layer in adapted_layers(state):
            weight, down, up = (state[f"{layer}.{name}"] for name in ("weight", "lora_A", "lora_B"))
            states[entry][f"{layer}.weight"] = weight.map(lambda w, a, b: w + params.scale * (b @ a), down, up)
            count += 1
    return checkpoint.with_entries(states).with_findings(Metric("lora.merged", count))
