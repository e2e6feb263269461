"""Checkpoints, configs and manifests for the Jasper tests, and damage to do to them."""

import json
import shutil
from pathlib import Path

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tests.support.cases import DATA
from tests.support.command_line import ok

TONES = DATA / "jasper" / "tones_trained"
REFERENCES = ["the quick fox", "jumps over", "a lazy dog's bell"]
HEARD = ["the quick fox", "jumps over", "bn lazy dog's bell"]

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)


def tones():
    """The trained v1 checkpoint, to be changed and saved."""
    return torch.load(TONES / "input.pt", map_location="cpu", weights_only=True)


def saved(tree, name="in.pt"):
    torch.save(tree, name)
    return name


def converted(tree, *flags):
    """The reply to converting `tree`, and the result as torch loads it."""
    reply = ok("transform", "--model", saved(tree), "--to", "v2", "--output", "out.pt", "--overwrite", *flags)
    return reply, torch.load("out.pt", weights_only=True)


def manifest(entries=None, name="dev.jsonl"):
    """A JSON Lines manifest in the current folder, beside the three recordings."""
    for recording in TONES.glob("*.wav"):
        shutil.copyfile(recording, recording.name)
    if entries is None:
        entries = [{"audio_filepath": f"utt{index}.wav", "text": text} for index, text in enumerate(REFERENCES)]
    Path(name).write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))
    return name


def config(*replacements, source="v1.toml", name=None):
    """The trained checkpoint's config with each (old, new) replaced, in the current folder."""
    text = (TONES / source).read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    Path(name or source).write_text(text)
    return name or source


def listing():
    return json.loads((DATA / "jasper" / "full_10x5dr_listing" / "keys.json").read_text())


@st.composite
def damaged(draw, text, values):
    """`text` with a few stretches, or the ends of a few lines, replaced by `values` or by any bytes."""
    raw = text.encode()
    for _ in range(draw(st.integers(1, 3))):
        filler = draw(st.sampled_from(values).map(str.encode) | st.binary(max_size=4))
        starts = [index + 2 for index in range(len(raw)) if raw[index : index + 2] in (b"= ", b": ")]
        if starts and draw(st.integers(0, 3)):
            start = draw(st.sampled_from(starts))
            length = next((n for n, byte in enumerate(raw[start:]) if byte in b",}\n"), 0)
        else:
            start, length = draw(st.integers(0, len(raw))), draw(st.integers(0, 30))
        raw = raw[:start] + filler + raw[start + length :]
    return raw
