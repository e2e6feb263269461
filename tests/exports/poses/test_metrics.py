import numpy as np
import pytest
import torch

from modelops.exports.poses import metrics
from modelops.exports.poses.alignment import align
from modelops.operations.export_poses import export_poses
from tests.exports.trees import tree
from tests.support.command_line import cli, fails


def measure(generated, reference, **settings):
    torch.save({"outputs": [generated], "reference": [reference]}, "outputs.pt")
    return export_poses("outputs.pt", chunk_frames=1, output="out", overwrite=True, **settings)


def cheapest(first, second):
    total = {(-1, -1): 0.0}
    for i, j in np.ndindex(len(first), len(second)):
        before = min(total.get(cell, np.inf) for cell in ((i - 1, j), (i, j - 1), (i - 1, j - 1)))
        total[i, j] = before + np.linalg.norm(first[i] - second[j])
    return total[len(first) - 1, len(second) - 1]


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 7), (7, 1), (2, 2), (9, 20), (20, 9)])
def test_the_alignment_is_a_cheapest_path(rows, columns):
    random = np.random.default_rng(rows)
    first, second = (1e6 + random.normal(size=(length, 3)) for length in (rows, columns))
    ours, theirs = align(first, second)
    assert (ours[0], theirs[0], ours[-1], theirs[-1]) == (0, 0, rows - 1, columns - 1)
    assert set(zip(np.diff(ours), np.diff(theirs), strict=True)) <= {(0, 1), (1, 0), (1, 1)}
    assert np.linalg.norm(first[ours] - second[theirs], axis=1).sum() == pytest.approx(cheapest(first, second))


def test_frames_that_stand_still_align_one_to_one():
    frames = np.repeat(np.random.default_rng(0).normal(size=(3, 240)), 4, axis=0)
    assert align(frames, frames) == ([*range(12)], [*range(12)])


def test_coords_reads_flat_frames_and_leaves_joints_as_they_are():
    offset = np.tile([3.0, 4, 0, 0, 0, 0], (2, 1))
    assert measure(offset, 0 * offset).metrics["mpjpe"] == pytest.approx(5 / 3)
    assert measure(offset, 0 * offset, coords=3).metrics["mpjpe"] == 5 / 2
    assert measure(offset.reshape(2, 2, 3), 0 * offset).metrics["mpjpe"] == 5 / 2


def test_pck_counts_errors_strictly_below_the_threshold():
    offset = np.array([[3.0, 4, 0, 1]])
    assert measure(offset, 0 * offset, pck_threshold=5).metrics["pck"] == 0.5
    assert measure(offset, 0 * offset, pck_threshold=5.001).metrics["pck"] == 1


def test_frechet_distance_of_a_shift_is_its_square_even_with_few_frames():
    frames = np.random.default_rng(0).integers(100, size=(3, 240)) + 1e4
    assert measure(frames + 0.5, frames).metrics["frechet_raw_frames"] == pytest.approx(240 * 0.25, abs=1e-6)


def test_a_metric_that_cannot_be_measured_is_reported_as_not_run(monkeypatch):
    result = measure(np.ones((4, 151)), np.ones((4, 151)), coords=3)
    assert set(result.not_run) == {"mpjpe", "pck", "dtw_mje"} and "--coords" in result.warnings[0]
    assert set(measure(np.ones((1, 2)), np.ones((1, 2))).not_run) == {"frechet_raw_frames"}
    monkeypatch.setattr(metrics, "MAX_ALIGNMENT_CELLS", 15)
    result = measure(np.ones((4, 2)), np.ones((4, 2)))
    assert set(result.not_run) == {"dtw_mje"} and "dtw_mje" not in result.metrics


def test_metrics_can_be_skipped(poses):
    ran = cli(*poses, "--no-metrics", "--output", "out")
    assert ran.stdout.count("not run: --no-metrics") == 5 and not ran.stderr
    assert len(tree("out/generated")) == 2


@pytest.mark.parametrize("flag", [("--chunk-frames", 0), ("--coords", 0), ("--pck-threshold", "nan")])
def test_impossible_flags_are_refused(poses, flag):
    assert flag[0] in fails(2, *poses, *flag, "--output", "out")
