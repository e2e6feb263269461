"""The values that every other layer shares. Nothing here opens a file or a connection."""
