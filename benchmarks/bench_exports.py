"""The exports, to a folder, against plain scripts that write the same files and wait for the disk, as we do."""

import filecmp
import shutil
import sys
from dataclasses import replace

from benchmarks.harness import MODELOPS, Contender, Row, interleave, ratio_row
from examples import make_features, make_poses

PLAIN_FEATURES = """
import os, struct, sys
import numpy as np, yaml
root, out, fixed = sys.argv[1], sys.argv[2], int(sys.argv[3])
os.chdir(root)
os.makedirs(out)
conf = yaml.safe_load(open("conf/ctc_config.yaml"))
context, rows, count = np.arange(-conf["left_ctx"], conf["right_ctx"] + 1), [], 0
for line in open(conf["valid_scp_path"]):
    path, offset = line.split()[1].split(":")
    with open(path, "rb") as archive:
        archive.seek(int(offset))
        frames, columns = struct.unpack("<6xixi", archive.read(15))
        matrix = np.frombuffer(archive.read(4 * frames * columns), "<f4").reshape(frames, columns)
    kept = np.arange(0, frames, conf["n_skip_frame"])
    rows.append(matrix[np.clip(kept[:, None] + context, 0, frames - 1)].reshape(len(kept), -1))
    if len(rows) == 16:
        longest = max(map(len, rows))
        batch = np.zeros((16, fixed or longest + -longest % conf["n_downsample"], rows[0].shape[1]), "<f4")
        for index, row in enumerate(rows):
            batch[index, : len(row)] = row
        rows, count = [], count + 1
        batch.tofile(f"{out}/inputs_{count}.bin")
os.sync()
"""
PLAIN_POSES = """
import os, sys
import numpy as np, torch
data, out, count = torch.load(sys.argv[1]), sys.argv[2], 0
os.makedirs(f"{out}/generated"), os.makedirs(f"{out}/reference")
for pair in zip(data["outputs"], data["reference"]):
    for start in range(0, min(map(len, pair)) - 63, 64):
        for side, poses in zip(("generated", "reference"), pair):
            np.savez(f"{out}/{side}/chunk_{count}.npz", poses[start : start + 64].reshape(64, -1).numpy())
        count += 1
os.sync()
"""


def run(folder):
    yield from _features(folder / "features")
    yield from _poses(folder / "poses")


def _features(folder):
    ours, plain = folder / "ours", folder / "plain"
    padded = {}
    for count in (400, 4000):
        conf = make_features.write(folder, count, frames=300)
        command = [*MODELOPS, "export", "features", "--conf", conf, "--root", folder, "--batchsize", 16]
        for fixed in (0, 390):
            flags = ["--pad-frames", fixed] if fixed else []
            padded[count], theirs = interleave(
                _writing(ours, [*command, *flags, "--output", ours]),
                _writing(plain, [sys.executable, "-c", PLAIN_FEATURES, folder, plain, fixed]),
            )
            _require_same(ours / "batches", plain)
            job = f"export features, {count:,} utterances padded to {fixed or 'the longest'}, against a NumPy loop"
            # The small export is mostly start-up, so it has no target.
            row = ratio_row(job, padded[count], theirs, 1.5)
            yield row if count > 400 else replace(row, target="none", is_met=True)
    small, large = padded.values()
    growth = f"{large.wall / small.wall:.1f} times the time, {large.peak_mib / small.peak_mib:.2f} times the memory"
    is_met = large.wall <= 11 * small.wall and large.peak_mib <= 1.25 * small.peak_mib
    yield Row("export features, ten times the utterances", growth, "11 times, 1.25 times", is_met)
    shutil.rmtree(folder)


def _poses(folder):
    source, ours, plain = make_poses.write(folder, clips=640, frames=150, joints=120), folder / "ours", folder / "plain"
    command = [*MODELOPS, "export", "poses", source, "--output", ours]
    chunking, measuring, theirs = interleave(
        _writing(ours, [*command, "--no-metrics"]),
        _writing(ours, command),
        _writing(plain, [sys.executable, "-c", PLAIN_POSES, source, plain]),
    )
    for side in ("generated", "reference"):
        _require_same(ours / side, plain / side)
    yield ratio_row("export poses, 640 clips, --no-metrics, against torch.load and np.savez", chunking, theirs, 1)
    added = measuring.wall - chunking.wall
    yield Row("export poses, the time that the metrics add", f"{added:.1f} s", "under 10 s", added < 10)


def _writing(output, command):
    return Contender(command, before=lambda: shutil.rmtree(output, ignore_errors=True))


def _require_same(ours, plain):
    names = sorted({path.name for folder in (ours, plain) for path in folder.iterdir()})
    _, different, missing = filecmp.cmpfiles(ours, plain, names, shallow=False)
    if different or missing or not names:
        raise RuntimeError(f"{ours} and {plain} differ in {[*different, *missing][:5]}")
