"""The containers that poses are saved in, and what is refused."""

import os
import pickle
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from modelops.base.errors import InputError
from modelops.checkpoint.reading import STRICT
from modelops.exports.poses.clips import Clips
from modelops.tensors.streams import MemorySource
from tests.exports.trees import manifest, tree
from tests.support.command_line import fails, ok

POSES = torch.arange(2 * 5 * 3 * 2, dtype=torch.float32).reshape(2, 5, 3, 2)
EXPORT = ["export", "poses", "outputs.pt", "--chunk-frames", 2, "--output"]


class Sentinel:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def save(outputs, reference, **others):
    torch.save({"outputs": outputs, "reference": reference, **others}, "outputs.pt")


@pytest.mark.parametrize(
    ("outputs", "reference"),
    [
        (POSES.bfloat16(), POSES.flatten(2)),
        (POSES.transpose(0, 1).contiguous().transpose(0, 1), POSES.numpy()),
        ([list(clip) for clip in POSES], POSES.long().tolist()),
        ({"a": POSES[0], "b": POSES[1]}, {"b": POSES[1], "a": POSES[0]}),
    ],
    ids=["flat beside joints", "strided", "lists of frames", "keyed by id"],
)
def test_the_container_does_not_change_the_chunks(outputs, reference):
    save(outputs, reference)
    assert ok(*EXPORT, "out")["metrics"]["mpjpe"] == 0
    assert tree("out/generated") == tree("out/reference")
    assert np.array_equal(np.load("out/generated/chunk_3.npz")["arr_0"], POSES[1, 2:4].flatten(1))


@pytest.mark.parametrize(
    ("outputs", "reference", "cause"),
    [
        ([], [], "would be empty"),
        (3, [POSES[0]], "not a list of sequences"),
        ([None], [POSES[0]], "clip 0 of 'outputs' holds values that are not plain numbers"),
        ([[[1, 2], [3]]], [POSES[0]], "rows of different lengths"),
        ([POSES[0].cfloat()], [POSES[0]], "complex64"),
        ([POSES[0].reshape(5, 2, 3)], [POSES[0]], "[5, 2, 3] in 'outputs' but [5, 3, 2]"),
        ([POSES[0], POSES[1, :, :2]],) * 2 + ("clip 1 has frames of shape [2, 2], but clip 0 has [3, 2]",),
        ({"a": POSES[0]}, {"b": POSES[0]}, "only one side"),
        (torch.empty(2**40, 0, 2),) * 2 + ("the limit is 1,000,000",),
        ([torch.zeros(1).expand(10**7, 2)],) * 2 + ("5,000,000 chunks",),
        ([torch.zeros(1).expand(10**7, 2)] * 100,) * 2 + ("expand past the limit",),
    ],
)
def test_what_is_not_pairs_of_sequences_is_refused(outputs, reference, cause):
    save(outputs, reference)
    assert cause in fails(2, *EXPORT, "out")


def test_code_in_the_file_is_never_run():
    save(POSES, POSES, extra=Sentinel())
    assert "mkdir" in fails(2, *EXPORT, "out")
    assert "mkdir" in ok(*EXPORT, "out", "--drop-unknown")["warnings"][0]
    assert not Path("ran").exists()


@pytest.mark.parametrize("stack", [lambda poses: poses, list], ids=["stacked", "views"])
def test_a_flipped_bit_is_noticed(stack):
    save(stack(POSES), stack(POSES + 100))
    content = bytearray(Path("outputs.pt").read_bytes())
    content[content.index((POSES + 100).numpy().tobytes()) + 5] ^= 1
    Path("outputs.pt").write_bytes(content)
    assert "CRC" in fails(3, *EXPORT, "out")


def test_ids_stay_text_and_unusable_texts_are_ignored_with_a_warning():
    ids = ['../"<b>\n\udc80', "手話"]
    save(POSES, POSES, ids=ids, texts=["only one"])
    assert "'texts'" in ok(*EXPORT, "out")["warnings"][0]
    assert [chunk["id"] for chunk in manifest()["chunks"]] == [ids[0], ids[0], ids[1], ids[1]]


def test_a_clip_without_frames_is_discarded():
    save([POSES[0], POSES[0, :0]], POSES)
    metrics = ok(*EXPORT, "out")["metrics"]
    assert (metrics["clips.discarded"], metrics["length_ratio"], metrics["dtw_mje"]) == (1, 0.5, 0)


ARRAYS = st.lists(st.integers(0, 2), max_size=4).map(np.ones)
NODES = st.recursive(
    st.none() | st.floats() | st.sampled_from([1, 10**400, "a", True]) | ARRAYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.integers(0, 1), inner),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(NODES, NODES, st.booleans())
@pytest.mark.filterwarnings("error")
def test_any_tree_gives_matching_pairs_or_our_error(side, ids, nested):
    side = [side] if nested else side
    file = MemorySource("outputs.pkl", pickle.dumps({"outputs": side, "reference": side, "ids": ids}))
    with suppress(InputError):
        for clip, generated, reference in Clips(file, file.name, STRICT):
            assert generated.shape == reference.shape == (clip.paired_frames, clip.width)
