"""The two conversions, and `force-fp16`."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import Field

from modelops.base.errors import NothingToDoError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Headline, warning
from modelops.engine.step import Effects, Params, step
from modelops.families.stylegan.converted import ATTRIBUTES, Part, stored_part
from modelops.families.stylegan.extracted import FP16, is_nvidias
from modelops.families.stylegan.from_snapshot import MOVED_ATTRIBUTES, from_snapshot
from modelops.families.stylegan.snapshot_file import NETWORKS, RECORDS, is_snapshot
from modelops.families.stylegan.tensorflow.convert import from_tf
from modelops.families.stylegan.tensorflow.file import HEADERS, is_tf

_SETTINGS = ("init_kwargs/*", "init_args/*", "kinds/*", "training_set_kwargs", "format")
_VARIABLES = ("G/*", "D/*", "Gs/*")

_TF_EFFECTS = Effects(
    renames=_VARIABLES,
    changes=_VARIABLES,
    drops=(f"{HEADERS}/*", "*/lod", "G*/synthesis/ToRGB_lod[1-9]*", "D/FromRGB_lod[1-9]*"),
    adds=(*_SETTINGS, "*.resample_filter"),
)
_ATTRIBUTES = (ATTRIBUTES, f"{ATTRIBUTES}/*")
_SNAPSHOT_EFFECTS = Effects(
    renames=_ATTRIBUTES,  # a snapshot's own `attributes` entry is moved aside
    changes=_ATTRIBUTES,
    drops=(f"{RECORDS}/*", "augment_pipe", *_ATTRIBUTES),
    adds=(*_SETTINGS, *_ATTRIBUTES, MOVED_ATTRIBUTES, f"{MOVED_ATTRIBUTES}/*"),
)
_FP16_PATHS = tuple(f"{entry}/*/{name}" for entry in ("init_kwargs", ATTRIBUTES) for name in FP16)
_FP16_EFFECTS = Effects(
    changes=_FP16_PATHS,
    adds=_FP16_PATHS,
    # An empty dict is a value of its own, which goes when it gains entries.
    drops=tuple(f"init_kwargs/{name}{nested}" for name in NETWORKS for nested in ("", "/synthesis_kwargs")),
)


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
    revision=2,
    effects=_SNAPSHOT_EFFECTS,
    accepts="stylegan:pickle",
    to="stylegan:pytorch",
)
def pickle_to_pytorch(checkpoint: Checkpoint, params: ToPytorch) -> Checkpoint:
    """Turn a StyleGAN snapshot's pickled modules into state dicts with their settings.

    No tensor changes. Networks other than StyleGAN2's are extracted, with their arguments and plain attributes.
    """
    return _finished(from_snapshot(checkpoint), params)


@step("force-fp16", revision=2, effects=_FP16_EFFECTS, accepts="stylegan:pytorch")
def force_fp16(checkpoint: Checkpoint) -> Checkpoint:
    """Make StyleGAN's G, D, G_ema and E compute their four largest sizes in half precision on a GPU.

    It sets num_fp16_res to 4 and conv_clamp to 256. The tensors stay as they are.
    """
    result = _with_fp16(checkpoint)
    if _trained(checkpoint) and _trained(result) == _trained(checkpoint):
        raise NothingToDoError("it matched nothing: the networks already have num_fp16_res 4 and conv_clamp 256.")
    return result.with_findings(Headline("Forced half precision"))


def as_pytorch(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint converted in memory, if it is in one of the older layouts."""
    if is_tf(checkpoint):
        return from_tf(checkpoint)
    return from_snapshot(checkpoint) if is_snapshot(checkpoint) else checkpoint


def _finished(converted: Checkpoint, params: ToPytorch) -> Checkpoint:
    return _with_fp16(converted) if params.force_fp16 else converted


def _trained(checkpoint: Checkpoint) -> dict[str, Mapping[str, Any]]:
    arguments = checkpoint.get("init_kwargs")
    return {name: arguments[name] for name in NETWORKS if isinstance(arguments.get(name), Mapping)}


def _with_fp16(checkpoint: Checkpoint) -> Checkpoint:
    parts = [stored_part(checkpoint, name) for name in _trained(checkpoint)]
    if not parts:
        return checkpoint.with_warning("There is no G, D, G_ema or E, so force-fp16 has nothing to set.")
    changes = {
        "init_kwargs": {part.name: _halved(part.init_kwargs) for part in parts},
        # Attributes are set after construction, so old values among them would undo the new arguments.
        ATTRIBUTES: {
            part.name: {name: FP16.get(name, value) for name, value in part.attributes.items()}
            for part in parts
            if part.attributes
        },
    }
    entries = {entry: {**checkpoint.get(entry), **changed} for entry, changed in changes.items() if changed}
    return checkpoint.with_entries(entries).with_findings(*(warning(text) for part in parts for text in _doubts(part)))


def _halved(arguments: Mapping[str, Any]) -> dict[str, Any]:
    # Only an extracted fork of stylegan2-ada-pytorch still has that repository's nesting.
    if isinstance(nested := arguments.get("synthesis_kwargs"), Mapping):
        return {**arguments, "synthesis_kwargs": {**nested, **FP16}}
    return {**arguments, **FP16}


def _doubts(part: Part) -> Iterator[str]:
    """Why the new arguments might not take effect in a class that modelops does not know."""
    if is_nvidias(part):
        return
    if not {*FP16, "synthesis_kwargs"} & set(part.init_kwargs):
        yield f"{part.name} was built without num_fp16_res and conv_clamp, so check that {part.kind} takes them."
    if derived := [name for name in map(str, part.attributes) if "fp16" in name and name not in FP16]:
        yield f"These attributes of {part.name} keep their values, which may overrule num_fp16_res: {some(derived)}."
