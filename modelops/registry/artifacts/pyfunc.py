"""The `python_function` flavour of a version that can run, built without importing the network or torch."""

import hashlib
import json
import platform
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import yaml

from modelops.checkpoint.bundle import Bundle

PYFUNC = "python_function"
_ENTRY_POINT = '''"""MLflow's entry point to this model."""

import json
from pathlib import Path

from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE


class InvalidInput(MlflowException, ValueError):
    """MLflow's server passes on the message of its own errors, and hides that of any other."""


class Model:
    def __init__(self, model):
        self._model = model

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "_model"), name)

    def predict(self, model_input, params=None):
        try:
            return self._model.predict(model_input, params)
        except ValueError as error:
            raise InvalidInput(str(error), INVALID_PARAMETER_VALUE) from error


def _load_pyfunc(checkpoint_path):
    from .{loader} import load

    return Model(load(checkpoint_path, json.loads(Path(__file__).with_name("settings.json").read_text())))
'''


def pyfunc_parts(bundle: Bundle, checkpoint_path: str) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The flavour's entry in MLmodel, and the files that it refers to."""
    package = {
        **bundle.sources,
        "__init__.py": _ENTRY_POINT.format(loader=bundle.loader).encode(),
        "settings.json": json.dumps(bundle.settings, sort_keys=True).encode(),
    }
    name = package_name(package)
    # A local version such as 2.13.0+cpu is on no public index.
    pins = [f"{library}=={metadata.version(library).partition('+')[0]}" for library in ("mlflow", *bundle.requirements)]
    python = platform.python_version()
    environment = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    conda = {
        "name": "mlflow-env",
        "channels": ["conda-forge"],
        "dependencies": [f"python={python}", "pip", {"pip": pins}],
    }
    flavour = {
        "loader_module": name,
        "code": "code",
        "data": checkpoint_path,
        "python_version": python,
        "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
    }
    return flavour, {
        **{f"code/{name}/{file}": content for file, content in package.items()},
        "requirements.txt": "\n".join([*pins, ""]).encode(),
        "python_env.yaml": yaml.safe_dump(environment).encode(),
        "conda.yaml": yaml.safe_dump(conda).encode(),
    }


def package_name(package: Mapping[str, bytes]) -> str:
    # Python imports a name once, so two models in one process would share whichever code came first.
    return "network_" + hashlib.sha256(repr(sorted(package.items())).encode()).hexdigest()[:16]


def pyfunc_files(flavour: Any) -> list[str]:
    """The files that a `python_function` entry in MLmodel needs. Empty if there is no such entry."""
    if not isinstance(flavour, dict):
        return []
    return [f"code/{flavour.get('loader_module')}/__init__.py", "requirements.txt", "python_env.yaml", "conda.yaml"]
