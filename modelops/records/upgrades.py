"""Reading what earlier releases stored. modelops writes only the newest format, and reads every earlier one.

A field that an earlier release did not write has a default in its record. What needs more than a default is here.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from modelops.records.stored import read_record, stored_json

FORMAT = 2
"""The format of a version's lineage record, manifest and flavour. Format 1 had no folders or other parents."""

_PARENT_FIGURE = re.compile(r", (?:and )?parent\.[^,;]*(?:,[0-9]{3})*")


@dataclass(frozen=True)
class JsonMove:
    """A move of an alias as release 1 stored it, in a JSON tag on the model."""

    before: Annotated[int | None, Field(alias="from")]
    to: int
    by: str
    at: str
    undoing: bool = False


@dataclass(frozen=True)
class _JsonHistory:
    moves: tuple[JsonMove, ...]


def read_json_moves(tag: str, name: str) -> tuple[JsonMove, ...]:
    return read_record(_JsonHistory, stored_json(tag.encode(), name), name, 1).moves


def upgraded_lineage(body: Any) -> Any:
    """Name the metrics that came from running the network. Release 1 did not, but it had only two."""
    if isinstance(body, dict) and isinstance(metrics := body.get("metrics"), dict):
        return {"evaluated": [name for name in ("wer", "cer") if name in metrics], **body}
    return body


def without_parent_figures(summary: str) -> str:
    """Correct the summary of an evaluation in which release 2 logged the version's own figures as its parent's."""
    return _PARENT_FIGURE.sub("", summary)
