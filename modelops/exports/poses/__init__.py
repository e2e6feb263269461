"""Cutting generated and reference pose sequences into `chunk_N.npz` windows, and measuring them."""
