import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

import modelops
from modelops.registry.client.store import Store
from registry_hooks.jobs import attempt
from registry_hooks.queue import Task
from registry_hooks.rules_file import read_rules
from tests.registry_hooks.support import register
from tests.support.cases import cases
from tests.support.command_line import cli, fails, ok
from tests.support.folders import write

FUSE = "{from: {<m*>.q.<p>: q ..., <m*>.k.<p>: k ...}, to: {<m*>.qk.<p>: (q+k) ...}, sizes: {q: 4}}"
GROW = (
    "{from: {<n>.weight: v c}, to: {<n>.weight: (v+new) c}, for: {n: [embed, head]}, sizes: {new: 2}, fill: {new: %s}}"
)


def numbered(*shape, start=0):
    return torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


def attention():
    torch.manual_seed(0)
    return nn.ModuleDict({"q": nn.Linear(3, 4), "k": nn.Linear(3, 2), "norm": nn.BatchNorm1d(3)})


def assert_same(found, expected):
    assert list(found) == list(expected)
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("case", cases("remap", "*/recipe.yaml"))
def test_the_cases_match_bit_for_bit_there_and_back(case):
    job = ("transform", "--recipe", case / "recipe.yaml", "--with", case / "config.json", "--accept", "load")
    ok(*job, "--model", case / "source.safetensors", "--output", "out.safetensors")
    found, expected = load_file("out.safetensors"), load_file(case / "expected.safetensors")
    back = (*job, "--model", "out.safetensors", "--reverse", "--output", "back.safetensors")
    if case.name == "prune_grow":
        for key in ("lm_head.weight", "model.embed_tokens.weight"):
            torch.testing.assert_close(found[key][-8:], expected[key][-8:], rtol=0, atol=1e-7)
            found[key], expected[key] = found[key][:-8], expected[key][:-8]
        assert "line 6: there is no reverse: it drops" in fails(2, *back)
    else:
        ok(*back)
        torch.testing.assert_close(
            load_file("back.safetensors"), load_file(case / "source.safetensors"), rtol=0, atol=0
        )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


A, B = numbered(4, 3), numbered(4, 3, start=50)


@pytest.mark.parametrize(
    ("state", "rule", "expected"),
    [
        ({"a.w": A, "b.w": B}, "{from: {a.w: x ..., b.w: y ...}, to: {b.w: x ..., a.w: y ...}}", {"b.w": A, "a.w": B}),
        ({"l.0.w": A, "l.1.w": B}, "{from: l.<i>.w, to: l.<i+1>.w, for: {i: 2}}", {"l.1.w": A, "l.2.w": B}),
        ({"a.w": A}, "{from: {a.w: o i}, to: {a.w: o i 1 1}}", {"a.w": A[..., None, None]}),
        ({"a.w": A}, "{from: {a.w: in out}, to: {a.w: out in}, sizes: {in: 4, out: in - 1}}", {"a.w": A.T}),
        ({"a.w": A[0, 0]}, '{from: {a.w: ""}, to: {a.w: 1}}', {"a.w": A[0, :1]}),
        ({"a.w": A}, "{from: a.w, to: e.<i>.w, for: {i: 2}}", {"e.0.w": A, "e.1.w": A}),
        ({"a.w": A}, "{from: {a.w: o i}, to: {a.w: (o+o) i}}", {"a.w": torch.cat([A, A])}),
        (
            {"k.w": B, "q.w": A},
            "{from: {<n>.w: o i}, to: {a.w: n o i}, for: {n: [q, k]}}",
            {"a.w": torch.stack([A, B])},
        ),
        (
            {"e.0.w": A, "e.1.w": B, "s.w": A[None] + 1},
            "{from: {e.<e>.w: o i, s.w: s o i}, to: {a.w: (e+s) o i}, sizes: {s: 1}}",
            {"a.w": torch.stack([A, B, A + 1])},
        ),
        (
            {"a.w": A.half(), "b.w": B.half()},
            "{from: {}, to: {a.bias: n}, sizes: {n: 4}, fill: {n: 1.5}}",
            {"a.w": A.half(), "a.bias": torch.full((4,), 1.5).half(), "b.w": B.half()},
        ),
        (
            {"a.w": A},
            "{from: {a.w: o i}, to: {a.w: o (new+i)}, sizes: {new: 1}, fill: {new: mean}}",
            {"a.w": torch.cat([A.mean(1, keepdim=True), A], 1)},
        ),
    ],
)
def test_a_rule_gives_what_torch_gives_and_is_undone(remap, state, rule, expected):
    assert_same(remap(state, rule), expected)
    torch.testing.assert_close(remap.back(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (
            "{from: {<n>.weight: o i}, to: {<n>.weight: i o}, for: {n: [q, kk]}}",
            ["lists kk as <n>, which matches no key"],
        ),
        ("{from: <m>.q.weigth, to: x}", ["matches no key", "q.weight"]),
        (
            "{from: {q.<p>: q ..., v.<p>: v ...}, to: {x.<p>: (q+v) ...}}",
            ["q.weight [4, 3] is there, but v.weight is not"],
        ),
        ("{from: {q.<p>: q ..., k.<p>: k ...}, to: {x.<p>: q ...}}", ["no place for k", "discard"]),
        ("{from: {q.weight: o i}, to: {q.weight: (o+new) i}}", ["no place for new", "fill"]),
        (
            "{from: {q.weight: (h d) i}, to: {x: h d i}, sizes: {h: 3}}",
            ["q.weight is [4, 3]", "multiple of 3", "h = 3"],
        ),
        ("{from: {q.weight: (h d) i}, to: {x: h d i}}", ["does not settle h and d"]),
        ("{from: {q.weight: (a+b) i}, to: {x: a i, y: b i}, sizes: {a: 5}}", ["b would be -1"]),
        ("{from: {q.weight: o a, k.weight: o b}, to: {x: o (a+b)}}", ["k.weight is [2, 3]", "o = 4"]),
        ("{from: {q.<p>: o i}, to: {q.<p>: i o}}", ["q.bias is [4]", "number of axes"]),
        ("{from: {e.<e>.w: c}, to: {x: e c}}", ["e.1.w is missing"]),
        ("{from: {q.bias: a, e.0.w: b}, to: {x: a+b}}", ["different types", "int64"]),
        ("{from: q.<p>, to: k.<p>}", ["k.weight and q.weight would both be k.weight"]),
        ("{from: <a*>.<b*>, to: <b*>.<a*>}", ["more than one way"]),
        ("{from: q.<p>, to: <x>.<p>}", ["nothing gives <x>"]),
        ("{from: {q.bias: a}, to: {x: a}, sizes: {a: n_head}}", ["n_head", "--with config.json"]),
        ("{from: {q.bias: a}, to: {x: a}, sizes: {a: 9**9**9}}", ["not an expression"]),
        ("{from: {q.bias: a}, to: {x: a}, sizes: {a: 1//0}}", ["divides by zero"]),
        ("{from: e.<i>.w, to: f.<i>.w, for: {i: 1000000000000}}", ["limit is 10,000"]),
        ("{from: {}, to: {x: n}, sizes: {n: 1000000000000}, fill: {n: 0}}", ["limit is 64.00 GB"]),
        ("{from: {e.0.w: a}, to: {x: a+b}, sizes: {b: 1}, fill: {b: 0.5}}", ["cannot be filled with 0.5"]),
        ("{from: {q.bias: (a+b) (c+d)}, to: {}}", ["more than one sum"]),
        ("{from: {q.bias: (2 d)}, to: {x: d 2}}", ["give it a name"]),
        ("{from: e.<i>.w, to: e.<i-1>.w, for: {i: 3}}", ["<i-1> in e.<i-1>.w would be -1"]),
        ("{from: a, to: b, size: {}}", ["did you mean 'sizes'"]),
    ],
)
def test_a_mistake_is_refused_in_a_dry_run_with_its_line(remap, rule, words):
    state = {**attention().state_dict(), "e.0.w": torch.arange(2), "e.2.w": torch.arange(2)}
    said = remap(state, rule, flags=["--dry-run"], code=2)
    assert all(word in said for word in ["r.yaml, line 5: ", *words]) and said.count("line 2") == 0, said


def test_for_may_list_a_tied_head_that_the_folder_omits(remap):
    write("model/model.safetensors", {"model.embed_tokens.weight": numbered(4, 3)})
    write("model/config.json", {"model_type": "toy", "tie_word_embeddings": True, "vocab_size": 4})
    remap.write((GROW % 0).replace("[embed, head]", "[model.embed_tokens, lm_head]"))
    remap.run("model", "out", "--accept", "load")
    assert remap.reply["metrics"]["elements.filled"] == 6


def test_the_mistakes_of_all_rules_are_listed(remap):
    said = remap(attention().state_dict(), "{from: x, to: y}", "{from: {q.bias: a b}, to: {z: b a}}", code=2)
    assert "line 5: x matches no key" in said and "line 6: q.bias is [4]" in said


def test_a_version_goes_there_and_back_to_its_digest_and_replays(remap, store):
    torch.save({"state_dict": attention().state_dict(), "epoch": 3}, "in.pt")
    first = modelops.import_checkpoint("in.pt", name="net")
    remap.write(FUSE)
    there = modelops.transform("net@v1", recipe="r.yaml")
    assert "--reverse restores the keys, shapes and order." in there.notes
    assert "k.weight into rows 4:6" in Path(store.client.download_artifacts(there.run_id, "report.md", ".")).read_text()
    back = modelops.transform("net@v2", recipe="r.yaml", reverse=True)
    assert there.digest != first.digest == back.digest
    assert back.steps[0]["params"]["rules"][0]["from"] == [{"<m*>.qk.<p>": "(q+k) ..."}]
    ok("verify", "net@v3", "--replay")
    ok("pull", "net@v3", "--output", "back")
    assert_same(found := torch.load(next(Path("back").glob("*.pt")))["state_dict"], attention().state_dict())
    assert dict(found._metadata) == dict(attention().state_dict()._metadata)

    Path("r.yaml").write_text("# moved down\n" + Path("r.yaml").read_text())
    assert modelops.transform("net@v1", recipe="r.yaml").status == "reused"
    remap.write(FUSE.replace("<m*>.q.<p>: q ..., <m*>.k.<p>: k ...", "<m*>.k.<p>: k ..., <m*>.q.<p>: q ..."))
    assert modelops.transform("net@v1", recipe="r.yaml").status == "created"


def test_a_hook_rules_key_has_the_order_and_direction_but_not_the_line():
    def key(sides, before="", more=""):
        steps = f"[{{step: remap, with: {{rules: [{{from: {{x: a+b}}, to: {sides}}}]}}}}]"
        Path("rules.yaml").write_text(f"{before}rules:\n  - {{name: one, model: net, steps: {steps}{more}}}\n")
        return read_rules("rules.yaml").by_name["one"].work_key

    usual = key("{q: a, k: b}")
    assert usual == key("{q: a, k: b}", "\n\n")
    assert len({usual, key("{k: b, q: a}"), key("{q: a, k: b}", more=", reverse: true")}) == 3


def test_the_ledger_names_every_origin_and_its_rows(remap):
    remap(attention().state_dict(), FUSE, "{from: <r*>, to: net.<r*>}", flags=["--apply", "cast", "--dtype", "float16"])
    (group,) = [group for group in remap.reply["ledger"] if group["path"] == "net.qk.weight"]
    assert group["action"] == "joined" and remap.reply["metrics"]["tensors.dropped"] == 0
    assert [(part["origin"], part["placed"]) for part in group["parts"]] == [
        ("q.weight", "rows 0:4"),
        ("k.weight", "rows 4:6"),
    ]
    shown = cli("transform", "--model", "out.pt", "--recipe", "r.yaml", "--reverse", "--output", "back.pt").stdout
    assert "4 split" in shown and "from net.qk.weight rows 4:6" in shown


def test_a_tensor_that_a_split_replaces_is_shown_as_dropped(remap):
    remap(
        {"a.w": A, "b.w": B}, "{from: b.w, to: {}}", "{from: {a.w: (x+y) i}, to: {a.w: x i, b.w: y i}, sizes: {x: 1}}"
    )
    assert (
        remap.reply["metrics"].items() >= {"tensors.dropped": 1, "tensors.split": 2, "elements.discarded": 12}.items()
    )


def test_discarded_elements_can_be_gated_and_come_back_only_as_a_fill(remap):
    rule = "{from: {a.w: (keep+rest) i}, to: {a.w: keep i}, sizes: {keep: 1, rest: 3}, discard: [rest]%s}"
    assert "is 9" in remap({"a.w": A}, rule % "", flags=["--require", "elements.discarded==0"], code=3)
    assert_same(remap({"a.w": A}, rule % ""), {"a.w": A[:1]})
    assert "cannot come back" in remap.back(code=2)
    remap({"a.w": A}, rule % ", fill: {rest: 0}")
    assert_same(remap.back(), {"a.w": torch.cat([A[:1], torch.zeros(3, 3)])})


@pytest.mark.parametrize("fill", ["mean", "0.25"])
def test_a_fill_that_was_trained_is_discarded_only_if_accepted(remap, fill):
    grown = remap({"embed.weight": A.bfloat16()}, GROW.replace(", head", "") % fill)
    assert remap.reply["metrics"]["elements.filled"] == 6
    grown["embed.weight"][-1, -1] += 1
    torch.save(grown, "out.pt")
    assert "--accept filled" in remap.back(code=3)
    assert_same(remap.back("--accept", "filled"), {"embed.weight": A.bfloat16()})


def test_copies_are_not_tied_and_must_be_equal_in_reverse(remap):
    copies = remap({"a.w": A}, "{from: a.w, to: {a.w: ..., b.w: ..., c.w: ...}}")
    assert len({tensor.data_ptr() for tensor in copies.values()}) == 3
    torch.save({**copies, "c.w": B}, "out.pt")
    assert "c.w differs from its copy" in remap.back(code=3)


def test_twins_stay_tied_or_are_refused(remap):
    state = {"embed.weight": A, "head.weight": A}
    grown = remap(state, GROW % "mean")
    assert grown["embed.weight"].data_ptr() == grown["head.weight"].data_ptr()
    assert remap.reply["metrics"]["elements.filled"] == 6
    assert "are tied" in remap(state, GROW.replace(", head", "") % 0, code=2)


def test_like_gives_the_order_and_must_be_given_again_in_reverse(remap):
    old, new = {"b.w": A, "a.w": B}, {"a.w": A, "b.w": A}
    torch.save(new, "new.pt")
    assert_same(remap(old, like="new.pt"), {"a.w": B, "b.w": A})
    assert "--like" in remap.back(code=2)
    assert_same(remap.back("--like", "in.pt"), old)
    assert "1 missing: a.w" in remap(old, "{from: a.w, to: c.w}", like="new.pt", code=2)


def test_a_reverse_that_would_guess_an_optimizers_order_asks_for_like(remap):
    torch.manual_seed(0)
    net = nn.ModuleDict({"k": nn.Linear(3, 4), "q": nn.Linear(3, 4)})
    optimizer = torch.optim.AdamW(net.parameters())
    sum(weight.square().sum() for weight in net.parameters()).backward()
    optimizer.step()
    remap({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, FUSE)
    assert "--like" in remap.back(code=2)
    back = remap.back("--like", "in.pt")
    assert_same(back["model"], net.state_dict())
    torch.testing.assert_close(back["optimizer"]["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


def trained(names):
    torch.manual_seed(0)
    net = nn.ModuleDict({name: nn.Linear(3, 4) for name in names})
    optimizer = torch.optim.AdamW(net.parameters())
    sum(weight.square().sum() for weight in net.parameters()).backward()
    optimizer.step()
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, "in.pt")
    return modelops.import_checkpoint("in.pt", name="net")


def test_a_version_that_the_same_rules_made_goes_back_without_like(remap, store):
    first = trained("qk")
    remap.write(FUSE, slots="declared")
    modelops.transform("net@v1", recipe="r.yaml")
    assert modelops.transform("net@v2", recipe="r.yaml", reverse=True).digest == first.digest
    ok("verify", "net@v3", "--replay")
    remap.write(FUSE.replace("<m*>.q.<p>: q ..., <m*>.k.<p>: k ...", "<m*>.k.<p>: k ..., <m*>.q.<p>: q ..."))
    assert "--like" in fails(2, "transform", "--model", "net@v2", "--recipe", "r.yaml", "--reverse")


def test_a_recipe_can_name_the_old_code_where_its_reverse_gives_another_order(remap, store):
    first = trained("kq")
    remap.write(FUSE)
    modelops.transform("net@v1", recipe="r.yaml")
    assert "--like" in fails(2, "transform", "--model", "net@v2", "--recipe", "r.yaml", "--reverse")
    remap.write(FUSE, was_like="net@v1")
    assert modelops.transform("net@v2", recipe="r.yaml", reverse=True).digest == first.digest
    ok("verify", "net@v3", "--replay")


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("axes", ["(h %s) i", "(h i) %s", "%s h i"])
def test_the_ledger_shows_what_a_split_loses_of_a_join(remap, axes, steps):
    q, k, v, qkv = (axes % name for name in ("q", "k", "v", "(q+k+v)"))
    sizes = "sizes: {h: 2, q: 2, k: 2}"
    join = f"{{from: {{q: {q}, k: {k}, v: {v}}}, to: {{qkv: {qkv}}}, {sizes}}}"
    split = f"{{from: {{qkv: {qkv}}}, to: {{x: {k}, y: {v}}}, {sizes}, discard: [q]}}"
    shape = (2, 2, 2) if axes.startswith("%") else (4, 2)
    torch.save(old := {name: torch.rand(shape) for name in "qkv"}, "in.pt")
    remap.write(join, split)
    if steps == 2:
        remap.write(join)
        Path("r.yaml").write_text(Path("r.yaml").read_text() + f"  - {{step: remap, with: {{rules: [{split}]}}}}\n")
    assert_same(remap.run("in.pt", "out.pt"), {"x": old["k"], "y": old["v"]})
    found = {
        row["path"]: [part["origin"] for part in row.get("parts", ())] or row["action"] for row in remap.reply["ledger"]
    }
    assert found == {"x": ["k"], "y": ["v"], "q": "dropped"}


def test_a_reverse_that_parts_a_modules_keys_asks_for_like_too(remap):
    net = nn.ModuleDict({name: nn.Linear(3, 3, bias=False) for name in "abc"})
    optimizer = torch.optim.AdamW(net.parameters())
    sum(weight.square().sum() for weight in net.parameters()).backward()
    optimizer.step()
    saved = {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
    there = remap(saved, "{from: c.weight, to: a.gate}", slots="declared")
    assert list(there["model"]) == ["a.weight", "a.gate", "b.weight"]
    assert "--like" in remap.back(code=2)


def test_a_step_with_no_reverse_is_named(remap):
    assert "cast has no reverse" in remap({"a.w": A}, FUSE, flags=["--apply", "cast", "--reverse"], code=2)


def test_values_that_are_no_tensors_are_renamed_too(remap):
    found = remap({"a.w": A, "a.b": B, "a._extra_state": {"n": 1}}, "{from: a.<p>, to: b.<p>}")
    assert list(found) == ["b.w", "b.b", "b._extra_state"] and found["b._extra_state"] == {"n": 1}
    assert "not a plain tensor" in remap(found, "{from: {b._extra_state: o i}, to: {b.x: i o}}", code=2)


def test_an_average_that_only_some_rules_match_is_refused(remap):
    square = numbered(3, 3)
    state = {f"{copy}.{n}.weight": square + at for at, copy in enumerate(["model", "ema"]) for n in "ab"}
    turn = "{from: {%s.weight: o i}, to: {%s.weight: i o}}"
    first, second = turn % ("model.a", "model.a"), turn % ("model.b", "model.b")
    assert_same(remap({"state_dict": state}, first, second)["state_dict"], {key: it.T for key, it in state.items()})
    said = remap({"state_dict": state}, turn % ("<m>.a", "<m>.a"), second, code=3)
    assert "elements in another order in b.weight" in said


def test_factored_state_is_refused_even_for_a_single_row(remap):
    state = {0: {"step": torch.tensor(1.0), "row_var": torch.ones(1, 1), "col_var": torch.ones(1, 3)}}
    saved = {"model": {"a.weight": A[:1]}, "optimizer": {"state": state, "param_groups": [{"params": [0]}]}}
    assert "row_var" in remap(saved, "{from: {a.weight: o i}, to: {a.weight: i o}}", code=3)


def test_a_result_goes_to_its_first_sources_shard(remap):
    names = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    write(f"in/{names[0]}", {"k.weight": B, "embed.weight": A})
    write(f"in/{names[1]}", {"q.weight": A})
    homes = {"k.weight": names[0], "embed.weight": names[0], "q.weight": names[1]}
    write("in/model.safetensors.index.json", {"metadata": {}, "weight_map": homes})
    write("in/config.json", {"model_type": "toy", "text_config": {"rows": 8}})
    remap.write(FUSE.replace("q: 4", "q: text_config.rows // 2"), GROW.replace(", head", "") % 0)
    remap.run("in", "out", "--accept", "load")
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index == {"metadata": {"total_size": 168}, "weight_map": {"embed.weight": names[0], "qk.weight": names[1]}}
    assert_same(load_file(f"out/{names[1]}"), {"qk.weight": torch.cat([A, B])})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_is_split(remap):
    dcp.save({"model": {"qk.weight": torch.cat([A, B])}}, checkpoint_id="in", no_dist=True)
    remap.write(FUSE)
    assert_same(remap.run("in", "out.pt", "--reverse")["model"], {"q.weight": A, "k.weight": B})


def test_a_hook_rule_goes_back_with_the_old_code_that_its_recipe_names(remap, store):
    first = trained("kq")
    remap.write(FUSE, was_like="net@v1")
    remap.run("in.pt", "out.pt")
    Path("rules.yaml").write_text("rules: [{name: back, model: new, recipe: r.yaml, reverse: true, destination: old}]")
    task = Task.of("back", register(store.client, "new", Path("out.pt").resolve()))
    assert attempt(Store.at(), read_rules("rules.yaml"), task).status == "created"
    assert ok("inspect", "old@v1")["digest"] == first.digest


def test_a_familys_hops_go_back_without_like_from_the_version_that_they_made(store):
    first = trained("qk")
    hop = "steps: [{step: remap, with: {slots: declared, rules: [%s]}}]"
    layouts = [
        "name: v1, has: [q.weight]",
        f"name: v2, has: [qk.weight], {hop % FUSE}",
        f"name: v3, has: [net.qk.weight], {hop % '{from: <r*>, to: net.<r*>}'}",
    ]
    Path("lm.yaml").write_text("family: lm\nlayouts:\n" + "".join(f"  - {{{layout}}}\n" for layout in layouts))
    ok("transform", "--model", "net@v1", "--plugin", "lm.yaml")
    assert ok("transform", "--model", "net@v2", "--plugin", "lm.yaml", "--to", "v1")["digest"] == first.digest
