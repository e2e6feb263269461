"""Checked, streamed transforms for PyTorch checkpoints, with lineage in the MLflow registry.

The names in `__init__.pyi`, with `modelops.testing`, are the whole public API. Each is imported on first use, so that
the command line starts quickly.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
