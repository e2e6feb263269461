"""The code that travels with a version, so that it can be served."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Bundle:
    """What makes a version load with `mlflow.pyfunc.load_model` where modelops is not installed."""

    sources: Mapping[str, bytes]
    """Python files by name. They become one package, so they import each other relatively."""
    loader: str
    """The module among them with `load(checkpoint_path, settings)`, whose result has `predict(input, params)`."""
    settings: Mapping[str, Any]
    """Stored as JSON and handed to the loader."""
    signature: Mapping[str, Any]
    """MLflow's `ModelSignature.to_dict()` form."""
    requirements: Sequence[str]
    """Distribution names; the installed versions are pinned."""
