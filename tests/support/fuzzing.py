"""Everything that modelops does with a file's bytes, as one function for fuzzers."""

import io

from modelops.base.errors import CheckError, InputError
from modelops.base.text import short_text
from modelops.checkpoint.tree import leaves
from modelops.engine.ledger import Contents
from modelops.engine.plan import make_plan
from modelops.engine.runner import apply_plan
from modelops.formats.torch.write import write_torch
from modelops.jobs.plugins.installed import catalogue
from modelops.records.manifest import Manifest
from modelops.tensors.streams import MemorySource
from tests.support.checkpoints import index


def exercise(raw):
    """Index, describe, hash and rewrite a file. Gives "read" or "refused"; any other ending is a finding."""
    try:
        checkpoint, _ = index(MemorySource("fuzz.pt", raw), drop_unknown=True)
        for _, leaf in leaves(checkpoint.tree):
            short_text(leaf)
        if checkpoint.layout.describe is not None:
            checkpoint.layout.describe(checkpoint.without_unknown())
        outcome = apply_plan(catalogue(), "fuzz.pt", checkpoint, _conversion(checkpoint))
        Manifest.of(outcome.before).to_json()
        buffer = io.BytesIO()
        write_torch(outcome.result.tree, buffer)
        Contents.of(index(MemorySource("again.pt", buffer.getvalue()), drop_unknown=False)[0])
    except (InputError, CheckError):
        return "refused"
    return "read"


def _conversion(checkpoint):
    layout = checkpoint.layout.name
    return () if layout == "unknown" else make_plan(catalogue(), "fuzz.pt", layout, None, (), {})
