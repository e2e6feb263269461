"""A tiny language model, as its code stood at each of three layouts.

lm.py train LAYOUT OUT      trains a new one for a few steps, and saves it with its optimizer
lm.py compare LAYOUT CHECKPOINT LAYOUT CHECKPOINT      resumes both, and fails unless their losses agree
"""

import sys

import torch
from torch import nn
from torch.nn import functional

WORDS, WIDTH, HEADS = 20, 8, 2


class Block(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.layout = layout
        if layout == "v1":
            self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        else:
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        if self.layout == "v3":
            parts = self.qkv(x).unflatten(-1, (HEADS, 3, -1)).unbind(-2)
        else:
            whole = (self.q(x), self.k(x), self.v(x)) if self.layout == "v1" else self.qkv(x).chunk(3, -1)
            parts = (part.unflatten(-1, (HEADS, -1)) for part in whole)
        mixed = functional.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts), is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def train(layout, checkpoint=None):
    """Take five steps, and return their losses and the new checkpoint."""
    torch.manual_seed(0)
    blocks = nn.Sequential(Block(layout), Block(layout))
    model = nn.ModuleDict({"embed": nn.Embedding(WORDS, WIDTH), "blocks": blocks, "head": nn.Linear(WIDTH, WORDS)})
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=0.02)
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
    text, losses = torch.arange(36).square().remainder(WORDS).view(4, 9), []
    for _ in range(5):
        loss = functional.cross_entropy(model.head(blocks(model.embed(text[:, :-1]))).mT, text[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


if __name__ == "__main__":
    command, *words = sys.argv[1:]
    if command == "train":
        torch.save(train(words[0])[1], words[1])
    else:
        old, new = (train(layout, torch.load(path))[0] for layout, path in (words[:2], words[2:]))
        torch.testing.assert_close(new, old, rtol=1e-5, atol=0)
        print("The losses agree:", *(f"{loss:.4f}" for loss in new))
