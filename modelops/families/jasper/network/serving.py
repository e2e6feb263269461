"""The model behind `mlflow.pyfunc.load_model`: audio in, text out."""

import base64
import io
import os
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from .audio import AudioError, AudioReader, Waveform
from .model import Jasper, build


class Transcriber:
    def __init__(self, network: Jasper, reader: AudioReader) -> None:
        self._network = network
        self._reader = reader

    def get_raw_model(self) -> Jasper:
        return self._network

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> list[str]:
        """One text for each clip in the column `audio`."""
        rate = (params or {}).get("sample_rate") or self._reader.sample_rate
        waveforms: list[Waveform] = []
        for clip in _clips(list(model_input["audio"])):
            try:
                waveforms.append(self._waveform(clip, rate))
            except AudioError as error:
                raise ValueError(f"clip {len(waveforms) + 1} {error}.") from None
        return self._network.transcribe(waveforms)

    def _waveform(self, clip: Any, rate: int) -> Waveform:
        # Text is never taken as a path, or a request could make a server read its own files.
        if isinstance(clip, str):
            try:
                clip = base64.b64decode("".join(clip.split()), validate=True)
            except ValueError:
                raise AudioError("is text, but not an audio file in base64") from None
        if isinstance(clip, bytes | bytearray):
            return self._reader.read(io.BytesIO(clip))
        if isinstance(clip, os.PathLike):
            with open(clip, "rb") as file:
                return self._reader.read(file)
        self._reader.check_rate(rate)
        return self._reader.waveform(clip)


def _clips(rows: Sequence[Any]) -> Iterator[Any]:
    """Yield the clips in the input column, undoing MLflow's reshaping.

    It turns one waveform into a row for each sample, and a list of strings into a single row.
    """
    if rows and isinstance(rows[0], Real):
        yield rows
        return
    for row in rows:
        is_texts = isinstance(row, list | np.ndarray) and len(row) and all(isinstance(item, str) for item in row)
        yield from row if is_texts else [row]


def load(checkpoint_path: str, settings: Mapping[str, Any]) -> Transcriber:
    for assumption in settings["assumptions"]:
        warnings.warn(assumption, stacklevel=2)
    # Mapping the file leaves the optimizer's state, two thirds of a training checkpoint, unread.
    tree = torch.load(checkpoint_path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(checkpoint_path))
    stored = tree if settings["entry"] is None else tree[settings["entry"]]
    network = build(settings, {key: tensor.detach().clone() for key, tensor in stored.items()})
    return Transcriber(network, AudioReader.of(settings["front_end"]))
