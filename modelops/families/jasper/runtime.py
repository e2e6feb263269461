"""Running a v2 checkpoint: as a module, on a manifest, on a fixed input, and as a pyfunc."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from modelops.checkpoint.bundle import Bundle
from modelops.checkpoint.checkpoint import Checkpoint, Runtime
from modelops.checkpoint.findings import Finding, Note, warning
from modelops.families.jasper.keys import weight_dicts
from modelops.families.jasper.settings import Setup, setup_of
from modelops.tensors.dtypes import Array
from modelops.tensors.tensor import Tensor

if TYPE_CHECKING:
    from modelops.families.jasper.network.model import Jasper

_PROBE_FRAMES = 400


def load_network(checkpoint: Checkpoint, part: str | None) -> Jasper:
    setup = setup_of(checkpoint, part)
    for caveat in _caveats(checkpoint, setup):
        warnings.warn(caveat, stacklevel=4)
    return _network(setup)


def probe(checkpoint: Checkpoint, part: str | None) -> Array:
    """Log-probabilities for fixed noise, which has the mean and spread of normalised features."""
    import torch

    setup = setup_of(checkpoint, part)
    noise = np.random.RandomState(0).standard_normal((1, setup.config.architecture.inputs, _PROBE_FRAMES))
    with torch.inference_mode():
        log_probs, _ = _network(setup)(torch.from_numpy(noise).float(), torch.tensor([_PROBE_FRAMES]))
    return np.asarray(log_probs)


def prepare(checkpoint: Checkpoint, manifest: Path | None, part: str | None) -> None:
    from modelops.families.jasper.evaluation import Corpus

    setup = setup_of(checkpoint, part)
    if manifest is not None:
        Corpus.of(manifest, setup.config.labels, setup.front_end())


def evaluate(checkpoint: Checkpoint, manifest: Path, part: str | None) -> Iterator[Finding]:
    from modelops.families.jasper.evaluation import Corpus

    setup = setup_of(checkpoint, part)
    corpus = Corpus.of(manifest, setup.config.labels, setup.front_end())
    yield from map(warning, _caveats(checkpoint, setup))
    yield Note(f"wer and cer are of {setup.entry or 'the weights'} on {corpus.description}.")
    yield from corpus.score(_network(setup).transcribe)


def in_use(checkpoint: Checkpoint, part: str | None) -> tuple[Mapping[str, Tensor], object]:
    setup = setup_of(checkpoint, part)
    return setup.weights, setup.settings()


def bundle(checkpoint: Checkpoint) -> Bundle:
    setup = setup_of(checkpoint, None)
    rate = setup.front_end()["sample_rate"]
    files = resources.files("modelops.families.jasper.network").iterdir()
    signature = {
        # Only `any` lets one column take both a file's bytes and samples, in Python and in JSON.
        "inputs": [{"type": "any", "name": "audio", "required": True}],
        "outputs": [{"type": "string", "required": True}],
        "params": [{"name": "sample_rate", "type": "long", "default": rate, "shape": None}],
    }
    return Bundle(
        sources={file.name: file.read_bytes() for file in files if file.name.endswith(".py")},
        loader="serving",
        settings={**setup.settings(), "entry": setup.entry, "assumptions": setup.assumptions},
        signature={name: json.dumps(schema) for name, schema in signature.items()},
        requirements=("torch", "numpy", "soundfile"),
    )


def _network(setup: Setup) -> Jasper:
    import torch

    from modelops.families.jasper.network.model import build

    # In file order, which a remote source reads without seeking back.
    stored = sorted(setup.weights.items(), key=lambda item: item[1].data.position)
    return build(setup.settings(), {key: torch.from_numpy(tensor.numpy()) for key, tensor in stored})


def _caveats(checkpoint: Checkpoint, setup: Setup) -> Iterator[str]:
    yield from setup.assumptions
    plain = weight_dicts(checkpoint).get("state_dict", {})
    is_shared = all(key in plain and plain[key].data is tensor.data for key, tensor in setup.weights.items())
    if setup.entry == "ema_state_dict" and is_shared:
        yield "This checkpoint has no EMA weights of its own: ema_state_dict shares the plain ones."


RUNTIME = Runtime(load_network, probe=probe, evaluate=evaluate, bundle=bundle, prepare=prepare, in_use=in_use)
