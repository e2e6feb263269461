"""Telling from a file's first bytes what it is, and reading it."""

import re
from collections.abc import Iterable, Mapping

from modelops.base.errors import InputError, ModelopsError, UnsupportedError
from modelops.base.text import refuse_pointer, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.file_formats import Reader
from modelops.checkpoint.findings import warning
from modelops.checkpoint.reading import STRICT, ClassPolicy
from modelops.formats import safetensors
from modelops.formats.blocks import Block
from modelops.formats.torch import pt2
from modelops.formats.torch import read as torch_read
from modelops.formats.torch.archive import read_archive
from modelops.tensors.streams import ByteSource

# Pickle protocols 0 and 1 have no header. They start with a dict, a list or a global, and then memoise it.
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\([dl]p\d+\n|[}\]]q[\x00\x01]|c[\w.]+\n\w+\n[pq]")


def read_file(
    source: ByteSource, readers: Iterable[Reader] = (), policy: ClassPolicy = STRICT
) -> tuple[Checkpoint, str]:
    """The checkpoint in a file, with its tensors left unread, and the name of its format.

    The `readers` of families and plug-ins can drop unknown values, but cannot keep them.
    """
    head = bytes(source.read(0, min(source.size, 512)))
    if safetensors.is_safetensors(head):
        return safetensors.read_safetensors(source), "safetensors"
    if head.startswith(b"PK"):
        return _read_zip(source, policy)
    if torch_read.is_legacy(head):
        return torch_read.read_legacy(source, policy), "torch legacy"
    faults = []
    for reader in readers:
        try:
            if (checkpoint := reader.read(source, policy.drop_unknown)) is not None:
                return checkpoint, reader.name
        except ModelopsError:
            raise
        except Exception as error:  # a bug in one plug-in must not stop the other readers from being tried
            faults.append(f"The reader '{reader.name}' failed: {error!r}.")
    if _PICKLE.match(head):
        return torch_read.read_pickle(source, policy).with_findings(*map(warning, faults)), "pickle"
    refusal = _not_a_checkpoint(source.name, head)
    raise type(refusal)(" ".join([refusal.message, *faults]), refusal.hint)


def _read_zip(source: ByteSource, policy: ClassPolicy) -> tuple[Checkpoint, str]:
    entries = read_archive(source)
    if pt2.is_pt2(entries):
        return pt2.read_pt2(source, entries, lambda file: _read_saved(file, read_archive(file), policy)), "pt2"
    return _read_saved(source, entries, policy), "torch zip"


def _read_saved(source: ByteSource, entries: Mapping[str, Block], policy: ClassPolicy) -> Checkpoint:
    if (root := torch_read.zip_root(entries)) is not None:
        return torch_read.read_zip(source, entries, root, policy)
    raise UnsupportedError(
        f"{source.name} is a zip file, but not one that torch saved: it holds {some(entries, 3) or 'nothing'}.",
        "if the checkpoint is inside it, unpack it first.",
    )


def _not_a_checkpoint(name: str, head: bytes) -> InputError:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return InputError(f"{name} is empty.", "copy or download the file again.")
    refuse_pointer(text, name)
    if text.startswith(b"<"):
        return UnsupportedError(
            f"{name} is an HTML or XML page, not a checkpoint.",
            "a download probably saved an error or sign-in page; fetch the file again.",
        )
    if head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")) or head[257:262] == b"ustar":
        return UnsupportedError(f"{name} is a compressed file or a tar archive.", "unpack it first.")
    return UnsupportedError(
        f"{name} is not a checkpoint: it starts with {head[:8]!r}.",
        "modelops reads files written by torch.save, torch.export.save, safetensors and pickle.",
    )
