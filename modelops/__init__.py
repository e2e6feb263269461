"""Checked, streamed transforms for PyTorch checkpoints, with lineage in the MLflow registry.

The names in `__all__`, with `modelops.testing`, are the whole public API. Each is imported on first use, so that
the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modelops.core.bundle import Bundle as Bundle
    from modelops.core.checkpoint import Checkpoint as Checkpoint
    from modelops.core.checkpoint import Layout as Layout
    from modelops.core.checkpoint import Runtime as Runtime
    from modelops.core.errors import CannotRunError as CannotRunError
    from modelops.core.errors import CheckError as CheckError
    from modelops.core.errors import InputError as InputError
    from modelops.core.errors import ModelopsError as ModelopsError
    from modelops.core.errors import NothingToDoError as NothingToDoError
    from modelops.core.errors import StoreError as StoreError
    from modelops.core.errors import UnsupportedError as UnsupportedError
    from modelops.core.file_formats import Reader as Reader
    from modelops.core.file_formats import Writer as Writer
    from modelops.core.findings import Check as Check
    from modelops.core.findings import Finding as Finding
    from modelops.core.findings import Metric as Metric
    from modelops.core.findings import Note as Note
    from modelops.core.findings import Picture as Picture
    from modelops.core.parents import Parent as Parent
    from modelops.core.state_dicts import rename_keys as rename_keys
    from modelops.core.step import Effects as Effects
    from modelops.core.step import Params as Params
    from modelops.core.step import Step as Step
    from modelops.core.step import step as step
    from modelops.core.streams import ByteSource as ByteSource
    from modelops.core.streams import Sink as Sink
    from modelops.core.tensor import Tensor as Tensor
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
    from modelops.pipeline.aliases import AliasMove as AliasMove
    from modelops.pipeline.export import Exported as Exported
    from modelops.pipeline.reclaim import Cleanup as Cleanup
    from modelops.pipeline.results import Result as Result
    from modelops.pipeline.step_info import StepInfo as StepInfo
    from modelops.pipeline.verification import Verification as Verification

_NAMES_BY_MODULE = {
    "core.bundle": "Bundle",
    "core.checkpoint": "Checkpoint Layout Runtime",
    "core.errors": "ModelopsError InputError CheckError StoreError UnsupportedError CannotRunError NothingToDoError",
    "core.file_formats": "Reader Writer",
    "core.findings": "Check Metric Note Picture Finding",
    "core.parents": "Parent",
    "core.state_dicts": "rename_keys",
    "core.step": "step Params Effects Step",
    "core.streams": "ByteSource Sink",
    "core.tensor": "Tensor",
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
    "pipeline.aliases": "AliasMove",
    "pipeline.export": "Exported",
    "pipeline.reclaim": "Cleanup",
    "pipeline.results": "Result",
    "pipeline.step_info": "StepInfo",
    "pipeline.verification": "Verification",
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
