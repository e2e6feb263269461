"""From waveforms to normalised log-mel features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_WINDOWS = {
    "hann": torch.hann_window,
    "hamming": torch.hamming_window,
    "blackman": torch.blackman_window,
    "bartlett": torch.bartlett_window,
}
# Slaney's mel scale is linear up to 1 kHz, which is mel 15, and logarithmic from there.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


@dataclass(frozen=True)
class FrontEnd:
    """The fields are those of `filterbank_features` in a v2 config."""

    sample_rate: int
    n_filt: int
    n_fft: int
    window: str
    window_size: float
    window_stride: float
    dither: float
    preemph: float
    lowfreq: float
    highfreq: float
    pad_align: int

    def __call__(self, waveforms: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Features [batch, mels, frames], zero beyond each utterance's length, and those lengths."""
        hop, width = int(self.sample_rate * self.window_stride), int(self.sample_rate * self.window_size)
        audio = torch.nn.utils.rnn.pad_sequence([self._dithered(waveform) for waveform in waveforms], batch_first=True)
        audio = torch.cat([audio[:, :1], audio[:, 1:] - self.preemph * audio[:, :-1]], dim=1)
        window = _WINDOWS[self.window](width, periodic=False)
        spectrum = torch.stft(audio, self.n_fft, hop, width, window, pad_mode="reflect", return_complex=True)
        log_mels = torch.log(self.mel_filters() @ torch.view_as_real(spectrum).square().sum(dim=-1) + 1e-20)

        lengths = [math.ceil(len(waveform) / hop) for waveform in waveforms]
        frames = math.ceil(log_mels.shape[2] / self.pad_align) * self.pad_align
        features = torch.zeros(len(waveforms), self.n_filt, frames)
        for row, length in enumerate(lengths):
            valid = log_mels[row, :, :length]
            spread, mean = torch.std_mean(valid, dim=1, keepdim=True)
            features[row, :, :length] = (valid - mean) / (spread + 1e-5)
        return features, torch.tensor(lengths)

    def mel_filters(self) -> Tensor:
        """Return the filter bank, [mels, FFT bins]: triangles of equal area, with edges equally spaced in mels."""
        mels = np.linspace(_mel(self.lowfreq), _mel(self.highfreq), self.n_filt + 2)
        edges = _KNEE_HZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp((mels - _KNEE_MEL) * _LOG_STEP))
        lower, centre, upper = edges[:-2, None], edges[1:-1, None], edges[2:, None]
        bins = np.fft.rfftfreq(self.n_fft, 1 / self.sample_rate)
        triangles = np.minimum((bins - lower) / (centre - lower), (upper - bins) / (upper - centre)).clip(min=0)
        return torch.from_numpy(triangles * 2 / (upper - lower)).float()

    def _dithered(self, waveform: Any) -> Tensor:
        # A network trained with dither has never seen the logarithm of true silence, so the noise stays. It is
        # the same for every call: RandomState's stream is frozen across NumPy's versions.
        samples = np.asarray(waveform, np.float32)
        noise = np.random.RandomState(0).standard_normal(len(samples)) * self.dither if self.dither else 0
        return torch.from_numpy((samples + noise).astype(np.float32))


def _mel(hertz: float) -> float:
    return hertz / _KNEE_HZ * _KNEE_MEL if hertz < _KNEE_HZ else _KNEE_MEL + math.log(hertz / _KNEE_HZ) / _LOG_STEP
