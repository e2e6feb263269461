"""References that come from a second file."""

from pathlib import Path

import numpy as np
import pytest
import torch

import modelops
from tests.exports.trees import manifest, tree
from tests.support.command_line import fails, ok

TRUE = torch.arange(2 * 5 * 2 * 3, dtype=torch.float32).reshape(2, 5, 2, 3)
MADE = TRUE + 1
KEYED, TRUTH = {"a": MADE[0], "b": MADE[1]}, {"b": TRUE[1], "a": TRUE[0]}
FLAGS = ("--chunk-frames", 2, "--no-preview")
EXPORT = ("export", "poses", "made.pt", "--reference", "truth.pt", *FLAGS, "--output", "out")


def save(made=KEYED, truth=TRUTH):
    torch.save(made, "made.pt")
    torch.save(truth, "truth.pt")


def wrapped(clips):
    return {name: {"name": name, "text": f"said {name}", "poses_3d": poses} for name, poses in clips.items()}


@pytest.mark.parametrize(
    ("made", "truth"),
    [
        (KEYED, TRUTH),
        (KEYED, wrapped(TRUTH)),
        (wrapped(KEYED), {"poses_3d": TRUTH}),
        ({"outputs": MADE, "ids": ["a", "b"]}, {"reference": [TRUE[1], TRUE[0]], "ids": ["b", "a"]}),
        ({"outputs": KEYED}, {"reference": TRUE, "ids": ["a", "b"]}),
    ],
)
def test_two_files_are_paired_by_id_and_give_what_one_file_gives(made, truth):
    save(made, truth)
    torch.save({"outputs": MADE, "reference": TRUE}, "both.pt")
    one, two = ok("export", "poses", "both.pt", *FLAGS, "--output", "one"), ok(*EXPORT)
    assert two["metrics"] == one["metrics"] | {"references.unused": 0} and not two["warnings"]
    assert all(tree(f"out/{side}") == tree(f"one/{side}") for side in ("generated", "reference"))
    assert np.array_equal(np.load("out/reference/chunk_2.npz")["arr_0"], TRUE[1, :2].flatten(1))
    assert [chunk["id"] for chunk in manifest()["chunks"]] == ["a", "a", "b", "b"]


def test_what_is_not_used_is_named():
    save({"outputs": [MADE[0]], "reference": [MADE[0]], "ids": ["a"]}, wrapped(TRUTH))
    reply = ok(*EXPORT)
    assert "'reference' in made.pt was not used" in reply["warnings"][0] and "leave out 'b'" in reply["warnings"][1]
    assert reply["metrics"]["mpjpe"] == pytest.approx(3**0.5)
    assert (manifest()["unused_references"], manifest()["sequences"][0]["text"]) == (["b"], "said a")


@pytest.mark.parametrize(
    ("made", "truth", "cause"),
    [
        (KEYED, {"a": TRUE[0], "B": TRUE[1]}, "no reference for 1 clip of made.pt: 'b'"),
        ({"outputs": MADE}, TRUTH, "clip 0 of made.pt has no id"),
        (KEYED, list(TRUE), "truth.pt does not hold a dict"),
        (KEYED, {"a": {"poses_2d": TRUE[0]}}, "without 'poses_3d'; its keys are 'poses_2d'"),
        (KEYED, {"reference": [*TRUE, TRUE[0]], "ids": ["a", "b", "b"]}, "several references for clip 'b'"),
        (KEYED, {"reference": TRUE, "ids": ["b", "a"]}, "not the generated ones in order"),
        (KEYED, TRUTH | {"b": TRUE[1, :, :1]}, "[5, 2, 3] in made.pt but [5, 1, 3] in truth.pt"),
        (KEYED, TRUTH | {"b": None}, "truth.pt: clip 1 ('b')"),
        ({}, TRUTH, "would be empty"),
    ],
)
def test_files_that_do_not_pair_are_refused(made, truth, cause):
    save(made, truth)
    said = fails(2, *EXPORT)
    assert cause in said and "--reference" not in said and not Path("out").exists()


def test_hints_lead_to_a_command_that_works():
    save()
    assert "add --reference" in fails(2, "export", "poses", "made.pt")
    assert "with itself" in fails(2, "export", "poses", "made.pt", "--reference", "made.pt")
    said = fails(2, "export", "poses", "made.pt", "--reference", ".")
    assert "several pose files" in said and "--file" not in said


def test_the_reference_is_an_input_of_the_run_and_of_its_key(store):
    def export(reference):
        return modelops.export_poses("made.pt", reference=reference, chunk_frames=2, preview=False)

    save()
    modelops.import_checkpoint("truth.pt", "truth")
    first = export(Path("truth.pt"))
    inputs = store.client.get_run(first.run_id).inputs.dataset_inputs
    assert sorted(item.tags[0].value for item in inputs) == ["poses", "reference"]
    assert export("truth@v1").run_id == first.run_id
    save(truth=KEYED | {"a": TRUE[0]})
    assert export("truth.pt").status == "created"


def test_the_reference_may_be_another_file_of_the_sources_folder():
    save()
    Path("results").mkdir()
    for name in ("made.pt", "truth.pt"):
        Path(name).rename(f"results/{name}")
    ok("export", "poses", "results", "--file", "made.pt", "--reference", "truth.pt", *FLAGS, "--output", "out")
    assert [item["name"] for item in manifest()["inputs"]] == ["results/made.pt", "results/truth.pt"]
