"""From a ref to a checkpoint. Nothing is opened until it is needed, so a rerun can be recognised without reading."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from modelops.core import limits
from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import CheckError, InputError, listed
from modelops.core.findings import Check
from modelops.core.ledger import Contents
from modelops.core.manifest import Manifest
from modelops.core.record import Ancestor
from modelops.core.streams import ByteSource
from modelops.core.tensor import Tensor
from modelops.core.tensor_stream import scan
from modelops.core.text import counted, some
from modelops.formats.containers import read_checkpoint
from modelops.pipeline.plugins import catalogue
from modelops.pipeline.resolve import RefLike, copy_file, resolve
from modelops.pipeline.sidecars import matches_any, neighbours, pick_checkpoint
from modelops.registry import tags
from modelops.registry.model_folder import FLAVOUR, ModelFolder, model_folder, read_flavours
from modelops.registry.store import Store
from modelops.registry.versions import Version
from modelops.storage.location import Location, OpenFile

_RESTORE = "its stored files have been changed or damaged; restore them from a good copy."


@dataclass
class Source:
    """A checkpoint file, where it came from, and the files around it."""

    ref: str
    """Pinned, and without credentials: what lineage records."""
    label: str
    """What messages call it."""
    location: Location
    file: str | None
    """Its path within its folder, if the ref names a folder."""
    nearby: Mapping[str, Location]
    version: Version | None
    folder: ModelFolder | None
    """If modelops wrote the folder."""
    other_flavours: tuple[str, ...]
    """MLflow flavours that someone else logged it with."""
    drop_unknown: bool
    _resources: ExitStack

    @cached_property
    def opened(self) -> OpenFile:
        return self._resources.enter_context(closing(self.location.open()))

    @cached_property
    def _indexed(self) -> tuple[Checkpoint, str]:
        return index(self.opened, self.drop_unknown)

    @property
    def container(self) -> str:
        return self._indexed[1]

    @property
    def is_torch_file(self) -> bool:
        return self.container in ("torch zip", "torch legacy")

    @cached_property
    def checkpoint(self) -> Checkpoint:
        bare = self._indexed[0]
        patterns = ("*",) if self.folder else bare.layout.sidecars
        wanted = {name: place for name, place in self.nearby.items() if matches_any(name, patterns)}
        return replace(
            bare, sidecars={name: place.read_bytes(limits.MAX_SIDECAR_BYTES) for name, place in wanted.items()}
        )

    @property
    def recorded_digest(self) -> str | None:
        """Of a registry version. Any other folder's files may have been edited since modelops wrote them."""
        if self.version is None or self.folder is None:
            return None
        return self.version.tags.get(tags.DIGEST, self.folder.digest)

    @property
    def recorded_file_sha256(self) -> str | None:
        """Of an imported version's file."""
        return self.folder.record.file_sha256 if self.folder and self.version else None

    @property
    def recorded_layout(self) -> str | None:
        return self.folder.layout if self.folder and self.version else None

    @property
    def layout(self) -> str:
        recorded = self.recorded_layout
        return recorded if recorded and recorded in catalogue().layouts else self.checkpoint.layout.name

    @cached_property
    def identity(self) -> str:
        if self.recorded_digest:
            return f"digest:{self.recorded_digest}"
        return self.opened.identity or f"sha256:{self.file_sha256}"

    @cached_property
    def file_sha256(self) -> str:
        return copy_file(self.opened, None, "Hashing")

    def ancestors(self, digest: str | None = None) -> tuple[Ancestor, ...]:
        """This source, then everything that it is known to come from."""
        own = Ancestor(self.ref, self.layout, self.recorded_digest or digest, self.version.id if self.version else None)
        if self.version is None or self.folder is None:
            return (own,)
        record = self.folder.record
        if (original := self.version.copied_from) is None:
            return (replace(own, made_by=record.made_by), *record.ancestors)
        copied = Ancestor(str(original), record.layout, record.digest, None, record.made_by)
        return (replace(own, made_by="copy"), copied, *record.ancestors)

    def damage(self, contents: Contents) -> list[str]:
        """Read whatever is still unread, which checks its CRCs, and list the departures from the recorded digest."""
        try:
            scan(contents.tensors.values(), "Checking")
        except CheckError:
            if corrupt := [
                f"tensor {path} fails its CRC" for path, item in contents.tensors.items() if _is_corrupt(item)
            ]:
                return corrupt
            raise
        found = Manifest.of(contents)
        if self.folder is None or self.recorded_digest in (None, found.digest):
            return []
        return self.folder.manifest.differences(found) or ["the version's digest tag does not match its files"]

    def check_intact(self, contents: Contents) -> Check:
        problems = self.damage(contents)
        if self.recorded_digest:
            return Check.of(
                "the source matches its recorded digest", problems, counted(len(contents.tensors), "tensor")
            )
        covered = sum(tensor.data.has_crc for tensor in contents.tensors.values())
        if problems or covered:
            return Check.of("the source passes its CRCs", problems, counted(covered, "tensor"))
        return Check("the source passes its CRCs", "not run", f"this {self.container} file has none")

    def require_intact(self, contents: Contents) -> None:
        if problems := self.damage(contents):
            raise CheckError(
                listed(f"{self.label} is corrupt", (f"{problem}." for problem in problems)),
                _RESTORE,
            )

    def flavour_warnings(self) -> list[str]:
        if not self.other_flavours:
            return []
        flavours = some(self.other_flavours)
        return [
            f"{self.label} was logged with the MLflow flavour {flavours}. The result holds its weights, without it."
        ]


def _is_corrupt(tensor: Tensor) -> bool:
    try:
        tensor.sha256()
    except CheckError:
        return True
    return False


def index(file: ByteSource, drop_unknown: bool) -> tuple[Checkpoint, str]:
    """A file's checkpoint, with its layout detected, and the name of its container."""
    checkpoint, container = read_checkpoint(file, catalogue().readers.values(), drop_unknown)
    return catalogue().classify(checkpoint), container


@contextmanager
def open_source(
    store: Store, ref: RefLike | Version, file: str | None = None, drop_unknown: bool = False
) -> Iterator[Source]:
    """Resolve `ref`. Its tensors can be read until the block ends."""
    root, version, name = resolve(store, ref)
    label = name or str(root)
    paths = list(files) if (files := root.files()) is not None else None
    flavours = read_flavours(root) if paths and "MLmodel" in paths else {}
    folder = model_folder(root, flavours)
    if version is not None and version.is_ours and folder is None:
        raise CheckError(f"the files of {label} are incomplete: {root} has no MLmodel of ours.", _RESTORE)
    if paths is None:
        if file not in (None, root.name):
            raise InputError(f"{label} is a single file, so there is no '{file}' in it.", "leave --file out.")
        picked, nearby = None, {}
    elif folder is not None:
        picked = pick_checkpoint(label, [folder.checkpoint], file)
        nearby = {path.rpartition("/")[2]: path for path in folder.sidecars}
    else:
        picked = pick_checkpoint(label, paths, file)
        nearby = neighbours(paths, picked)
    with ExitStack() as resources:
        yield Source(
            ref=name or root.uri,
            label=label,
            location=root if picked is None else root.child(picked),
            file=picked,
            nearby={name: root.child(path) for name, path in nearby.items()},
            version=version,
            folder=folder,
            other_flavours=() if FLAVOUR in flavours else tuple(map(str, flavours)),
            drop_unknown=drop_unknown,
            _resources=resources,
        )
