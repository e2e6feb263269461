"""Coverage-guided fuzzing of the checkpoint readers. It needs `pip install atheris`, and runs until stopped.

    python -m tests.formats.fuzz_with_atheris CORPUS_FOLDER -max_total_time=1200 -timeout=20 -rss_limit_mb=2048

Copy what it finds to tests/data/fuzz, where every file is a test.
"""

import io
import sys
import zipfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["modelops"]):
    from modelops.operations.plugins import catalogue
    from tests.formats.fuzzing import exercise

    catalogue()


def one_input(raw):
    if raw.startswith(b"ZIP"):
        # A zip file's CRCs would stop nearly every change to its pickle, so such a file is zipped afresh.
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr("archive/data.pkl", raw[3:])
            for key in range(12):
                archive.writestr(f"archive/data/{key}", bytes(64))
        raw = buffer.getvalue()
    exercise(raw)


def write_seeds(corpus):
    from tests.formats.test_damage import SAMPLES

    corpus.mkdir(parents=True)
    for name, raw in SAMPLES.items():
        (corpus / name).write_bytes(raw)
    with zipfile.ZipFile(io.BytesIO(SAMPLES["zip"])) as archive:
        (corpus / "structure").write_bytes(b"ZIP" + archive.read("archive/data.pkl"))


if __name__ == "__main__":
    if not Path(sys.argv[1]).exists():
        write_seeds(Path(sys.argv[1]))
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
