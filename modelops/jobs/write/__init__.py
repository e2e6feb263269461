"""From a result to its files."""
