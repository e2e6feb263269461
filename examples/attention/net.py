"""A tiny attention network, as its code stood at three times: `original`, `renamed` and `fused`.

net.py train      trains the original for five steps, and saves it with its optimizer as step5.pt
net.py fresh CODE      saves the weights of an untrained network as CODE.pt
net.py resume CODE CHECKPOINT      trains on, and fails unless the losses are those of a run that never stopped
"""

import sys

import torch
from torch import nn
from torch.nn import functional

WIDTH = 8
X = torch.randn(4, 6, WIDTH, generator=torch.Generator().manual_seed(0))
Y = X[..., :2]


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused = fused
        if fused:
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        else:
            self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1) if self.fused else (self.q(x), self.k(x), self.v(x))
        return x + self.out(functional.scaled_dot_product_attention(q, k, v))


def build(code):
    """A new network and its optimizer."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("attn" if code == "original" else "attention", Attention(fused=code == "fused"))
    model.add_module("head", nn.Linear(WIDTH, 2))
    return model, torch.optim.AdamW(model.parameters(), lr=0.02)


def train(model, optimizer):
    """Take five steps, and return their losses."""
    losses = []
    for _ in range(5):
        loss = functional.mse_loss(model(X), Y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def resume(code, path):
    uninterrupted = build("original")
    train(*uninterrupted)
    saved, (model, optimizer) = torch.load(path), build(code)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    losses = train(model, optimizer)
    torch.testing.assert_close(losses, train(*uninterrupted), rtol=1e-5, atol=0)
    print("The losses are those of a run that never stopped:", *(f"{loss:.3f}" for loss in losses))


def load(path):
    """The network in a checkpoint, built by whichever code fits its keys."""
    weights = torch.load(path)["model"]
    models = (build(code)[0] for code in ("original", "renamed", "fused"))
    model = next(model for model in models if model.state_dict().keys() == weights.keys())
    model.load_state_dict(weights)
    return model


def outputs(path):
    return {"outputs": load(path)(X).detach()}


if __name__ == "__main__":
    command, *words = sys.argv[1:]
    if command == "train":
        model, optimizer = build("original")
        train(model, optimizer)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "step5.pt")
    elif command == "fresh":
        torch.save(build(words[0])[0].state_dict(), f"{words[0]}.pt")
    else:
        resume(*words)
