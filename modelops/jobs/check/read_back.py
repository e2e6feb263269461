"""Reading a written checkpoint again, so that what is reported is what was written."""

import glob
from dataclasses import replace

from modelops.base.errors import CheckError, InputError, UnsupportedError
from modelops.base.text import counted, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Finding, warning
from modelops.checkpoint.reading import ClassPolicy
from modelops.engine.ledger import Contents
from modelops.formats.containers.container import Container, Decoder, Package
from modelops.formats.containers.finding import found_again
from modelops.jobs.plugins.installed import catalogue
from modelops.records.manifest import Manifest, TensorHash
from modelops.storage.files import Files
from modelops.tensors.comparison import pair_renames
from modelops.tensors.scanning import scan
from modelops.tensors.tensor import Tensor

_READS_BACK = "the written file reads back"


def read_back(files: Files, package: Package) -> tuple[list[Finding], Container | None, Checkpoint]:
    """Read the written files back, as any later command will, and check them against what was meant to be written.

    Returns the findings, the files' container (None if it cannot be read), and the checkpoint that the digest and the
    ledger should describe.
    """
    result, held = package.checkpoint, package.held
    decoder = Decoder(catalogue(), ClassPolicy(keep=tuple(map(glob.escape, result.reading.kept_classes))))
    try:
        container = found_again(files, package, decoder)
        stored = container.checkpoint
        if held is None or package.rearranges_bytes:
            scan(stored.tensors().values(), "Reading back")
    except (InputError, CheckError) as error:
        if held is None and isinstance(error, UnsupportedError):
            why = "modelops does not read this format, so the digest and the ledger are of what the writer was given"
            return [Check(_READS_BACK, "not run", why)], None, result
        return [Check(_READS_BACK, "failed", error.message)], None, result
    if held is None:
        return _as_found(stored, result), container, _with_origins(stored, result)
    expected, found = (_outline(each, package.rearranges_bytes) for each in (held, stored))
    detail = f"the paths, types and shapes of {counted(len(expected.tensors), 'tensor')}, and the other values"
    return [Check.of(_READS_BACK, expected.differences(found), detail)], container, held


def _outline(checkpoint: Checkpoint, with_hashes: bool) -> Manifest:
    contents = Contents.of(checkpoint)
    tensors = {
        path: TensorHash(tensor.dtype.name, tensor.shape, tensor.sha256() if with_hashes else "")
        for path, tensor in contents.tensors.items()
    }
    sizes = {path: data.size for path, data in contents.carried.items()} | {
        name: len(raw) for name, raw in checkpoint.sidecars.items()
    }
    return Manifest(tensors, contents.values, {path: str(size) for path, size in sizes.items()})


def _as_found(stored: Checkpoint, result: Checkpoint) -> list[Finding]:
    """The read-back findings for a format whose writer does not say what it keeps. Differences are only a warning."""
    findings: list[Finding] = [Check(_READS_BACK, "passed", "every tensor was read from it and hashed")]
    if differences := Manifest.of(Contents.of(result)).differences(Manifest.of(Contents.of(stored))):
        findings.append(
            warning(f"The file does not read back as the checkpoint that it was given: {some(differences)}.")
        )
    return findings


def _with_origins(stored: Checkpoint, result: Checkpoint) -> Checkpoint:
    """Each stored tensor takes the origins of the result's tensor at its path, or else of one with its bytes."""
    given, found = result.tensors(), stored.tensors()
    gone = {path: tensor for path, tensor in given.items() if path not in found}
    renames = pair_renames(gone, {path: tensor for path, tensor in found.items() if path not in given})

    def traced(path: str, tensor: Tensor) -> Tensor:
        twin = given.get(renames.get(path, path))
        return tensor if twin is None else replace(tensor, origins=twin.origins)

    return stored.map_tensors(traced)
