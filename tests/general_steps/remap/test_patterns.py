"""Random patterns against plain torch. Every element has a value of its own, so each must arrive exactly once."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from modelops import Checkpoint, Tensor
from modelops.general_steps import remap
from modelops.general_steps.remap.step import Remap
from modelops.tensors import strides, views

LENGTHS = st.integers(1, 3)


@st.composite
def sides(draw, prefix, lengths, parts):
    """One way to store the `parts`, each with the axes `s` and `lengths`: its terms, and its tensors by torch."""
    stack = draw(st.sampled_from([None, *lengths]))
    terms, tensors, names = {}, {}, list(draw(st.permutations(list(parts))))
    while names:
        count = draw(st.integers(1, len(names)))
        chosen, names = names[:count], names[count:]
        order = draw(st.permutations([name for name in ("s", *lengths) if name != stack]))
        groups = [[order[0]]]
        for name in order[1:]:
            groups.append([name]) if draw(st.booleans()) else groups[-1].append(name)
        groups += [[]] * draw(st.integers(0, 1))
        words = [" ".join(f"({'+'.join(chosen)})" if name == "s" else name for name in group) for group in groups]
        key = f"{prefix}.{''.join(chosen)}"
        terms[f"{key}.<{stack}>" if stack else key] = " ".join(f"({word})" if word else "1" for word in words)

        whole = torch.cat([parts[name] for name in chosen])
        sizes = {"s": len(whole), **lengths}
        whole = whole.permute([list(sizes).index(name) for name in filter(None, [stack, *order])])
        shape = [math.prod(sizes[name] for name in group) for group in groups]
        layers = {f"{key}.{index}": layer for index, layer in enumerate(whole)} if stack else {key: whole}
        tensors |= {name: layer.reshape(shape) for name, layer in layers.items()}
    return stack, terms, tensors


@st.composite
def jobs(draw):
    lengths = {name: draw(LENGTHS) for name in "abc"[: draw(st.integers(0, 3))]}
    rows = {name: draw(LENGTHS) for name in "qkv"[: draw(LENGTHS)]}
    values = torch.arange(sum(rows.values()) * math.prod(lengths.values()), dtype=torch.int16)
    parts = dict(zip(rows, values.reshape(-1, *lengths.values()).split(list(rows.values())), strict=True))
    (_, sources, before), (_, targets, after) = (draw(sides(prefix, lengths, parts)) for prefix in ("old", "new"))
    return {"from": sources, "to": targets, "sizes": lengths | rows}, before, after


def values_of(checkpoint):
    return {key: torch.from_numpy(tensor.numpy()) for key, tensor in checkpoint.tree.items()}


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(jobs(), st.sampled_from([8, 1 << 20]))
def test_any_pattern_gives_what_torch_gives_and_its_reverse_restores_it(job, slab_bytes):
    rule, before, after = job
    params, source = Remap(rules=[rule]), Checkpoint({key: Tensor.from_numpy(t.numpy()) for key, t in before.items()})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strides, "CHUNK_BYTES", slab_bytes)
        patch.setattr(views, "_TILE", 2)
        there = remap(source, params)
        found = values_of(there)
        back = values_of(remap(there, Remap.model_validate(remap.reverse(params).model_dump(mode="json"))))
    torch.testing.assert_close(found, after)
    torch.testing.assert_close(back, before)
    arrived = sorted(value for tensor in found.values() for value in tensor.flatten().tolist())
    assert arrived == list(range(sum(tensor.numel() for tensor in before.values())))
