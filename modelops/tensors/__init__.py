"""Lazy tensors: their types, the bytes behind them, and reading many in one pass."""
