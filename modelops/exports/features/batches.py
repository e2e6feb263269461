"""The feature export: splice, skip, round up, batch and write, in one pass."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from modelops.base.errors import InputError
from modelops.base.limits import GIB
from modelops.base.progress import track
from modelops.base.text import counted, some
from modelops.exports.export import require_count
from modelops.exports.features.config import Config
from modelops.exports.features.recipe import KaldiRecipe
from modelops.exports.features.tables import UNKNOWN_ID, Entry
from modelops.exports.writer import FileWriter, Piece
from modelops.records.export_manifest import PREVIEW, Account, Input
from modelops.tensors.dtypes import Array

Remainder: TypeAlias = Literal["drop", "keep", "pad"]
MAX_BATCH_BYTES = 2 * GIB
_PREVIEWED = 4


@dataclass(frozen=True)
class Batching:
    batchsize: int
    pad_frames: int | None = None
    remainder: Remainder | None = None
    """What becomes of a last batch that is not full. With None, there must not be one."""
    preview: bool = True

    def __post_init__(self) -> None:
        require_count("--batchsize", self.batchsize, 1_000_000)
        if self.pad_frames is not None:
            require_count("--pad-frames", self.pad_frames, 10_000_000)
        if self.remainder not in (None, *get_args(Remainder)):
            raise InputError(f"--remainder must be drop, keep or pad, not {self.remainder!r}.")


@dataclass(frozen=True)
class Utterance:
    entry: Entry
    raw_frames: int
    frames: int
    """The number of frames after skipping, and after rounding up to a multiple of `n_downsample`."""
    values: Array
    """The frames after splicing and skipping, without the zero frames that round up the length."""


class FeatureExporter:
    kind = "features"
    revision = 1

    def __init__(self, recipe: KaldiRecipe, batching: Batching) -> None:
        self._recipe, self._batching = recipe, batching
        count = len(recipe.entries)
        left = count % batching.batchsize
        self._exported = count - (0 if batching.remainder in ("keep", "pad") else left)
        if not self._exported:
            raise InputError(
                f"{recipe.scp_name} has {counted(count, 'utterance')} ({some(item.id for item in recipe.entries)}), "
                f"too few for one batch of {batching.batchsize:,}, so the export would be empty.",
                "lower --batchsize, or pass --remainder keep or --remainder pad.",
            )
        if left and batching.remainder is None:
            raise InputError(
                f"{recipe.scp_name} has {counted(count, 'utterance')}, which leaves {left:,} for a last batch of "
                f"{batching.batchsize:,}.",
                "pass --remainder pad to fill it with zero rows, --remainder keep to write it short, or "
                "--remainder drop to leave it out (in a hook rule, `remainder:`).",
            )

    @property
    def settings(self) -> dict[str, Any]:
        numbers = {key: value for key, value in self._recipe.config if isinstance(value, int)}
        # With only full batches, the export is the one that `drop` gives, and is found under the same key.
        return asdict(self._batching) | {"remainder": self._batching.remainder or "drop"} | numbers

    def inputs(self) -> Sequence[Input]:
        return self._recipe.origins()

    def write(self, files: FileWriter) -> Account:
        size, remarks = self._batching.batchsize, _Remarks()
        batches: list[dict[str, Any]] = []
        dropped: list[dict[str, Any]] = []
        rows: list[Utterance] = []
        first: list[tuple[str, Array]] = []
        for number, (entry, matrix) in enumerate(self._matrices(), 1):
            if number > self._exported:
                dropped.append({"utterance": entry.id, "raw_frames": len(matrix)})
                continue
            remarks.note(entry, matrix)
            rows.append(self._utterance(entry, matrix))
            if self._batching.preview and number <= _PREVIEWED:
                first.append((f"{entry.id}: {counted(len(matrix), 'frame')} of {matrix.shape[1]}", matrix))
            if len(rows) == size or number == self._exported:
                batches.append(self._write_batch(files, f"inputs_{len(batches) + 1}.bin", rows, remarks))
                rows = []
        if first:
            from modelops.exports.features.preview import draw_features

            files.add(PREVIEW, [draw_features(first)])
        digests = files.digests()
        for batch in batches:
            batch["sha256"] = digests[f"batches/{batch['file']}"]
        return self._account(batches, dropped, remarks)

    def _matrices(self) -> Iterator[tuple[Entry, Array]]:
        recipe, width = self._recipe, 0
        with track("Exporting", len(recipe.entries), "items") as advance:
            for entry, matrix in recipe.matrices():
                if matrix.shape[1] != (width := width or matrix.shape[1]):
                    raise InputError(
                        f"{recipe.where(entry)} has {matrix.shape[1]} columns, "
                        f"but utterance {recipe.entries[0].id} has {width}.",
                        "every utterance needs the same width.",
                    )
                yield entry, matrix
                advance(1)

    def _utterance(self, entry: Entry, matrix: Array) -> Utterance:
        config, batching = self._recipe.config, self._batching
        frames = _frames_after(len(matrix), config)
        if batching.pad_frames is not None and frames > batching.pad_frames:
            raise InputError(
                f"{self._recipe.where(entry)} has {frames:,} frames ({len(matrix):,} before skipping and rounding), "
                f"more than --pad-frames {batching.pad_frames}.",
                "nothing is truncated: raise --pad-frames, or shorten the utterance with a row range in the scp.",
            )
        height = min(batching.batchsize, len(self._recipe.entries)) if batching.remainder == "keep" else None
        width = matrix.shape[1] * (config.left_ctx + config.right_ctx + 1)
        shape = [height or batching.batchsize, batching.pad_frames or frames, width]
        if 4 * shape[0] * shape[1] * shape[2] > MAX_BATCH_BYTES:
            raise InputError(
                f"{self._recipe.where(entry)} needs a batch of shape {shape}, over the limit of 2 GiB for one file.",
                "lower --batchsize or --pad-frames.",
            )
        return Utterance(entry, len(matrix), frames, _spliced(matrix, config))

    def _write_batch(self, files: FileWriter, name: str, rows: list[Utterance], remarks: "_Remarks") -> dict[str, Any]:
        batching, vocabulary = self._batching, self._recipe.vocabulary
        height = batching.batchsize if batching.remainder == "pad" else len(rows)
        length, width = batching.pad_frames or max(row.frames for row in rows), rows[0].values.shape[1]
        row_bytes = 4 * length * width
        pieces: list[Piece] = [piece for row in rows for piece in (row.values.data, row_bytes - row.values.nbytes)]
        files.add(f"batches/{name}", [*pieces, (height - len(rows)) * row_bytes])
        labels = [self._recipe.labels[row.entry.id].split() for row in rows]
        remarks.unknown_tokens.update(token for label in labels for token in label if token not in vocabulary)
        return {
            "file": name,
            "shape": [height, length, width],
            "dtype": "<f4",
            "sha256": None,
            "utterances": [row.entry.id for row in rows],
            "raw_frames": [row.raw_frames for row in rows],
            "frames": [row.frames for row in rows],
            # The scoring script multiplies by these and rounds down, so they are rounded to float32 as its own are.
            "length_fractions": np.array([row.frames / length for row in rows], "f4").tolist(),
            "targets": [[vocabulary.get(token, UNKNOWN_ID) for token in label] for label in labels],
            "padding_rows": list(range(len(rows), height)),
        }

    def _account(self, batches: list[dict[str, Any]], dropped: list[dict[str, Any]], remarks: "_Remarks") -> Account:
        warnings = []
        if dropped:
            warnings.append(
                f"Dropped the last {counted(len(dropped), 'utterance')} ({some(item['utterance'] for item in dropped)})"
                f", too few for a batch of {self._batching.batchsize}. --remainder keep or pad exports them too."
            )
        if len(lengths := {batch["shape"][1] for batch in batches}) > 1:
            warnings.append(
                f"The batches differ in shape, with {min(lengths)} to {max(lengths)} frames. "
                "A fixed-shape model needs --pad-frames (390 for the Ascend LSTM)."
            )
        frames = sum(sum(batch["frames"]) for batch in batches)
        metrics = {
            "batches": len(batches),
            "utterances.exported": self._exported,
            "utterances.dropped": len(dropped),
            "frames.exported": frames,
            "frames.padding": sum(batch["shape"][0] * batch["shape"][1] for batch in batches) - frames,
            "rows.padding": len(batches[-1]["padding_rows"]),
            "tokens.unknown": remarks.unknown_tokens.total(),
        }
        files, total = counted(len(batches), "batch file"), counted(len(self._recipe.entries), "utterance")
        return Account(
            f"{self._exported:,} of {total} in {files}.",
            metrics,
            [*warnings, *remarks.warnings(self._recipe.labels_name)],
            details={"vocabulary": list(self._recipe.vocabulary), "batches": batches, "dropped": dropped},
        )


class _Remarks:
    """Collects oddities in the input that are exported as they are, but deserve a warning."""

    def __init__(self) -> None:
        self.unknown_tokens: Counter[str] = Counter()
        self._non_finite: list[str] = []
        self._short: list[str] = []

    def note(self, entry: Entry, matrix: Array) -> None:
        if not np.isfinite(matrix).all():
            self._non_finite.append(entry.id)
        if entry.rows is not None and entry.rows.first + len(matrix) <= entry.rows.last:
            self._short.append(entry.id)

    def warnings(self, labels_name: str) -> Iterator[str]:
        if self.unknown_tokens:
            yield f"Tokens in {labels_name} that the vocabulary lacks became UNK: {some(self.unknown_tokens)}."
        if self._non_finite:
            yield f"Non-finite values (NaN or infinity) were exported as they are, in {some(self._non_finite)}."
        if self._short:
            yield f"A row range ends just past its matrix, and was cut to fit, in {some(self._short)}."


def _frames_after(raw_frames: int, config: Config) -> int:
    kept = len(range(0, raw_frames, config.n_skip_frame or 1))
    return kept + -kept % config.n_downsample


def _spliced(matrix: Array, config: Config) -> Array:
    """Return the frames that skipping keeps, each joined with its context.

    The first and last frames are repeated where the context reaches past the utterance.
    """
    kept = np.arange(0, len(matrix), config.n_skip_frame or 1)
    context = np.arange(-config.left_ctx, config.right_ctx + 1)
    return matrix.take(kept[:, None] + context, axis=0, mode="clip").reshape(len(kept), -1)
