"""Recording the options that a conversion did not carry over. They go in the report, so the digest is unaffected."""

from collections.abc import Mapping
from typing import Any

from modelops.base.text import short_text
from modelops.checkpoint.findings import Note


def ignored_notes(options_by_network: Mapping[str, Mapping[str, Any]]) -> list[Note]:
    """One note for each set of ignored options, naming the networks that had it."""
    owners: dict[str, list[str]] = {}
    for network, options in options_by_network.items():
        if options:
            text = ", ".join(f"{name}={short_text(value)}" for name, value in sorted(options.items()))
            owners.setdefault(text, []).append(str(network))
    return [Note(f"These options of {' and '.join(names)} were ignored: {text}.") for text, names in owners.items()]
