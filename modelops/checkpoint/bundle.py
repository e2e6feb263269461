"""The code that travels with a version, so that it can be served."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Bundle:
    """The code and settings that let `mlflow.pyfunc.load_model` load a version where modelops is not installed."""

    sources: Mapping[str, bytes]
    """Python files by name. They become one package, so they import each other relatively."""
    loader: str
    """The module in `sources` that defines `load(checkpoint_path, settings)`.

    That function returns an object with `predict(input, params)`.
    """
    settings: Mapping[str, Any]
    """The settings that are stored as JSON and passed to the loader."""
    signature: Mapping[str, Any]
    """The model's signature, in the form of MLflow's `ModelSignature.to_dict()`."""
    requirements: Sequence[str]
    """The names of the distributions that the code needs. Their installed versions are pinned."""
