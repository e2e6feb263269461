"""Checked, streamed transforms for PyTorch checkpoints, with lineage in the MLflow registry.

The names in `__all__`, with `modelops.testing`, are the whole public API. Each is imported on first use, so that
the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modelops.base.errors import CannotRunError as CannotRunError
    from modelops.base.errors import CheckError as CheckError
    from modelops.base.errors import InputError as InputError
    from modelops.base.errors import ModelopsError as ModelopsError
    from modelops.base.errors import NothingToDoError as NothingToDoError
    from modelops.base.errors import StoreError as StoreError
    from modelops.base.errors import UnsupportedError as UnsupportedError
    from modelops.checkpoint.bundle import Bundle as Bundle
    from modelops.checkpoint.checkpoint import Checkpoint as Checkpoint
    from modelops.checkpoint.checkpoint import Layout as Layout
    from modelops.checkpoint.checkpoint import Runtime as Runtime
    from modelops.checkpoint.file_formats import Reader as Reader
    from modelops.checkpoint.file_formats import Writer as Writer
    from modelops.checkpoint.findings import Check as Check
    from modelops.checkpoint.findings import Finding as Finding
    from modelops.checkpoint.findings import Metric as Metric
    from modelops.checkpoint.findings import Note as Note
    from modelops.checkpoint.findings import Picture as Picture
    from modelops.checkpoint.state_dicts import rename_keys as rename_keys
    from modelops.engine.parent_parameters import Parent as Parent
    from modelops.engine.step import Effects as Effects
    from modelops.engine.step import Params as Params
    from modelops.engine.step import Step as Step
    from modelops.engine.step import step as step
    from modelops.jobs.check.verification import Verification as Verification
    from modelops.jobs.copy import Copied as Copied
    from modelops.jobs.export import Exported as Exported
    from modelops.jobs.plugins.step_info import StepInfo as StepInfo
    from modelops.jobs.promotion import AliasMove as AliasMove
    from modelops.jobs.reclaim import Cleanup as Cleanup
    from modelops.jobs.results import Result as Result
    from modelops.operations.copy import copy as copy
    from modelops.operations.diff import Difference as Difference
    from modelops.operations.diff import diff as diff
    from modelops.operations.doctor import Health as Health
    from modelops.operations.doctor import doctor as doctor
    from modelops.operations.export_features import export_features as export_features
    from modelops.operations.export_poses import export_poses as export_poses
    from modelops.operations.gc import gc as gc
    from modelops.operations.import_checkpoint import import_checkpoint as import_checkpoint
    from modelops.operations.inspect import Inspection as Inspection
    from modelops.operations.inspect import inspect as inspect
    from modelops.operations.lineage import Lineage as Lineage
    from modelops.operations.lineage import lineage as lineage
    from modelops.operations.list_models import Listing as Listing
    from modelops.operations.list_models import list_models as list_models
    from modelops.operations.load_network import load_network as load_network
    from modelops.operations.promote import promote as promote
    from modelops.operations.promote import rollback as rollback
    from modelops.operations.pull import Pulled as Pulled
    from modelops.operations.pull import pull as pull
    from modelops.operations.status import RegistryStatus as RegistryStatus
    from modelops.operations.status import status as status
    from modelops.operations.steps import steps as steps
    from modelops.operations.suggest import Suggestion as Suggestion
    from modelops.operations.suggest import suggest as suggest
    from modelops.operations.transform import transform as transform
    from modelops.operations.verify import verify as verify
    from modelops.tensors.streams import ByteSource as ByteSource
    from modelops.tensors.streams import Sink as Sink
    from modelops.tensors.tensor import Tensor as Tensor

_NAMES_BY_MODULE = {
    "base.errors": "ModelopsError InputError CheckError StoreError UnsupportedError CannotRunError NothingToDoError",
    "checkpoint.bundle": "Bundle",
    "checkpoint.checkpoint": "Checkpoint Layout Runtime",
    "checkpoint.file_formats": "Reader Writer",
    "checkpoint.findings": "Check Metric Note Picture Finding",
    "checkpoint.state_dicts": "rename_keys",
    "engine.parent_parameters": "Parent",
    "engine.step": "step Params Effects Step",
    "jobs.check.verification": "Verification",
    "jobs.copy": "Copied",
    "jobs.export": "Exported",
    "jobs.plugins.step_info": "StepInfo",
    "jobs.promotion": "AliasMove",
    "jobs.reclaim": "Cleanup",
    "jobs.results": "Result",
    "operations.copy": "copy",
    "operations.diff": "diff Difference",
    "operations.doctor": "doctor Health",
    "operations.export_features": "export_features",
    "operations.export_poses": "export_poses",
    "operations.gc": "gc",
    "operations.import_checkpoint": "import_checkpoint",
    "operations.inspect": "inspect Inspection",
    "operations.lineage": "lineage Lineage",
    "operations.list_models": "list_models Listing",
    "operations.load_network": "load_network",
    "operations.promote": "promote rollback",
    "operations.pull": "pull Pulled",
    "operations.status": "status RegistryStatus",
    "operations.steps": "steps",
    "operations.suggest": "suggest Suggestion",
    "operations.transform": "transform",
    "operations.verify": "verify",
    "tensors.streams": "ByteSource Sink",
    "tensors.tensor": "Tensor",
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
