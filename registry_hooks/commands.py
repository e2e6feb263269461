"""The `modelops hooks` commands."""

from modelops.cli.options import command_group

app = command_group("Transform new versions automatically, through registry webhooks.")
