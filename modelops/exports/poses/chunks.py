"""The pose export: trim each pair, cut it into windows, and measure it on the way."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from modelops.base.errors import InputError
from modelops.base.progress import track
from modelops.base.text import counted, some
from modelops.checkpoint.reading import ClassPolicy, class_patterns
from modelops.exports.export import require_count
from modelops.exports.poses.clips import Clip, Clips
from modelops.exports.poses.metrics import NAMES, Metrics
from modelops.exports.writer import FileWriter
from modelops.records.export_manifest import PREVIEW, Account, Input
from modelops.storage.local import LocalFile, os_errors
from modelops.storage.location import OpenFile
from modelops.storage.scratch import scratch_folder
from modelops.storage.transfer import copy_in_spans, sha256_of
from modelops.tensors.dtypes import Array
from modelops.tensors.streams import ByteSource

MAX_CHUNKS = 1_000_000
_SIDES = ("generated", "reference")
_PREVIEWED = 3


@dataclass(frozen=True)
class Chunking:
    chunk_frames: int = 64
    pck_threshold: float = 0.1
    coords: int = 2
    preview: bool = True
    metrics: bool = True
    drop_unknown: bool = False
    keep_classes: str | Sequence[str] = ()

    @property
    def policy(self) -> ClassPolicy:
        return ClassPolicy(self.drop_unknown, class_patterns(self.keep_classes))

    def __post_init__(self) -> None:
        require_count("--chunk-frames", self.chunk_frames, 10_000_000)
        require_count("--coords", self.coords, 1000)
        if not isinstance(self.pck_threshold, int | float) or not 0 < self.pck_threshold < math.inf:
            raise InputError(f"--pck-threshold must be a number above 0, not {self.pck_threshold!r}.")


@dataclass(frozen=True)
class PoseFile:
    """An open input, with the name and the URI that the manifest records for it."""

    file: OpenFile
    name: str
    uri: str

    def as_input(self, role: str) -> Input:
        identity = self.file.identity or f"sha256:{sha256_of(self.file)}"
        return Input(role, self.name, self.uri, identity)


class PoseExporter:
    kind = "poses"
    revision = 1

    def __init__(self, source: PoseFile, chunking: Chunking, reference: PoseFile | None = None) -> None:
        self._source, self._reference, self._chunking = source, reference, chunking

    @property
    def settings(self) -> dict[str, Any]:
        settings = asdict(self._chunking) | {"pck_threshold": float(self._chunking.pck_threshold)}
        del settings["keep_classes"]  # it joins the export's key only where it is used
        return settings | ({"keep_classes": sorted(kept)} if (kept := self._chunking.policy.keep) else {})

    def inputs(self) -> Sequence[Input]:
        return self._inputs

    @cached_property
    def _inputs(self) -> list[Input]:
        files = {"poses": self._source, "reference": self._reference}
        return [file.as_input(role) for role, file in files.items() if file is not None]

    def write(self, files: FileWriter) -> Account:
        # The matrices are too small to gain from threads, which on a busy machine make them ten times slower.
        with ExitStack() as copies, threadpool_limits(1, "blas"):
            file, other = copies.enter_context(_on_disk(self._source.file)), self._reference
            reference = None if other is None else (copies.enter_context(_on_disk(other.file)), other.name)
            return self._write(Clips(file, self._source.name, self._chunking.policy, reference), files)

    def _write(self, clips: Clips, files: FileWriter) -> Account:
        chunking, length, width = self._chunking, self._chunking.chunk_frames, clips.all[0].width
        _check_count(clips, length)
        coords = next((clip.frame_shape[-1] for clip in clips.all if len(clip.frame_shape) > 1), chunking.coords)
        metrics = Metrics(width, coords, chunking.pck_threshold)
        chunks: list[dict[str, Any]] = []
        first: list[tuple[str, Array, Array]] = []
        non_finite: list[dict[str, Any]] = []
        with track("Exporting", len(clips.all), "items") as advance:
            for clip, *pair in clips:
                if found := list(_non_finite(clip, pair)):
                    non_finite += found
                    metrics.give_up(NAMES, "the poses hold non-finite values")
                starts = range(0, clip.paired_frames - length + 1, length)
                for start in starts:
                    name = f"chunk_{len(chunks)}.npz"
                    for side, frames in zip(_SIDES, pair, strict=True):
                        files.add(f"{side}/{name}", [_npz(frames[start : start + length])])
                    chunks.append({"file": name, "sequence": clip.index, "id": clip.id, "start": start})
                if starts and chunking.preview and len(first) < _PREVIEWED:
                    first.append((str(clip), pair[0][:length], pair[1][:length]))
                if chunking.metrics:
                    metrics.add(clip, *pair)
                advance(1)
        if first:
            from modelops.exports.poses.preview import draw_poses

            files.add(PREVIEW, [draw_poses(first, coords)])
        details = {"chunk_shape": [length, width], "dtype": "<f4", "coords": coords, "chunks": chunks}
        return self._account(clips, metrics, details, non_finite)

    def _account(
        self, clips: Clips, metrics: Metrics, details: dict[str, Any], non_finite: list[dict[str, Any]]
    ) -> Account:
        length, count = self._chunking.chunk_frames, len(details["chunks"])
        sequences = [_sequence(clip, length) for clip in clips.all]
        short = [clip for clip in clips.all if clip.paired_frames < length]
        lost = {side: sum(item[f"{side}_frames"] for item in sequences) - count * length for side in _SIDES}
        warnings = list(clips.warnings)
        if short:
            warnings.append(f"Discarded {counted(len(short), 'clip')} of fewer than {length} frames: {some(short, 3)}.")
        if non_finite:
            places = (
                f"{item['values']:,} in the {item['side']} side of {clips.all[item['sequence']]}" for item in non_finite
            )
            warnings.append(f"Non-finite values (NaN or infinity) were carried through: {some(places, 4)}.")
        if self._chunking.metrics:
            measured, not_run = metrics.results(), metrics.not_run
            for reason in dict.fromkeys(not_run.values()):
                names = ", ".join(name for name in not_run if not_run[name] == reason)
                warnings.append(f"Metrics not run ({names}): {reason}.")
        else:
            measured, not_run = {}, dict.fromkeys(NAMES, "--no-metrics was given")
        counts = {
            "chunks": count,
            "clips.exported": len(sequences) - len(short),
            "clips.discarded": len(short),
            "frames.exported": count * length,
            **{f"frames.discarded.{side}": lost[side] for side in _SIDES},
        }
        discarded = {"clips": [clip.index for clip in short], **{f"{side}_frames": lost[side] for side in _SIDES}}
        if self._reference is not None:
            counts["references.unused"] = len(clips.unused_references)
            details = details | {"unused_references": list(clips.unused_references)}
        return Account(
            f"{counts['clips.exported']:,} of {counted(len(sequences), 'clip')} "
            f"in {counted(count, 'chunk')} of {counted(length, 'frame')}.",
            measured | counts,
            warnings,
            not_run,
            details | {"sequences": sequences, "discarded": discarded, "non_finite": non_finite},
        )


def _check_count(clips: Clips, length: int) -> None:
    count = sum(clip.paired_frames // length for clip in clips.all)
    if not count:
        longest = max(clips.all, key=lambda clip: clip.paired_frames)
        raise InputError(
            f"no pair in {clips.name} reaches {length:,} frames, so the export would be empty. "
            f"The longest is {longest}, with {counted(longest.paired_frames, 'usable frame')}.",
            "lower --chunk-frames.",
        )
    if count > MAX_CHUNKS:
        raise InputError(f"{clips.name} gives {count:,} chunks; the limit is {MAX_CHUNKS:,}.", "raise --chunk-frames.")


def _sequence(clip: Clip, length: int) -> dict[str, Any]:
    chunks, tail = divmod(clip.paired_frames, length)
    generated, reference = clip.generated_shape[0], clip.reference_shape[0]
    return {
        "id": clip.id,
        "text": clip.text,
        "generated_frames": generated,
        "reference_frames": reference,
        "chunks": chunks,
        "trimmed_frames": abs(generated - reference),
        "tail_frames": tail,
    }


def _non_finite(clip: Clip, pair: Sequence[Array]) -> Iterator[dict[str, Any]]:
    for side, frames in zip(_SIDES, pair, strict=True):
        if count := frames.size - int(np.count_nonzero(np.isfinite(frames))):
            yield {"sequence": clip.index, "side": side, "values": count}


def _npz(frames: Array) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, frames)
    return buffer.getvalue()


@contextmanager
def _on_disk(file: OpenFile) -> Iterator[ByteSource]:
    """Yield `file`, downloading it first if it is remote.

    Reading pairs jumps between the two halves of the file, which would cost two requests for each clip.
    """
    if isinstance(file, LocalFile):
        yield file
        return
    with scratch_folder() as folder:
        path = folder / "poses"
        with os_errors("download", file.name), path.open("wb") as copy:
            copy_in_spans(file, copy, (), "Downloading")
        with closing(LocalFile(path, file.name)) as local:
            yield local
