"""Where a verb reads and writes. This loads no steps, so the exports can start quickly."""

import hashlib
import os
from contextlib import closing
from pathlib import Path
from typing import TypeAlias

from modelops.core.errors import InputError
from modelops.core.progress import track
from modelops.core.refs import ArtifactRef, FileRef, parse_ref
from modelops.core.streams import ByteSource, Sink, ahead, read_chunks
from modelops.registry.artifacts import artifact_location, resolve_uri, version_uri
from modelops.registry.store import Store
from modelops.registry.versions import Version, get_version
from modelops.storage.locate import locate
from modelops.storage.location import Location

RefLike: TypeAlias = str | os.PathLike[str]


def copy_file(file: ByteSource, sink: Sink | None, label: str) -> str:
    """Pass a file's bytes to `sink`, and return their SHA-256."""
    sha256 = hashlib.sha256()
    with track(label, file.size) as advance, closing(ahead(read_chunks(file))) as chunks:
        for chunk in chunks:
            sha256.update(chunk)
            if sink is not None:
                sink.write(chunk)
            advance(len(chunk))
    return sha256.hexdigest()


def resolve(store: Store, ref: RefLike | Version) -> tuple[Location, Version | None, str | None]:
    """Where the files of `ref` are, the version that it names, and its pinned name if MLflow knows it."""
    parsed = ref if isinstance(ref, Version) else parse_ref(ref)
    if isinstance(parsed, FileRef):
        return locate(parsed.uri), None, None
    if isinstance(parsed, ArtifactRef):
        return artifact_location(store, resolve_uri(store, parsed.uri)), None, parsed.uri
    version = parsed if isinstance(parsed, Version) else get_version(store, parsed)
    return artifact_location(store, version_uri(store, version)), version, version.ref


def local_output(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path)
    if "://" in text or not text.strip():
        raise InputError(
            "--output takes a path on this machine.",
            "to put a result on S3, use a store that keeps its artifacts there.",
        )
    return Path(os.path.expanduser(text))
