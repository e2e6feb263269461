"""A checkpoint that has been written and checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from modelops.checkpoint.bundle import Bundle
from modelops.checkpoint.findings import Finding
from modelops.engine.ledger import Ledger
from modelops.records.file_table import StoredFile
from modelops.records.manifest import Manifest


@dataclass(frozen=True)
class Written:
    """The outcome of writing a checkpoint.

    The files are kept only if no check among the findings failed. If one did, the fields with defaults may be unset.
    """

    findings: Sequence[Finding]
    ledger: Ledger | None
    """None for an import, which changes nothing."""
    entry: str = ""
    """The path of the checkpoint's file, or of a model folder's first weight file or index."""
    files: Mapping[str, StoredFile] = field(default_factory=dict)
    """The files that were written, by path: one checkpoint with its sidecars, or a whole model folder."""
    manifest: Manifest | None = None
    mlmodel: bytes | None = None
    """The MLmodel among the files, if they are an MLflow model. It is stored again, with our flavour added."""
    parent_digests: Sequence[str] = ()
    """The digest of each parent, starting with the base."""
    bundle: Bundle | None = None
    evaluated: Sequence[str] = ()
    """The names of the metrics that running the network gave."""
    format: str = ""
    """The format that the files read back as."""
    is_program: bool = False
