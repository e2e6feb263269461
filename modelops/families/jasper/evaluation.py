"""Word and character error rates on the utterances of a manifest."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from rapidfuzz.distance import Levenshtein

from modelops.base.errors import InputError, listed
from modelops.base.progress import track
from modelops.base.text import counted, some
from modelops.checkpoint.findings import Finding, Metric, warning
from modelops.families.jasper.manifests import MAX_BYTES, Utterance, parse_manifest
from modelops.families.jasper.network.audio import AudioError, AudioReader, Waveform
from modelops.families.jasper.transcripts import normalise
from modelops.storage.local import LocalLocation


@dataclass(frozen=True)
class Corpus:
    """The utterances of a manifest, all of whose audio files have been checked against the network's settings."""

    utterances: Sequence[Utterance]
    references: Sequence[str]
    reader: AudioReader
    description: str
    warnings: Sequence[str]

    @classmethod
    def of(cls, manifest: Path, labels: Sequence[str], front_end: Mapping[str, Any]) -> "Corpus":
        raw = LocalLocation(manifest).read_bytes(MAX_BYTES)
        utterances, reader = parse_manifest(raw, manifest), AudioReader.of(front_end)
        problems, mixed = [], 0
        for utterance in utterances:
            try:
                with _audio_of(utterance) as file:
                    mixed += reader.channels(file, utterance.offset, utterance.seconds) > 1
            except InputError as error:
                problems.append(error.message)
        if problems:
            raise InputError(listed(f"{manifest} lists audio that cannot be used", problems, 10))

        alphabet = set("".join(labels).lower())
        references = [normalise(utterance.text, alphabet) for utterance in utterances]
        if not (words := sum(len(reference.split()) for reference in references)):
            raise InputError(f"{manifest} has no words in its transcripts, so there is no error rate to measure.")
        warnings = []
        if mixed:
            warnings.append(f"The channels of {counted(mixed, 'audio file')} in {manifest.name} were averaged.")
        if foreign := sorted(set("".join(references)) - alphabet - {" "}):
            warnings.append(f"The transcripts have characters that are not labels and count as errors: {some(foreign)}")
        sizes = f"{counted(len(utterances), 'utterance')}, {counted(words, 'word')}"
        description = f"{manifest.name} ({sizes}, SHA-256 {hashlib.sha256(raw).hexdigest()[:12]})"
        return cls(utterances, references, reader, description, warnings)

    def score(self, transcribe: Callable[[Sequence[Waveform]], list[str]]) -> Iterator[Finding]:
        word_edits = character_edits = 0
        with track("Evaluating", len(self.utterances), "items") as advance:
            for utterance, reference in zip(self.utterances, self.references, strict=True):
                with _audio_of(utterance) as file:
                    waveform = self.reader.read(file, utterance.offset, utterance.seconds)
                heard = transcribe([waveform])[0].lower().split()
                word_edits += Levenshtein.distance(reference.split(), heard)
                character_edits += Levenshtein.distance(reference, " ".join(heard))
                advance(1)
        yield from map(warning, self.warnings)
        yield Metric("wer", word_edits / sum(len(reference.split()) for reference in self.references))
        yield Metric("cer", character_edits / sum(map(len, self.references)))


@contextmanager
def _audio_of(utterance: Utterance) -> Iterator[BinaryIO]:
    try:
        if not utterance.audio.is_file():
            raise AudioError("does not exist" if not utterance.audio.exists() else "is not a file")
        with utterance.audio.open("rb") as file:
            yield file
    except AudioError as error:
        raise InputError(f"{utterance.where}: {utterance.audio} {error}.") from None
    except OSError as error:
        raise InputError(f"{utterance.where}: {utterance.audio} cannot be read ({error.strerror}).") from None
