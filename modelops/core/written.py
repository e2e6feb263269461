"""A checkpoint that has been written and checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from modelops.core.bundle import Bundle
from modelops.core.file_table import StoredFile
from modelops.core.findings import Finding
from modelops.core.ledger import Ledger
from modelops.core.manifest import Manifest


@dataclass(frozen=True)
class Written:
    """Its files are kept only if no check among the findings failed. If one did, the rest may be left out."""

    findings: Sequence[Finding]
    ledger: Ledger | None
    """None for an import, which changes nothing."""
    entry: str = ""
    """The path of the checkpoint's file, or of a model folder's first weight file or index."""
    files: Mapping[str, StoredFile] = field(default_factory=dict)
    """Those that have been written: a checkpoint, or a whole model folder."""
    manifest: Manifest | None = None
    sidecars: Mapping[str, bytes] = field(default_factory=dict)
    """Those that are still to be stored. Of a model folder's, that is only `MLmodel`, which gains our flavour."""
    parent_digests: Sequence[str] = ()
    """The base's first."""
    bundle: Bundle | None = None
    evaluated: Sequence[str] = ()
    """The names of the metrics that running the network gave."""
