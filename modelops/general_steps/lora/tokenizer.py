"""Taking the adapter's tokenizer into the result, since a resized vocabulary is useless without it."""

import posixpath
import re
from dataclasses import replace

from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Note, warning
from modelops.engine.parent_parameters import Parent
from modelops.tensors.data import Data

_FILE = re.compile(
    r"tokenizer(_config)?\.json|(special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model|chat_template\.jinja"
)
_TEMPLATE = "chat_template.jinja"


def tokenizer_files(checkpoint: Checkpoint) -> list[str]:
    """List the files of a model folder's tokenizer. The list is empty unless the folder has exactly one tokenizer."""
    paths = [path for path in checkpoint.carried if _FILE.fullmatch(posixpath.basename(path))]
    is_one = len(set(map(posixpath.dirname, paths))) == 1 and not all(path.endswith(_TEMPLATE) for path in paths)
    return paths if is_one else []


def tokenizer_paths(checkpoint: Checkpoint, adapter: Checkpoint) -> list[str]:
    """List every path that `with_tokenizer_of` may change, add or drop."""
    return [*tokenizer_files(checkpoint), *_moved(checkpoint, adapter)]


def _moved(checkpoint: Checkpoint, adapter: Checkpoint) -> dict[str, Data]:
    """Return the adapter's tokenizer files, keyed by the paths that they would have in the base's tokenizer folder."""
    return {
        posixpath.join(posixpath.dirname(old), posixpath.basename(new)): adapter.carried[new]
        for old in tokenizer_files(checkpoint)[:1]
        for new in tokenizer_files(adapter)
    }


def with_tokenizer_of(checkpoint: Checkpoint, adapter: Parent) -> Checkpoint:
    """Replace the base's tokenizer with the adapter's, or add a warning if either has none."""
    old, taken = tokenizer_files(checkpoint), _moved(checkpoint, adapter.checkpoint)
    if any(_FILE.fullmatch(name) and name != _TEMPLATE for name in checkpoint.sidecars):
        return checkpoint  # the user gave a tokenizer with --with
    if not taken:
        return checkpoint.with_findings(
            warning(
                "The result does not have the tokenizer for its new vocabulary. "
                "Give the files of the one that the adapter was trained with by --with."
            )
        )
    # A file left over from the base's tokenizer would be read along with the new ones.
    kept = {path: data for path, data in checkpoint.carried.items() if path not in old}
    carried = {path: data for path, data in (kept | taken).items() if path not in checkpoint.sidecars}
    return replace(checkpoint, carried=carried).with_findings(Note(f"The adapter gave its tokenizer: {some(taken)}."))
