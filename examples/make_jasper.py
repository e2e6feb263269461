"""Write a small Jasper v1 checkpoint with random weights, and its config: `python make_jasper.py FOLDER`."""

import json
import string
import sys
from pathlib import Path

import torch
from torch import nn

MELS = 64
LABELS = [" ", *string.ascii_lowercase, "'"]
BLOCKS = [  # filters, kernel, stride, repeat, skip branches
    (32, 11, 2, 1, 0),
    (32, 11, 1, 2, 1),
    (48, 13, 1, 2, 2),
    (64, 1, 1, 1, 0),
]
FRONT_END = f"""features = {MELS}
sample_rate = 16000
n_fft = 512
window = "hann"
window_size = 0.02
window_stride = 0.01
normalize = "per_feature"
dither = 0.0
pad_to = 16
"""


def network() -> nn.Module:
    """Modules with v1's names and shapes, which is all that a checkpoint needs."""
    blocks, panes = nn.ModuleList(), [MELS]
    for filters, kernel, _, repeat, skips in BLOCKS:
        main: list[nn.Module] = []
        for channels in [panes[-1]] + [filters] * (repeat - 1):
            main += [nn.Conv1d(channels, filters, kernel, bias=False), nn.BatchNorm1d(filters), nn.ReLU(), nn.Dropout()]
        branches = (nn.Sequential(nn.Conv1d(n, filters, 1, bias=False), nn.BatchNorm1d(filters)) for n in panes[:skips])
        blocks.append(nn.ModuleDict({"conv": nn.ModuleList(main), "res": nn.ModuleList(branches)}))
        panes = [*panes, filters] if skips else [filters]
    featurizer = nn.Module()
    featurizer.register_buffer("fb", torch.rand(1, MELS, 257))
    featurizer.register_buffer("window", torch.hann_window(320, periodic=False))
    decoder = nn.Sequential(nn.Conv1d(panes[-1], len(LABELS) + 1, 1))
    return nn.ModuleDict(
        {
            "audio_preprocessor": nn.ModuleDict({"featurizer": featurizer}),
            "jasper_encoder": nn.ModuleDict({"encoder": blocks}),
            "jasper_decoder": nn.ModuleDict({"decoder_layers": decoder}),
        }
    )


def checkpoint(seed: int = 0) -> dict[str, object]:
    torch.manual_seed(seed)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    ema = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {
        "epoch": 12,
        "state_dict": model.state_dict(),
        "ema_state_dict": ema,
        "optimizer": optimizer.state_dict(),
        "amp": {"loss_scaler0": {"loss_scale": 8192.0, "unskipped": 137}},
    }


def config() -> str:
    text = f'model = "Jasper"\n\n[labels]\nlabels = {json.dumps(LABELS)}\n\n'
    text += f'[encoder]\nactivation = "relu"\nconvmask = true\n\n[input]\n{FRONT_END}\n[input_eval]\n{FRONT_END}'
    for filters, kernel, stride, repeat, skips in BLOCKS:
        residual = json.dumps(skips > 0)
        text += f"\n[[jasper]]\nfilters = {filters}\nrepeat = {repeat}\nkernel = [{kernel}]\nstride = [{stride}]\n"
        text += f"dilation = [1]\ndropout = 0.2\nresidual = {residual}\nresidual_dense = {residual}\n"
    return text


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint(), folder / "jasper.pt")
    (folder / "jasper.toml").write_text(config())
    print(f"wrote {folder / 'jasper.pt'} and {folder / 'jasper.toml'}")
