"""The Jasper v2 network, with the parameter names of the original, and greedy decoding."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from .front_end import FrontEnd

_ACTIVATIONS = {"relu": nn.ReLU, "selu": nn.SELU, "hardtanh": nn.Hardtanh}
_NORM_EPSILON = 1e-3


class MaskedConv(nn.Conv1d):
    """A convolution that follows each utterance's length and, with masking on, does not see the padding."""

    def __init__(self, inputs: int, filters: int, kernel: int, stride: int, dilation: int, masking: bool) -> None:
        super().__init__(inputs, filters, kernel, stride, kernel // 2 * dilation, dilation, bias=False)
        self.masking = masking

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        if self.masking:
            x = x.masked_fill(torch.arange(x.shape[2], device=x.device) >= lengths[:, None, None], 0)
        # The padding makes up for an odd kernel exactly, and for an even one with a tap to spare.
        spare = 0 if self.kernel_size[0] % 2 else self.dilation[0]
        return super().forward(x), (lengths + spare - 1) // self.stride[0] + 1


class Block(nn.Module):
    def __init__(self, inputs: int, block: Mapping[str, Any], activation: str, masking: bool) -> None:
        super().__init__()
        filters = block["filters"]
        self.dense = block["dense"]
        self.conv = nn.ModuleList()
        for channels in [inputs] + [filters] * (block["repeat"] - 1):
            if self.conv:
                # Identity stands in for dropout, the fourth module of each repeat, so that key numbers match.
                self.conv.extend([_ACTIVATIONS[activation](), nn.Identity()])
            self.conv.append(
                MaskedConv(channels, filters, block["kernel"], block["stride"], block["dilation"], masking)
            )
            self.conv.append(nn.BatchNorm1d(filters, _NORM_EPSILON))
        self.res = nn.ModuleList(
            nn.ModuleList([MaskedConv(channels, filters, 1, 1, 1, masking), nn.BatchNorm1d(filters, _NORM_EPSILON)])
            for channels in block["skips"]
        )
        self.activation = _ACTIVATIONS[activation]()

    def forward(self, panes: list[Tensor], lengths: Tensor) -> tuple[list[Tensor], Tensor]:
        """`panes` are the outputs that a skip branch can still reach, oldest first."""
        x, new_lengths = _through(self.conv, panes[-1], lengths)
        for branch, pane in zip(self.res, panes, strict=False):
            x = x + _through(branch, pane, lengths)[0]
        x = self.activation(x)
        return [*panes, x] if self.dense else [x], new_lengths


def _through(layers: nn.Module, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    for layer in layers.children():
        x, lengths = layer(x, lengths) if isinstance(layer, MaskedConv) else (layer(x), lengths)
    return x, lengths


class Stack(nn.Module):
    """Gives its layers the `layers.` prefix that they have in a checkpoint."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)


class Jasper(nn.Module):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.labels: list[str] = list(settings["labels"])
        self._audio_settings = settings["front_end"]
        channels, blocks = settings["inputs"], []
        for block in settings["blocks"]:
            blocks.append(Block(channels, block, settings["activation"], settings["masking"]))
            channels = block["filters"]
        self.encoder = Stack(blocks)
        self.decoder = Stack([nn.Conv1d(channels, len(self.labels) + 1, 1)])

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """From features [batch, mels, frames] and their lengths to log-probabilities [batch, frames, classes]."""
        panes, lengths = [features], torch.as_tensor(lengths, dtype=torch.long, device=features.device)
        for block in self.encoder.layers:
            panes, lengths = block(panes, lengths)
        return self.decoder.layers[0](panes[-1]).transpose(1, 2).log_softmax(dim=2), lengths

    def features(self, waveforms: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """A padded batch of features and their lengths, from mono waveforms at the config's sample rate."""
        if self._audio_settings is None:
            raise ValueError("this network's config asks for audio features that are not implemented.")
        features, lengths = FrontEnd(**self._audio_settings)(waveforms)
        return features.to(next(self.parameters())), lengths

    def decode(self, log_probs: Tensor, lengths: Tensor) -> list[str]:
        """The likeliest class of each frame within the length, with repeats merged and blanks removed."""
        best, blank = log_probs.argmax(dim=2).tolist(), len(self.labels)
        return [
            "".join(self.labels[index] for index, _ in groupby(row[: int(length)]) if index != blank)
            for row, length in zip(best, lengths, strict=True)
        ]

    @torch.inference_mode()
    def transcribe(self, waveforms: Sequence[Any]) -> list[str]:
        # One at a time: in a batch, padding would make each text depend on its neighbours.
        return [self.decode(*self(*self.features([waveform])))[0] for waveform in waveforms]


def build(settings: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Jasper:
    """The network in eval mode and in float32. It takes float32 `weights` over without copying them."""
    with torch.device("meta"):
        network = Jasper(settings)
    widened = {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in weights.items()}
    network.load_state_dict(widened, assign=True)
    return network.eval()
