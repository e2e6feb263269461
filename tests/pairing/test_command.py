"""The command, from the files that it takes to the recipe that `transform` runs."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from modelops.jobs import suggested_recipe
from modelops.pairing.migration import find_migration
from modelops.pairing.rules import Rewrite
from tests.formats.containers.models import save
from tests.pairing.states import assert_equal, fresh, migrated, moves, state, suggested
from tests.support.cases import case, cases
from tests.support.checkpoints import flip_bit, read, saved
from tests.support.command_line import cli, fails, ok

JASPER = [
    r"^audio_preprocessor\.",
    r"^jasper_encoder\.encoder\. -> encoder.layers.",
    r"^jasper_decoder\.decoder_layers\. -> decoder.layers.",
]
OLD, NEW = "stem:8x4 enc.0 enc.1", "stem:8x4 layers.0 layers.1"


@pytest.fixture
def files():
    torch.save(state(OLD), "old.pt")
    torch.save(fresh(NEW), "new.pt")
    return "old.pt", "new.pt"


@pytest.mark.parametrize("folder", cases("jasper", "*/expected_state_dict.safetensors"))
def test_a_fresh_v2_jasper_is_enough_to_convert_a_v1(folder):
    expected = load_file(folder / "expected_state_dict.safetensors")
    torch.save({key: torch.zeros_like(value) for key, value in expected.items()}, "new.pt")
    reply = ok("suggest", folder / "input.pt", "new.pt", "--output", "migrate.yaml")
    if folder.name == "already_v2":
        assert reply["status"] == "unchanged"
    else:
        assert set(JASPER) <= {rule["text"] for rule in reply["rules"]}
        job = ("transform", "--model", folder / "input.pt", "--recipe", "migrate.yaml", "--output", "migrated.pt")
        if folder.name == "twelve_blocks":
            # No slot has state, so nothing shows whether the two dropped tensors had slots: 246 to 248 would be left.
            assert "in several ways" in fails(3, *job)
            job += ("--set", f"drop-keys.untrained={JASPER[0]}")
        ok(*job)
        assert_equal(torch.load("migrated.pt")["state_dict"], expected)


def test_the_full_jasper_gives_jaspers_own_three_rules():
    rows = json.loads((case("jasper", "full_10x5dr_listing") / "keys.json").read_text())
    with torch.device("meta"):
        old, new = ({row[side]: torch.empty(row["shape"]) for row in rows if row[side]} for side in ("v1", "v2"))
    found = find_migration({(): read(saved(old)).tree}, {(): read(saved(new)).tree}, may_be_ordered=True)
    assert {key: pair.new for key, pair in found.pairs.items()} == {row["v1"]: row["v2"] for row in rows if row["v2"]}
    assert [rule.text for rule in suggested_recipe.rules_for(found, {(): old})] == JASPER


def test_a_transformers_folder_gets_the_names_that_its_library_gives_in_memory():
    config = hf.ViTConfig(
        hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    model = hf.ViTForImageClassification(config)
    model.save_pretrained("vit")
    torch.save(model.state_dict(), "memory.pt")
    if load_file("vit/model.safetensors").keys() == model.state_dict().keys():
        pytest.skip("this release of transformers saves ViT under its own names")
    ok("suggest", "vit", "memory.pt", "--output", "migrate.yaml")
    assert_equal(migrated(source="vit"), model.state_dict())


def test_a_model_folder_can_be_the_new_side_and_so_can_a_model_on_the_meta_device():
    model = save("bert", max_shard_size="5kB")
    torch.save({f"module.{key}": value for key, value in model.state_dict().items()}, "old.pt")
    torch.save(model.to("meta").state_dict(), "meta.pt")
    for new in ("model", "meta.pt"):
        assert [rule["text"] for rule in ok("suggest", "old.pt", new)["rules"]] == [r"^module\. ->"]


def test_a_version_is_migrated_by_the_printed_recipe(store, files):
    ok("import", "old.pt", "--name", store.name)
    ran = cli("suggest", f"{store.name}@v1", "new.pt")
    assert ran.stdout.splitlines()[-2:] == ["        # 2 keys paired by shape alone", r"        - '^enc\. -> layers.'"]
    Path("migrate.yaml").write_text(ran.stdout)
    assert ok("transform", "--model", f"{store.name}@v1", "--recipe", "migrate.yaml")["version"] == 2


def test_with_doubts_it_writes_what_is_certain_and_exits_3():
    torch.save(old := state("enc.fc:8x4 enc.query enc.key"), "old.pt")
    torch.save(fresh("net.k net.q net.fc:8x4"), "new.pt")
    ran = cli("suggest", "old.pt", "new.pt", "--output", "migrate.yaml")
    assert ran.code == 3
    assert "old  enc.query.weight" in ran.stdout
    assert "#     new  net.q.weight" in Path("migrate.yaml").read_text()
    assert_equal(migrated(), {"net.fc.weight": old.pop("enc.fc.weight"), **old})
    reply = cli("suggest", "old.pt", "new.pt", "--json").json
    assert (reply["status"], reply["checks"][-1]["outcome"]) == ("incomplete", "not run")


def test_equal_keys_leave_nothing_to_do(files):
    save_file(fresh(OLD), "same.safetensors")
    ran = cli("suggest", "old.pt", "same.safetensors", "--output", "migrate.yaml")
    assert (ran.code, ran.stdout.startswith("nothing to do"), Path("migrate.yaml").exists()) == (0, True, False)


def test_no_file_is_replaced_unasked_and_no_checkpoint_at_all(files):
    Path("migrate.yaml").write_text("mine")
    assert "--overwrite" in fails(2, "suggest", *files, "--output", "migrate.yaml")
    assert Path("migrate.yaml").read_text() == "mine"
    assert "is a file of" in fails(2, "suggest", *files, "--output", "old.pt", "--overwrite")
    assert (
        ok("suggest", *files, "--output", "migrate.yaml", "--overwrite")["recipe"] == Path("migrate.yaml").read_text()
    )


def test_files_that_cannot_be_used_are_named(files):
    torch.save({"epoch": 3}, "empty.pt")
    assert "empty.pt has no state dict" in fails(2, "suggest", "old.pt", "empty.pt")
    flip_bit("old.pt")
    assert "CRC" in fails(3, "suggest", *files)


def test_the_proof_catches_rules_that_give_the_right_keys_to_the_wrong_tensors(files, monkeypatch):
    crossed = [Rewrite(r"^enc\.0", "layers.1", []), Rewrite(r"^enc\.1", "layers.0", [])]
    monkeypatch.setattr(suggested_recipe, "rewrites", lambda targets: crossed)
    assert "every tensor goes where it was paired" in fails(3, "suggest", *files, "--output", "migrate.yaml")
    assert not Path("migrate.yaml").exists()


def test_the_ema_follows_and_the_optimizer_stays():
    weights, ema = state(OLD), {f"module.{key}": value for key, value in state(OLD, seed=2).items()}
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).state_dict()
    new = fresh("net.enc.0 net.enc.1 input.stem:8x4")
    found = suggested({"state_dict": weights, "model_ema": ema, "optimizer": optimizer}, new, output="migrate.yaml")
    result = migrated()
    assert result["state_dict"].keys() == new.keys() == {key.removeprefix("module.") for key in result["model_ema"]}
    assert result["optimizer"] == optimizer
    assert "would be misaligned" in " ".join(found.warnings)


def test_another_network_in_the_file_is_never_renamed():
    old = {"D": state("conv:3x3 out:1x3"), "G": state("conv:8x4 up:9x8 rgb:3x9")}
    found = suggested(old, fresh("net.conv:8x4 net.up:9x8 net.rgb:3x9"))
    assert moves(found) == {"up": "net.up", "rgb": "net.rgb"}
    assert [(doubt.old, "also change D" in doubt.reason) for doubt in found.doubts] == [(["conv.weight"], True)]


def test_each_network_is_compared_with_its_namesake():
    old = {"G": state("g.a:8x4 g.b"), "D": state("d.a:8x4 d.b")}
    found = suggested(old, {"D": fresh("critic.a:8x4 critic.b"), "G": fresh("gen.a:8x4 gen.b")})
    assert [rule.text for rule in found.rules] == [r"^g\. -> gen.", r"^d\. -> critic."]


def test_odd_names_stay_text_in_rules_and_in_comments():
    names = ["it's #1", "a -> b", "x\nsteps: []"]
    old = {f"{name}.weight": torch.randn(4, 4) for name in names}
    new = {f"{name}.weight": value for name, value in zip([*names[1:], "$1 \\"], old.values(), strict=True)}
    suggested(old, {**new, "new\nto: v2": torch.ones(3)}, output="migrate.yaml")
    assert_equal(migrated(), new)
