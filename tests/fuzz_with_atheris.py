"""Coverage-guided fuzzing of every parser. It needs `pip install atheris`.

    python -m tests.fuzz_with_atheris checkpoint|text CORPUS_FOLDER -max_total_time=1200 -timeout=20 -rss_limit_mb=2048

Copy the checkpoints that it finds to tests/data/fuzz, where every file is a test.
"""

import io
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["modelops", "registry_hooks"]):
    from modelops.base.errors import InputError
    from modelops.base.refs import parse_ref
    from modelops.exports.features import config, kaldi, tables
    from modelops.families.jasper.config import read_config
    from modelops.jobs.plugins.installed import catalogue
    from modelops.jobs.spec import read_recipe
    from modelops.tensors.streams import MemorySource
    from registry_hooks.rules_file import read_rules
    from tests.support.cases import DATA
    from tests.support.fuzzing import exercise

    catalogue()


def checkpoint(raw):
    if raw.startswith(b"ZIP"):
        # A zip file's CRCs would stop nearly every change to its pickle, so such a file is zipped afresh.
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr("archive/data.pkl", raw[3:])
            for key in range(12):
                archive.writestr(f"archive/data/{key}", bytes(64))
        raw = buffer.getvalue()
    exercise(raw)


def checkpoint_seeds():
    from tests.formats.test_damage import SAMPLES

    with zipfile.ZipFile(io.BytesIO(SAMPLES["zip"])) as archive:
        yield b"ZIP" + archive.read("archive/data.pkl")
    yield from SAMPLES.values()
    yield from (path.read_bytes() for path in DATA.glob("stylegan/*/input.pkl"))


def from_file(read):
    def parse(raw):
        with tempfile.NamedTemporaryFile() as file:
            file.write(raw)
            file.flush()
            read(file.name)

    return parse


PARSERS = [
    lambda raw: parse_ref(raw.decode(errors="replace")),
    from_file(read_recipe),
    from_file(read_rules),
    lambda raw: read_config({"jasper.toml": raw}),
    lambda raw: read_config({"jasper.yaml": raw}),
    lambda raw: config.parse_config(raw, "conf.yaml"),
    lambda raw: tables.parse_scp(raw, "feats.scp"),
    lambda raw: kaldi.read_matrix(MemorySource("feats.ark", raw), 0),
]


def text(raw):
    """The first byte picks the parser."""
    with suppress(InputError, kaldi.MatrixError):
        PARSERS[sum(raw[:1]) % len(PARSERS)](raw[1:])


def text_seeds():
    from examples import make_features
    from tests.exports.features.test_kaldi import ENCODINGS
    from tests.registry_hooks.test_rules_file import EVERYTHING

    recipe = "to: v2\nsteps: [use-ema, {step: cast, with: {dtype: float16}}]\nrequire: wer<=0.1"
    configs = [(DATA / "jasper" / "already_v2" / name).read_text() for name in ("v1.toml", "v2.yaml")]
    texts = ["models:/a@b", recipe, EVERYTHING, *configs, make_features.CONFIG, "a a.ark:9[2:6,0:1]\n"]
    yield from (bytes([number]) + sample.encode() for number, sample in enumerate(texts))
    yield from (bytes([len(texts)]) + matrix for matrix in ENCODINGS.values())


TARGETS = {"checkpoint": (checkpoint, checkpoint_seeds), "text": (text, text_seeds)}

if __name__ == "__main__":
    (target, seeds), corpus = TARGETS[sys.argv.pop(1)], Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, target)
    atheris.Fuzz()
