from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from modelops.base.limits import MIB
from modelops.formats.blocks import Block
from modelops.storage.s3.client import s3_client
from modelops.tensors import streams
from tests.support.memory import traced

RULES = {
    "unstack": "{from: {a.w: e o i}, to: {a.<e>.w: o i}}",
    "split": "{from: {a.w: (x+y) ...}, to: {y.w: y ..., x.w: x ...}, sizes: {x: 3}}",
    "join": "{from: {a.w: a ..., b.w: b ...}, to: {c.w: (b+a) ...}}",
    "cut": "{from: {a.w: (x+y+z) ...}, to: {a.w: y ...}, sizes: {x: 3, y: 3}, discard: [x, z]}",
    "swap": "{from: {a.w: (x+y) ...}, to: {a.w: (y+x) ...}, sizes: {x: 3}}",
    "interleaved": "{from: {a.w: e (x+y) i}, to: {x.w: e x i, y.w: i y e}, sizes: {x: 3}}",
    "mean": "{from: {a.w: e ...}, to: {a.w: (e+new) ...}, sizes: {new: 1}, fill: {new: mean}}",
}


def state(rows=8):
    return {"a.w": torch.rand(16, rows, 64), "b.w": torch.rand(1, rows, 64)}


@pytest.mark.parametrize("name", RULES)
def test_each_source_byte_is_read_once(remap, monkeypatch, name):
    counted, chunks = [], Block.chunks

    def counting(block, start, length):
        if block.source.name.endswith("in.pt") and "/data/" in block.label:
            counted.append(length)
        return chunks(block, start, length)

    monkeypatch.setattr(Block, "chunks", counting)
    remap(source := state(), RULES[name])
    assert sum(counted) == sum(tensor.nbytes for tensor in source.values())


@pytest.mark.parametrize("name", ["unstack", "cut", "interleaved"])
def test_damage_is_found_even_in_a_part_that_is_discarded(remap, name):
    remap(source := state(), RULES[name])
    raw = bytearray(Path("in.pt").read_bytes())
    raw[raw.index(source["a.w"][-1].numpy().tobytes())] ^= 1
    Path("in.pt").write_bytes(raw)
    assert "CRC" in remap.run("in.pt", "other.pt", code=3)


@pytest.mark.parametrize("name", ["unstack", "split", "join"])
def test_contiguous_rules_hold_no_whole_tensor(remap, monkeypatch, name):
    remap(state(), RULES[name])
    torch.save(state(4096), "in.pt")
    monkeypatch.setattr(streams, "CHUNK_BYTES", MIB // 8)
    monkeypatch.setattr("modelops.tensors.scanning.CHUNK_BYTES", MIB // 8)
    _, peak = traced(remap.run, "in.pt", "out.safetensors")
    assert peak < 6 * MIB


def test_sources_are_not_kept_for_results_that_a_later_rule_drops(remap):
    torch.save({f"l.{n}.w": torch.rand(512, 512) for n in range(40)}, "in.pt")
    rule = "{from: {l.<n>.w: o (x+y)}, to: {l.<n>.x: o x, l.<n>.y: o y}, sizes: {x: 1}}"
    remap.write(rule, "{from: l.<n>.y, to: {}}")
    remap.run("in.pt", "out.safetensors")
    _, peak = traced(remap.run, "in.pt", "out.safetensors")
    assert peak < 12 * MIB


REMOTE = {
    "join": (
        "{from: {<n>.q: q i, <n>.k: k i, <n>.v: v i}, to: {<n>.qkv: (q+k+v) i}}",
        ("1.qkv", lambda old: torch.cat([old[f"1.{name}"] for name in "qkv"])),
    ),
    "split": (
        "{from: {<n>.q: (x+y) i}, to: {<n>.y: y i, <n>.x: x i}, sizes: {x: 300}}",
        ("1.y", lambda old: old["1.q"][300:]),
    ),
    "stack": (
        "{from: {<n>.<p>: o i}, to: {all.<p>: n o i}}",
        ("all.o", lambda old: torch.stack([old[f"{n}.o"] for n in range(6)])),
    ),
    "permute": ("{from: {<n>.o: o i}, to: {<n>.o: i o}}", ("1.o", lambda old: old["1.o"].T)),
}


@pytest.mark.server
@pytest.mark.parametrize(("file", "save"), [("in.pt", torch.save), ("in.safetensors", save_file)])
def test_each_source_byte_is_fetched_once_from_s3(remap, bucket, monkeypatch, file, save):
    save(old := {f"{n}.{name}": torch.rand(768, 1024) for n in range(6) for name in "koqv"}, file)
    s3_client().upload_file(file, bucket, file)
    fetched, call = [], type(s3_client())._make_api_call

    def counting(client, operation, arguments):
        reply = call(client, operation, arguments)
        fetched.append(reply["ContentLength"] if operation == "GetObject" else 0)
        return reply

    monkeypatch.setattr("botocore.client.BaseClient._make_api_call", counting)
    shares = {}
    for name, (rule, (key, expected)) in REMOTE.items():
        fetched.clear()
        remap.write(rule)
        remap.run(f"s3://{bucket}/{file}", "out.safetensors")
        assert torch.equal(load_file("out.safetensors")[key], expected(old))
        shares[name] = sum(fetched) / Path(file).stat().st_size
    assert all(0.99 < share < 1.03 for share in shares.values()), shares
