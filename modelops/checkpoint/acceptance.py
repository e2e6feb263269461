"""The checks that a user may let fail, with `--accept`. No other check can be: not a gate, nor one of integrity."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import TypeVar

from modelops.base.errors import InputError
from modelops.base.text import suggest
from modelops.checkpoint.findings import Check

ACCEPTABLE = frozenset(
    {
        *("adapter", "average", "config", "ema", "filled", "load", "loader", "nan", "networks", "parents"),
        *("quantised", "shard", "sidecars", "speakers", "ties", "training-mode", "values", "zeros"),
    }
)
"""The ids of those checks. docs/reference/validation.md says what each one guards against."""

_Finding = TypeVar("_Finding")


def check_ids(given: str | Iterable[str]) -> tuple[str, ...]:
    """Validate the values of `--accept`."""
    ids = tuple(dict.fromkeys(word.strip().lower() for word in ([given] if isinstance(given, str) else given)))
    for word in ids:
        if word not in ACCEPTABLE:
            raise InputError(f"'{word}' is not a check that can be accepted.", suggest(word, sorted(ACCEPTABLE)))
    return ids


def accepting(findings: Iterable[_Finding], ids: Collection[str]) -> tuple[_Finding, ...]:
    """The findings, in which a check with a problem is `accepted` if `ids` has its id, and has `failed` otherwise."""
    return tuple(
        replace(item, outcome="accepted" if item.id in ids else "failed")
        if isinstance(item, Check) and item.id and item.outcome in ("failed", "accepted")
        else item
        for item in findings
    )
