"""The two conversions, and `force-fp16`."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import CheckError
from modelops.core.step import Effects, Params, step
from modelops.families.stylegan.from_snapshot import from_snapshot
from modelops.families.stylegan.from_tf import from_tf
from modelops.families.stylegan.snapshot_file import RECORDS, is_snapshot
from modelops.families.stylegan.tf_file import HEADERS, is_tf

_FP16 = {"num_fp16_res": 4, "conv_clamp": 256}
_TRAINED = ("G", "D", "G_ema")
_SETTINGS = ("init_kwargs/*", "init_args/*", "kinds/*", "training_set_kwargs", "format")
_VARIABLES = ("G/*", "D/*", "Gs/*")

_TF_EFFECTS = Effects(
    renames=_VARIABLES,
    changes=_VARIABLES,
    drops=(f"{HEADERS}/*", "*/lod", "G*/synthesis/ToRGB_lod[1-9]*", "D/FromRGB_lod[1-9]*"),
    adds=(*_SETTINGS, "*.resample_filter"),
)
_SNAPSHOT_EFFECTS = Effects(drops=(f"{RECORDS}/*", "augment_pipe"), adds=_SETTINGS)
_FP16_PATHS = tuple(f"init_kwargs/*/{name}" for name in _FP16)
_FP16_EFFECTS = Effects(changes=_FP16_PATHS, adds=_FP16_PATHS)


class ToPytorch(Params):
    force_fp16: bool = Field(False, description="Also do what the step force-fp16 does.")


@step("stylegan-tf-to-pytorch", revision=1, effects=_TF_EFFECTS, accepts="stylegan:tf", to="stylegan:pytorch")
def tf_to_pytorch(checkpoint: Checkpoint, params: ToPytorch) -> Checkpoint:
    """Turn TensorFlow's StyleGAN2 or StyleGAN2-ADA networks into PyTorch state dicts with their settings.

    Gs becomes G_ema. Every variable is used, apart from those that only progressive growing needs.
    """
    return _finished(from_tf(checkpoint), params)


@step(
    "stylegan-pickle-to-pytorch",
    revision=1,
    effects=_SNAPSHOT_EFFECTS,
    accepts="stylegan:pickle",
    to="stylegan:pytorch",
)
def pickle_to_pytorch(checkpoint: Checkpoint, params: ToPytorch) -> Checkpoint:
    """Turn a StyleGAN snapshot's pickled modules into state dicts with their settings.

    No tensor changes. Networks other than StyleGAN2's are extracted too, but cannot be run.
    """
    return _finished(from_snapshot(checkpoint), params)


@step("force-fp16", revision=1, effects=_FP16_EFFECTS, accepts="stylegan:pytorch")
def force_fp16(checkpoint: Checkpoint) -> Checkpoint:
    """Make StyleGAN's G, D and G_ema compute their four largest sizes in half precision on a GPU.

    It sets num_fp16_res to 4 and conv_clamp to 256. The tensors stay as they are.
    """
    result = _with_fp16(checkpoint)
    if _trained(checkpoint) and _trained(result) == _trained(checkpoint):
        raise CheckError("it matched nothing: the networks already have num_fp16_res 4 and conv_clamp 256.")
    return result


def as_pytorch(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint converted in memory, if it is in one of the older layouts."""
    if is_tf(checkpoint):
        return from_tf(checkpoint)
    return from_snapshot(checkpoint) if is_snapshot(checkpoint) else checkpoint


def _finished(converted: Checkpoint, params: ToPytorch) -> Checkpoint:
    return _with_fp16(converted) if params.force_fp16 else converted


def _trained(checkpoint: Checkpoint) -> dict[str, Mapping[str, Any]]:
    arguments = checkpoint.get("init_kwargs")
    return {name: arguments[name] for name in _TRAINED if isinstance(arguments.get(name), Mapping)}


def _with_fp16(checkpoint: Checkpoint) -> Checkpoint:
    halved = {name: _halved(arguments) for name, arguments in _trained(checkpoint).items()}
    if not halved:
        return checkpoint.with_warning("There is no G, D or G_ema, so force-fp16 has nothing to set.")
    return checkpoint.with_entries({"init_kwargs": {**checkpoint.get("init_kwargs"), **halved}})


def _halved(arguments: Mapping[str, Any]) -> dict[str, Any]:
    # Only an extracted fork of stylegan2-ada-pytorch still has that repository's nesting.
    if isinstance(nested := arguments.get("synthesis_kwargs"), Mapping):
        return {**arguments, "synthesis_kwargs": {**nested, **_FP16}}
    return {**arguments, **_FP16}
