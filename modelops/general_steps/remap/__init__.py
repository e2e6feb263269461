"""The step `remap`, which changes a network's layout by rules."""
