"""Where a copy came from. Its files are its original's, so this is stored in a tag."""

import json
from dataclasses import dataclass, replace

from modelops.records.lineage import Ancestor, Line, Record
from modelops.records.stored import read_record, stored_json

_FORMAT = 1
UNNAMED = "another registry"
"""A folder does not say which registry it was written from."""


@dataclass(frozen=True)
class Route:
    via: tuple[Ancestor, ...] = ()
    """The version or folder that was copied, then what that was a copy of, and so on. Empty for an original."""

    @property
    def home(self) -> str | None:
        """The registry in which the original was made, or None if that is this one."""
        if not self.via:
            return None
        return self.via[-1].registry if self.via[-1].version_id else UNNAMED

    def onward(self, source: Ancestor, registry: str | None) -> "Route":
        """The route of a copy that is taken out of `registry`, of a `source` that came by this route."""
        return Route(tuple(stop.left_in(registry) for stop in (source, *self.via)))

    def history(self, record: Record) -> tuple[tuple[Ancestor, ...], tuple[Line, ...]]:
        """The stops followed by the bases in `record`, and the other parents. The last stop is what it describes."""
        *copies, made = (replace(stop, layout=record.layout, digest=record.digest) for stop in self.via)
        chain = (*(replace(stop, made_by="copy") for stop in copies), replace(made, made_by=record.made_by))
        return (*chain, *record.ancestors), tuple(replace(line, child=line.child or made.key) for line in record.lines)

    def to_json(self) -> str:
        stops = [{key: value for key, value in vars(stop).items() if value} for stop in self.via]
        return json.dumps({"via": stops, "format": _FORMAT})

    @classmethod
    def from_json(cls, text: str | None, name: str) -> "Route":
        return read_record(cls, stored_json(text.encode(), name), name, _FORMAT) if text else cls()
