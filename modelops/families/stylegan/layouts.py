"""StyleGAN's three layouts."""

import json
from collections.abc import Iterator
from typing import Any

from modelops.base.errors import InputError
from modelops.checkpoint.checkpoint import Checkpoint, Layout
from modelops.checkpoint.findings import Check, Finding, Metric, Note, warning
from modelops.families.stylegan.converted import Part, is_converted, parts_of
from modelops.families.stylegan.extracted import lost_attributes
from modelops.families.stylegan.runtime import RUNTIME
from modelops.families.stylegan.shapes import parameter_count
from modelops.families.stylegan.snapshot_file import NETWORKS, is_snapshot
from modelops.families.stylegan.steps import as_pytorch
from modelops.families.stylegan.tensorflow.convert import refusals
from modelops.families.stylegan.tensorflow.file import is_tf
from modelops.tensors.tensor import Tensor

_FITS = "the tensors fit the settings"


def _check_tf(checkpoint: Checkpoint) -> Iterator[Finding]:
    if reasons := refusals(checkpoint):
        yield warning(f"It cannot be converted: {'; '.join(reasons)}.")


def _check_converted(checkpoint: Checkpoint) -> Iterator[Finding]:
    parts = parts_of(checkpoint)
    ours = [part for part in parts.values() if part.is_stylegan2]
    problems = [f"{part.name}: {problem}" for part in ours for problem in part.problems()]
    if ours:
        yield Check.of(_FITS, problems, f"every key and shape of {', '.join(part.name for part in ours)}")
    else:
        yield Check(_FITS, "not run", "there is no StyleGAN2 network")
    if ours and not problems:
        yield Metric("parameters", parameter_count(ours[0].state))
    for part in parts.values():
        if not part.is_stylegan2 and part.name in NETWORKS:
            yield Note(
                f"{part.name} ({part.kind}) has its tensors and settings, but modelops cannot run it by itself: "
                "give its class to modelops.load_network as network_class."
            )
            yield from map(warning, lost_attributes(part))


def _describe(checkpoint: Checkpoint) -> dict[str, Any]:
    if is_tf(checkpoint) and (reasons := refusals(checkpoint)):
        return {"cannot be converted": reasons}
    parts = list(parts_of(as_pytorch(checkpoint)).values())
    main = parts[0].init_kwargs if parts else {}
    sizes = {name: main[name] for name in ("img_resolution", "img_channels", "z_dim", "w_dim", "c_dim") if name in main}
    facts = {**sizes, "networks": {str(part.name): _facts(part) for part in parts}}
    return dict(json.loads(json.dumps(facts, default=repr, skipkeys=True), parse_constant=str))


def _facts(part: Part) -> dict[str, Any]:
    return {
        "kind": part.kind,
        "runs": part.is_stylegan2 and not part.problems(),
        "values": sum(tensor.numel for tensor in part.state.values() if isinstance(tensor, Tensor)),
        "init_kwargs": part.init_kwargs,
        **({"attributes": part.attributes} if part.attributes else {}),
    }


def _strip(checkpoint: Checkpoint) -> Checkpoint:
    """Remove D and the augmentation, and G if there is a G_ema.

    Only training needs them. Their settings stay, for export.
    """
    if not any(checkpoint.get(name) for name in ("G_ema", "G", "E")):
        return checkpoint.without_entries("augment_pipe")
    return checkpoint.without_entries("D", "augment_pipe", *(["G"] if checkpoint.get("G_ema") else []))


def _strip_tf(checkpoint: Checkpoint) -> Checkpoint:
    raise InputError("a TensorFlow pickle needs all three of its networks.", "add --to pytorch to convert it first.")


TF = Layout("stylegan:tf", is_tf, _check_tf, _describe, weights=(), strip=_strip_tf)
PICKLE = Layout("stylegan:pickle", is_snapshot, describe=_describe, weights=NETWORKS, strip=_strip)
PYTORCH = Layout(
    "stylegan:pytorch", is_converted, _check_converted, _describe, weights=NETWORKS, strip=_strip, runtime=RUNTIME
)
