"""How a result is asked to be stored."""

import re
from dataclasses import dataclass

from modelops.base.errors import InputError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


@dataclass(frozen=True)
class OutputFormat:
    """The values of `--as` and `--max-shard-size`. It is false if neither was given."""

    format: str | None = None
    max_shard_bytes: int | None = None

    def __bool__(self) -> bool:
        return self != OutputFormat()

    @property
    def fits_a_version(self) -> bool:
        """Whether a registry version or a model folder can be written in this format."""
        return self.format in (None, "torch", "safetensors")


def parse_size(size: str | int) -> int:
    """Parse a number of bytes, or text such as `2GB`. `GB` and the like are decimal, and `GiB` and the like binary."""
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) *([kmgt]i?|)b?", str(size).strip().lower())
    if found is None or (count := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise InputError(f"--max-shard-size {size!r} is not a size.", "write it like 2GB, 500MB or 30kB.")
    return count
