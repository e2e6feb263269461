"""Rules do exactly what the pairs say, in few lines."""

import random

from modelops import Checkpoint, Tensor
from modelops.general_steps.rename import RenameKeys, rename_keys
from modelops.pairing.rules import drop_patterns, rewrites


def texts(targets):
    return [f"{rewrite.pattern} -> {rewrite.replacement}".rstrip() for rewrite in rewrites(targets)]


def test_any_renaming_is_reproduced_by_the_real_step():
    parts = ["a", "b", "fc1", "fc2", "0", "1", "10", "module", "swapped", "x->y", " z ", "$1", "\\1", "(", "é", "#"]
    tensor = Tensor.from_numpy([1.0])
    for seed in range(200):
        rng = random.Random(seed)
        names = list(dict.fromkeys(".".join(rng.choices(parts, k=rng.randint(1, 4))) for _ in range(14)))
        targets = dict(zip(names[:8], rng.sample(names, 8), strict=True))
        result = rename_keys(Checkpoint(dict.fromkeys(targets, tensor)), RenameKeys(rule=texts(targets)))
        assert list(result.tree) == list(targets.values()), seed


def test_thousands_of_keys_need_one_rule_for_each_change():
    targets = {
        f"module.layer_{layer}.experts.{expert}.{old}.weight": f"blocks.{layer}.experts.{expert}.{new}.weight"
        for layer in range(12)
        for expert in range(64)
        for old, new in (("w1", "gate"), ("w2", "down"), ("up", "up"))
    }
    assert texts(targets) == [r"^module\.layer_(\d+)\. -> blocks.\1.", r"\.w1\. -> .gate.", r"\.w2\. -> .down."]


def test_a_rule_never_touches_a_key_that_is_to_stay():
    targets = {
        "enc.0.fc.weight": "net.0.fc.weight",
        "enc.1.fc.weight": "net.1.fc.weight",
        "enc.0.q.weight": "enc.0.q.weight",
    }
    assert texts(targets) == [r"^enc\.(\d+)\.fc\. -> net.\1.fc."]


def test_drops_are_as_general_as_the_kept_keys_allow():
    dropped = ["h.0.mask", "h.1.mask", "aux.weight", "aux.bias"]
    assert drop_patterns(dropped, ["h.0.weight", "h.1.weight", "aux2.weight"]) == {
        r"^h\.\d+\.mask$": dropped[:2],
        r"^aux\.": dropped[2:],
    }
