"""Job keys: hashes that identify a piece of work, so that a rerun finds its result."""

import hashlib
import json
from typing import Any


def job_key(*parts: Any) -> str:
    """Hash `parts` into a key. Stored versions are looked up by key, so what is hashed must never change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
