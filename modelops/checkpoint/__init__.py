"""A checkpoint as a value: its tree, its parts, and the findings that travel with it. Nothing here opens a file."""
