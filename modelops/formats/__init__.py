"""Bytes to checkpoints and back, without torch and without running anything from a file."""
