"""Generated and reference pose sequences to `chunk_N.npz` windows, with their metrics."""
