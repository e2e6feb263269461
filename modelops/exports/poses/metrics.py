"""How close generated poses are to their references, gathered one clip at a time, in float64."""

from collections.abc import Iterable

import numpy as np

from modelops.exports.poses.alignment import align
from modelops.exports.poses.clips import Clip
from modelops.tensors.dtypes import Array

NAMES = ("mpjpe", "pck", "dtw_mje", "length_ratio", "frechet_raw_frames")
MAX_ALIGNMENT_CELLS = 25_000_000
MAX_COVARIANCE_WIDTH = 4096


class Metrics:
    def __init__(self, width: int, coords: int, pck_threshold: float) -> None:
        self._coords, self._threshold = coords, pck_threshold
        self._sums, self._counts = dict.fromkeys(NAMES, 0.0), dict.fromkeys(NAMES, 0)
        self._moments = _Moments(), _Moments()
        self.not_run: dict[str, str] = {}
        if width % coords:
            reason = f"a frame of {width} values is not joints of {coords} coordinates; see --coords"
            self.give_up(("mpjpe", "pck", "dtw_mje"), reason)
        if width > MAX_COVARIANCE_WIDTH:
            self.give_up(["frechet_raw_frames"], f"frames are wider than the limit of {MAX_COVARIANCE_WIDTH:,} values")

    def give_up(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            self.not_run.setdefault(name, reason)

    def add(self, clip: Clip, generated: Array, reference: Array) -> None:
        if len(self.not_run) == len(NAMES) or not len(reference):
            return
        self._pool("length_ratio", np.array(len(generated) / len(reference)))
        if not (paired := clip.paired_frames):
            return
        generated, reference = generated.astype("f8"), reference.astype("f8")
        if "mpjpe" not in self.not_run:
            errors = self._joint_errors(generated[:paired], reference[:paired])
            self._pool("mpjpe", errors)
            self._pool("pck", errors < self._threshold)
        if len(generated) * len(reference) > MAX_ALIGNMENT_CELLS:
            self.give_up(["dtw_mje"], f"{clip} has more than the limit of {MAX_ALIGNMENT_CELLS:,} pairs of frames")
        if "dtw_mje" not in self.not_run:
            ours, theirs = align(generated, reference)
            self._pool("dtw_mje", self._joint_errors(generated[ours], reference[theirs]))
        if "frechet_raw_frames" not in self.not_run:
            self._moments[0].add(generated[:paired])
            self._moments[1].add(reference[:paired])

    def results(self) -> dict[str, float]:
        if self._moments[0].count < 2:
            self.give_up(["frechet_raw_frames"], "a covariance needs at least two frames")
        return {
            name: _frechet(*self._moments) if name == "frechet_raw_frames" else self._sums[name] / self._counts[name]
            for name in NAMES
            if name not in self.not_run
        }

    def _pool(self, name: str, values: Array) -> None:
        self._sums[name] += float(values.sum())
        self._counts[name] += values.size

    def _joint_errors(self, generated: Array, reference: Array) -> Array:
        squares = np.square(generated - reference).reshape(-1, self._coords)
        return np.asarray(np.sqrt(squares @ np.ones(self._coords)))


class _Moments:
    """The mean and covariance of frames. Sums are taken about the first clip's mean, which keeps them small."""

    def __init__(self) -> None:
        self.count = 0
        self._centre = self._sum = self._products = np.zeros(())

    def add(self, frames: Array) -> None:
        if not self.count:
            self._centre = frames.mean(axis=0)
        offsets = frames - self._centre
        self.count += len(frames)
        self._sum = self._sum + offsets.sum(axis=0)
        self._products = self._products + offsets.T @ offsets

    def mean(self) -> Array:
        return self._centre + self._sum / self.count

    def covariance(self) -> Array:
        return (self._products - np.outer(self._sum, self._sum) / self.count) / (self.count - 1)


def _frechet(generated: _Moments, reference: _Moments) -> float:
    first, second = generated.covariance(), reference.covariance()
    # The trace of sqrt(AB) is the sum of the singular values of sqrt(A) sqrt(B), even where A and B are singular.
    shared = np.linalg.svd(_root(first) @ _root(second), compute_uv=False).sum()
    apart = np.square(generated.mean() - reference.mean()).sum()
    return max(float(apart + np.trace(first) + np.trace(second) - 2 * shared), 0.0)


def _root(covariance: Array) -> Array:
    values, vectors = np.linalg.eigh(covariance)
    return np.asarray((vectors * np.sqrt(values.clip(0))) @ vectors.T)
