"""Audio files and samples, checked against what the front end can take. Nothing is ever resampled."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
import soundfile

MAX_SECONDS = 600

Waveform = npt.NDArray[np.float32]
_WAV_DATA_SIZES = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.M)
# A program that writes a WAV file to a pipe cannot know its size, and claims about 2 or 4 GiB.
_UNKNOWN_SIZE = 0x7FFF0000


class AudioError(ValueError):
    """The audio cannot be used. The message has no subject, as in "is cut short", so the caller adds the name."""


@dataclass(frozen=True)
class AudioReader:
    sample_rate: int
    shortest: int

    @classmethod
    def of(cls, front_end: Mapping[str, Any]) -> "AudioReader":
        # Reflecting the edges takes more than half an FFT, and a standard deviation takes two frames.
        rate = front_end["sample_rate"]
        return cls(rate, 1 + max(front_end["n_fft"] // 2, int(rate * front_end["window_stride"])))

    def channels(self, file: BinaryIO, offset: float = 0, seconds: float | None = None) -> int:
        """Return a file's number of channels. The header is checked as `read` checks it, but no samples are read."""
        with self._opened(file, offset, seconds) as (sound, _):
            return int(sound.channels)

    def read(self, file: BinaryIO, offset: float = 0, seconds: float | None = None) -> Waveform:
        """A file's samples, or those of a segment of it, with its channels averaged."""
        with self._opened(file, offset, seconds) as (sound, count):
            samples = sound.read(count, dtype="float32", always_2d=True)
        if len(samples) != count:
            raise AudioError("is cut short")
        return self.waveform(samples.mean(axis=1))

    def waveform(self, values: Any) -> Waveform:
        """Mono samples as floats. Integers are taken as 16-bit PCM."""
        try:
            samples = np.asarray(values)
        except ValueError:
            raise AudioError("is not a flat list of samples") from None
        if samples.ndim != 1 or samples.dtype.kind not in "if":
            raise AudioError("is not a flat list of samples")
        self._check_length(len(samples))
        if samples.dtype.kind == "i":
            if samples.min() < -32768 or samples.max() > 32767:
                raise AudioError("has integer samples beyond 16 bits")
            samples = samples / 32768
        with np.errstate(over="ignore"):
            waveform = samples.astype(np.float32)
        if not np.isfinite(waveform).all():
            raise AudioError("has samples that are NaN or infinite")
        return waveform

    def check_rate(self, rate: int) -> None:
        if rate != self.sample_rate:
            raise AudioError(f"is sampled at {rate} Hz, and must be resampled to the network's {self.sample_rate} Hz")

    def _check_length(self, count: int) -> None:
        if count < self.shortest:
            raise AudioError(f"has {count} samples, and the network needs at least {self.shortest}")
        if count > MAX_SECONDS * self.sample_rate:
            raise AudioError(f"is longer than the limit of {MAX_SECONDS} seconds")

    @contextmanager
    def _opened(self, file: BinaryIO, offset: float, seconds: float | None) -> Iterator[tuple[Any, int]]:
        """Open and check a file. Yields it, positioned at `offset`, with the number of samples to read from there."""
        try:
            with soundfile.SoundFile(file) as sound:
                # libsndfile reads a WAV file that was cut short as a shorter one, and only logs the fact.
                sizes = _WAV_DATA_SIZES.search(sound.extra_info)
                if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
                    raise AudioError("is cut short")
                self.check_rate(sound.samplerate)
                start = round(min(offset * self.sample_rate, sound.frames))
                left = sound.frames - start
                count = left if seconds is None else round(min(seconds * self.sample_rate, left))
                self._check_length(count)
                sound.seek(start)
                yield sound, count
        except soundfile.LibsndfileError as error:
            raise AudioError(f"cannot be read as WAV or FLAC ({error.error_string.rstrip('.')})") from None
