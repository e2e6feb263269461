"""Checked, streamed transforms for PyTorch checkpoints, with lineage in the MLflow registry.

The names in `__all__`, with `modelops.testing`, are the whole public API. Each is imported on first use, so that
the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modelops.core.checkpoint import Checkpoint as Checkpoint
    from modelops.core.checkpoint import Layout as Layout
    from modelops.core.checkpoint import Runtime as Runtime
    from modelops.core.errors import CheckError as CheckError
    from modelops.core.errors import InputError as InputError
    from modelops.core.errors import ModelopsError as ModelopsError
    from modelops.core.errors import StoreError as StoreError
    from modelops.core.file_formats import Reader as Reader
    from modelops.core.file_formats import Writer as Writer
    from modelops.core.findings import Check as Check
    from modelops.core.findings import Metric as Metric
    from modelops.core.findings import Note as Note
    from modelops.core.parents import Parent as Parent
    from modelops.core.state_dicts import rename_keys as rename_keys
    from modelops.core.step import Effects as Effects
    from modelops.core.step import Params as Params
    from modelops.core.step import step as step
    from modelops.core.tensor import Tensor as Tensor
    from modelops.operations.diff import diff as diff
    from modelops.operations.doctor import doctor as doctor
    from modelops.operations.export_features import export_features as export_features
    from modelops.operations.export_poses import export_poses as export_poses
    from modelops.operations.import_checkpoint import import_checkpoint as import_checkpoint
    from modelops.operations.inspect import inspect as inspect
    from modelops.operations.lineage import lineage as lineage
    from modelops.operations.load_network import load_network as load_network
    from modelops.operations.promote import promote as promote
    from modelops.operations.promote import rollback as rollback
    from modelops.operations.pull import pull as pull
    from modelops.operations.status import status as status
    from modelops.operations.steps import steps as steps
    from modelops.operations.suggest import suggest as suggest
    from modelops.operations.transform import transform as transform
    from modelops.operations.verify import verify as verify
    from modelops.pipeline.results import Result as Result

_NAMES_BY_MODULE = {
    "core.checkpoint": "Checkpoint Layout Runtime",
    "core.errors": "ModelopsError InputError CheckError StoreError",
    "core.file_formats": "Reader Writer",
    "core.findings": "Check Metric Note",
    "core.parents": "Parent",
    "core.state_dicts": "rename_keys",
    "core.step": "step Params Effects",
    "core.tensor": "Tensor",
    "operations.diff": "diff",
    "operations.doctor": "doctor",
    "operations.export_features": "export_features",
    "operations.export_poses": "export_poses",
    "operations.import_checkpoint": "import_checkpoint",
    "operations.inspect": "inspect",
    "operations.lineage": "lineage",
    "operations.load_network": "load_network",
    "operations.promote": "promote rollback",
    "operations.pull": "pull",
    "operations.status": "status",
    "operations.steps": "steps",
    "operations.suggest": "suggest",
    "operations.transform": "transform",
    "operations.verify": "verify",
    "pipeline.results": "Result",
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'modelops' has no attribute {name!r}")
        return getattr(import_module(f"modelops.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
