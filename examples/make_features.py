"""Write a small Kaldi recipe of synthetic filterbanks: `python make_features.py FOLDER`."""

import struct
import sys
from pathlib import Path

import numpy as np

PHONES = ["sil", "aa", "ae", "b", "d", "iy", "k", "m", "s", "t", "uw", "z"]
CONFIG = """vocab_file: data/units
valid_scp_path: data/dev/fbank.scp
valid_lab_path: data/dev/phn_text
left_ctx: 0
right_ctx: 2
n_skip_frame: 2
n_downsample: 2
"""


def write(folder, utterances=10, frames=60, columns=81):
    """Write a recipe with `folder` as its root, and return its config's path. Lengths vary by a third of `frames`."""
    folder, random = Path(folder), np.random.default_rng(0)
    for part in ("conf", "data/dev"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    scp, labels = [], []
    with open(folder / "data/dev/fbank.ark", "wb") as archive:
        for number in range(utterances):
            length = int(random.integers(frames - frames // 3, frames + frames // 3 + 1))
            phones = random.integers(len(PHONES), size=length // 8 + 1)
            # Each phone lasts eight frames, and has its energy in a band of its own.
            bands = np.repeat(phones, 8)[:length, None] / len(PHONES) - np.linspace(0, 1, columns)
            matrix = 3 * np.exp(-80 * bands**2) + random.normal(0, 0.3, (length, columns))
            name = f"utt{number:04d}"
            archive.write(f"{name} ".encode())
            scp.append(f"{name} data/dev/fbank.ark:{archive.tell()}\n")
            archive.write(b"\0BFM " + struct.pack("<bibi", 4, length, 4, columns) + matrix.astype("<f4").tobytes())
            labels.append(f"{name} {' '.join(PHONES[phone] for phone in phones)}\n")
    (folder / "data/dev/fbank.scp").write_text("".join(scp))
    (folder / "data/dev/phn_text").write_text("".join(labels))
    (folder / "data/units").write_text("".join(f"{phone}\n" for phone in PHONES))
    (folder / "conf/ctc_config.yaml").write_text(CONFIG)
    return folder / "conf/ctc_config.yaml"


if __name__ == "__main__":
    print(f"wrote {write(sys.argv[1])} and the data that it names")
