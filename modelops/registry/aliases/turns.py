"""Taking turns at moving an alias. MLflow has no compare-and-swap, so each process announces itself and then looks.

A claim is a tag on the model. Whoever has claimed and then sees no other claim has the turn: of two such processes,
the one that claimed later would have seen the other. A claim gives way to any older one, so somebody always goes on.
"""

import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from modelops.base.errors import ModelopsError
from modelops.records.job_key import job_key
from modelops.registry.aliases.history import Alias
from modelops.registry.client import tags
from modelops.registry.client.owners import is_alive, ownership
from modelops.registry.client.store import Store
from modelops.registry.client.versions import get_model, tag_model

_POLL_SECONDS = 0.05
_ABANDONED_SECONDS = 60
"""How long a claim may stand before its machine is assumed to be gone. A turn takes only a few calls."""


@contextmanager
def alias_turn(store: Store, name: str, alias: str) -> Iterator[Alias]:
    """Wait for the turn to move an alias, and give the alias as it is then."""
    prefix = f"{tags.ALIAS_CLAIM}{job_key(alias)[:8]}."
    own, first_seen = f"{prefix}{time.time_ns():020}.{uuid.uuid4().hex[:8]}", dict[str, float]()

    def rivals(model_tags: Mapping[str, str]) -> Iterator[str]:
        for key, holder in model_tags.items():
            if key.startswith(prefix) and key != own:
                waited = time.monotonic() - first_seen.setdefault(key, time.monotonic())
                if is_alive(holder) is not False and waited < _ABANDONED_SECONDS:
                    yield key
                else:
                    _withdraw(store, name, key)

    with ownership() as owner:
        try:
            tag_model(store, name, own, owner)
            has_claimed = True
            while (others := list(rivals((model := get_model(store, name)).tags))) or not has_claimed:
                is_oldest = all(own < other for other in others)
                if is_oldest == has_claimed:
                    time.sleep(_POLL_SECONDS)
                else:
                    tag_model(store, name, own, owner if is_oldest else None)
                    has_claimed = is_oldest
            yield Alias.of(store, model, alias)
        finally:
            _withdraw(store, name, own)


def _withdraw(store: Store, name: str, claim: str) -> None:
    with suppress(ModelopsError):  # the next process to move this alias removes it
        tag_model(store, name, claim, None)
