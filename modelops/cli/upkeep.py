"""The commands that look after a store."""

from collections.abc import Callable

from modelops.cli.replies import Reply

COMMANDS: dict[str, Callable[..., Reply | None]] = {}
