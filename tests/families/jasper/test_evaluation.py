"""`--eval` for Jasper: manifests, audio, transcripts and error rates."""

import json
import string
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from modelops.base.errors import InputError
from modelops.families.jasper.manifests import parse_manifest
from modelops.families.jasper.transcripts import normalise
from tests.families.jasper.samples import REFERENCES, TONES, damaged, manifest, seeded
from tests.support.command_line import fails, ok

ENGLISH = set(string.ascii_lowercase + " '")
COMMAND = ("transform", "--model", TONES / "input.pt", "--with", TONES / "v1.toml", "--output", "out.pt", "--overwrite")
RECORDINGS = [soundfile.read(TONES / f"utt{index}.wav", dtype="int16")[0] for index in range(3)]
LINES = "".join(f'{{"audio_filepath": "utt{n}.wav", "text": "{text}"}}\n' for n, text in enumerate(REFERENCES))
OWN_FORM = [
    {
        "files": [{"fname": "absent-0.9.wav", "speed": 0.9}, {"fname": f"utt{index}.wav", "speed": 1}],
        "original_duration": 1.2,
        "transcript": text,
    }
    for index, text in enumerate(REFERENCES)
]


def assert_scores_as_the_case_does(path):
    reply = ok(*COMMAND, "--eval", path)
    # "a" is heard as "bn": one word of 9, and two characters of 40.
    assert (reply["metrics"]["wer"], reply["metrics"]["cer"]) == (1 / 9, 2 / 40)
    return reply


@pytest.mark.parametrize(
    "raw",
    [
        LINES.encode(),
        json.dumps(OWN_FORM, indent=2).encode(),
        f"\n{LINES}".replace("\n", " \r\n\r\n").encode("utf-8-sig"),
        LINES.upper().replace("UTT", "utt").replace("WAV", "wav").encode(),
        LINES.replace("fox", "Fox!").replace("dog's", "dog\u2019s -").replace("utt", ".\\\\utt").encode(),
        LINES.replace('"text"', '"duration": 0.1, "text"').encode(),
    ],
    ids=["lines", "jasper", "windows", "upper case", "typed", "rounded duration"],
)
def test_each_form_of_manifest_gives_the_error_rates_of_the_case(raw):
    Path(manifest()).write_bytes(raw)
    assert assert_scores_as_the_case_does("dev.jsonl")["warnings"] == []


def test_audio_is_found_beside_the_manifest_or_else_in_the_current_folder():
    Path(manifest()).unlink()
    Path("data").mkdir()
    Path("data/dev.json").write_text(LINES)
    Path("utt0.wav").rename("data/utt0.wav")
    Path("utt0.wav").write_text("a decoy")
    assert_scores_as_the_case_does("data/dev.json")


@pytest.mark.parametrize(("suffix", "subtype"), [("flac", "PCM_16"), ("flac", "PCM_24"), ("wav", "FLOAT")])
def test_other_encodings_of_the_same_audio_score_the_same(suffix, subtype):
    for index, samples in enumerate(RECORDINGS):
        soundfile.write(f"utt{index}.{suffix}", samples / 32768, 16000, subtype)
    Path("dev.jsonl").write_text(LINES.replace(".wav", f".{suffix}"))
    assert_scores_as_the_case_does("dev.jsonl")


def test_channels_are_averaged_with_a_warning():
    path = manifest()
    soundfile.write("utt0.wav", np.stack([0 * RECORDINGS[0], RECORDINGS[0]], axis=1), 16000)
    assert assert_scores_as_the_case_does(path)["warnings"] == [
        "The channels of 1 audio file in dev.jsonl were averaged."
    ]


def test_an_offset_picks_a_segment():
    soundfile.write("all.flac", np.concatenate(RECORDINGS), 16000)
    seconds = [len(samples) / 16000 for samples in RECORDINGS]
    entries = [
        {"audio_filepath": "all.flac", "offset": sum(seconds[:index]), "duration": seconds[index], "text": text}
        for index, text in enumerate(REFERENCES)
    ]
    assert_scores_as_the_case_does(manifest(entries))


def cut_short(format):
    soundfile.write("utt1.wav", RECORDINGS[1], 16000, format=format)
    Path("utt1.wav").write_bytes(Path("utt1.wav").read_bytes()[:9000])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: Path("utt1.wav").unlink(), "does not exist"),
        (lambda: Path("utt1.wav").write_text("<html>"), "cannot be read as WAV or FLAC"),
        (lambda: Path("utt1.wav").write_text(""), "cannot be read as WAV or FLAC"),
        (lambda: cut_short("WAV"), "is cut short"),
        (lambda: cut_short("FLAC"), ""),
        (lambda: soundfile.write("utt1.wav", RECORDINGS[1], 8000), "is sampled at 8000 Hz"),
        (lambda: soundfile.write("utt1.wav", RECORDINGS[1][:256], 16000), "has 256 samples"),
        (lambda: soundfile.write("utt1.wav", np.full(999, np.nan), 16000, "FLOAT"), "has samples that are NaN"),
    ],
)
def test_audio_that_would_be_misread_is_refused_by_line(damage, cause):
    path = manifest()
    damage()
    assert f"line 2: utt1.wav {cause}" in fails(2, *COMMAND, "--eval", path)
    assert not Path("out.pt").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lists no utterances"),
        ("[]", "lists no utterances"),
        ("utt0.wav,the quick fox\n", "line 1: this is not valid JSON"),
        (LINES[:-10], "line 3: this is not valid JSON"),
        (LINES + '\n{"audio_filepath": "utt0.wav"}', "line 5: it has no string in `text`"),
        ('[{"text": "a"}]', "entry 1: it names no audio file"),
        ('{"audio_filepath": "utt0.wav", "text": "a", "Text": "b"}', "'Text' is given twice"),
        ('{"audio_filepath": "utt0.wav", "text": "a", "offset": -1}', "`offset` is not a number of seconds"),
        ('{"audio_filepath": "utt0.wav", "text": "a", "offset": 99}', "has 0 samples"),
        ('[{"files": [{"fname": "utt0.wav", "speed": 1.1}], "transcript": "a"}]', "one file at speed 1"),
        ('{"audio_filepath": "utt0.wav", "text": "..."}', "has no words"),
    ],
)
def test_a_faulty_manifest_is_refused_with_its_place(text, cause):
    Path(manifest()).write_text(text)
    assert cause in fails(2, *COMMAND, "--eval", "dev.jsonl")


@seeded
@given(damaged(LINES + json.dumps(OWN_FORM), ["null", "[]", "{}", '"\\u0000"', '"~x"', "[" * 5000, "9" * 5000, "NaN"]))
def test_a_damaged_manifest_ends_in_an_input_error(raw):
    with suppress(InputError):
        assert all(isinstance(utterance.text, str) for utterance in parse_manifest(raw, Path("dev.json")))


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("  Well-known,\tisn\u2019t IT?", "well known isn't it"),
        ("Café Straße, naïve Ærø", "cafe strasse naive aero"),
        ("Dr. Lee & Mrs. Ray met on St. Mark's, dr", "doctor lee and missus ray met on saint mark's dr"),
        ("0, 13, 40, 99 and 101", "zero thirteen forty ninety nine and one hundred one"),
        ("1,250,000 or 1,984", "one million two hundred fifty thousand or one thousand nine hundred eighty four"),
        (
            "1984 1900 1905 2000 2007",
            "nineteen eighty four nineteen hundred nineteen oh five two thousand two thousand seven",
        ),
        ("the 1st, 12th, 20th, 23rd and 104th.", "the first twelfth twentieth twenty third and one hundred fourth"),
        ("3.5% of $1.01, $0.50, £2", "three point five percent of one dollar one cent fifty cents two pounds"),
    ],
)
def test_references_are_spelled_as_they_are_spoken(written, spoken):
    assert normalise(written, ENGLISH) == spoken


def test_the_networks_own_alphabet_is_left_alone():
    assert normalise("Gru\u0308ße-Café", ENGLISH | set("üß-")) == "grüße-cafe"


@seeded
@given(st.text(string.printable + "£€é") | st.integers(0, 10**40).map(str))
def test_any_english_text_comes_out_in_the_labels(text):
    assert set(normalise(text, ENGLISH)) <= ENGLISH
