"""The ledger's entries for what `--drop-unknown` removed."""

import re
from collections.abc import Iterable

from modelops.checkpoint.reading import LeftOut
from modelops.engine.ledger import Entry, Ledger

_PART_OF_A_RECORD = re.compile(r"/(?:args|kwargs|items|pairs|state)(?=/)")


def with_left_out(ledger: Ledger, left_out: Iterable[LeftOut]) -> Ledger:
    """Add entries for dropped values that the ledger has no path for.

    Those were inside a list, a record or a Module, or in no entry at all.
    """
    dropped = {entry.path for entry in ledger.entries if entry.action == "dropped"}
    # The ledger's paths name the parts of a record, such as `/state`, and the reader's paths do not.
    dropped |= {_PART_OF_A_RECORD.sub("", path) for path in dropped}
    names: dict[str, list[str]] = {}
    for item in left_out:
        if item.path not in dropped:
            names.setdefault(item.path or f"<{item.name}>", []).append(item.name)
    added = (Entry("value", "dropped", path, (), ", ".join(found)) for path, found in names.items())
    return Ledger((*ledger.entries, *added))
