"""Naming a piece of work, so that a rerun finds its result."""

import hashlib
import json
from typing import Any


def job_key(*parts: Any) -> str:
    """Stored versions are found by it, so its input must never change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
