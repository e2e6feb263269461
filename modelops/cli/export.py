"""The `export` commands."""

from modelops.cli.options import command_group

app = command_group("Export speech features or poses, as a run's artifacts or to a folder.")
