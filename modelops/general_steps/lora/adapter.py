"""Reading an adapter: what each of its tensors is for."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from modelops.base.errors import InputError
from modelops.base.forms import raise_all
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import parse_json
from modelops.engine.parent_parameters import Parent
from modelops.general_steps.lora.settings import Settings, parse_settings
from modelops.general_steps.patterns import Rule, matches_nothing
from modelops.tensors.dtypes import FLOATS
from modelops.tensors.tensor import Tensor

CONFIG = "adapter_config.json"

_PEFT_PREFIX = re.compile(r"(?<![^./])base_model\.model\.")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save)(?=\.)")
"""What PEFT puts between a module's path and its tensors' names."""
_PART = re.compile(
    r"(?P<module>.+)\.(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector"
    r"|trainable_tokens_delta)(?:(?<=vector)\.weight)?"
)
_OTHER_KINDS = {
    "kohya": re.compile(r"lora_(unet|te\d?|transformer)_.*|.*\.lora_(down|up)\.weight"),
    "diffusers": re.compile(r"(unet|transformer|text_encoder(_\d)?)\..*[._]lora[._].*"),
}


@dataclass(frozen=True)
class Layer:
    """The low-rank change to one module: `scale` times `up` times `down`."""

    down: Tensor
    """The low-rank factor that PEFT calls A."""
    up: Tensor
    """The low-rank factor that PEFT calls B."""
    scale: float
    is_embedding: bool
    magnitude: Tensor | None
    """DoRA's magnitude for each of the module's outputs, or None without DoRA."""
    bias: Tensor | None


@dataclass(frozen=True)
class Rows:
    """Trained values for the rows of a few tokens."""

    values: Tensor
    indices: Sequence[int] | None
    """The rows that `values` replace. None if the config lists none here, as for a head tied to its embedding."""


@dataclass
class Adapter:
    """An adapter's changes.

    Each is keyed by the name of the base tensor that it applies to, in the adapter's spelling.
    """

    settings: Settings
    folder: str
    """The folder of its config, among its parent's files."""
    layers: dict[str, Layer] = field(default_factory=dict)
    rows: dict[str, Rows] = field(default_factory=dict)
    originals: dict[str, Tensor] = field(default_factory=dict)
    """New values for the base's own tensors, such as resized embeddings and trained biases. Tied names get them too."""
    copies: dict[str, Tensor] = field(default_factory=dict)
    """The tensors of `modules_to_save`, which are tied to nothing and may be new."""
    problems: list[str] = field(default_factory=list)
    unused: Sequence[str] = ()
    """The other adapters in its folder, which are not merged."""

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.layers, *self.rows, *self.originals, *self.copies]))

    def renamed(self, new_name: Callable[[str], str]) -> "Adapter":
        names = {name: new_name(name) for name in self.names}
        counts = Counter(names.values())
        clashes = [f"{name} is the target of several of the adapter's modules." for name in counts if counts[name] > 1]
        fields: dict[str, Any] = {
            kind: {names[name]: item for name, item in getattr(self, kind).items()}
            for kind in ("layers", "rows", "originals", "copies")
        }
        return replace(self, problems=[*self.problems, *clashes], **fields)


def read_adapter(parent: Parent, rules: Sequence[Rule]) -> Adapter:
    """Read a LoRA adapter, or raise `InputError` if it is not one. Faults in single tensors go into `problems`."""
    checkpoint = parent.checkpoint
    path, entry = _choose_config(checkpoint, parent.ref)
    name = f"{path} of {parent}"
    settings = parse_settings(parse_json(checkpoint.sidecars[path], name), name)
    state = checkpoint.tree if entry is None else checkpoint.get(entry)
    if not (isinstance(state, Mapping) and state and all(isinstance(item, Tensor) for item in state.values())):
        raise InputError(f"{parent} holds no flat dict of tensors.", "save the adapter with PEFT's save_pretrained.")

    others = [other for other in checkpoint.anatomy.configs.named(CONFIG).values() if other and other != entry]
    adapter = Adapter(settings, posixpath.dirname(path), unused=others)
    parts: dict[str, dict[str, Tensor]] = {}
    trained_as: dict[str, str] = {}
    # With ensure_weight_tying, PEFT copies the head too, but does not list it in modules_to_save.
    wrapped = {_plain(key) for key in map(str, state) if ".modules_to_save." in key}
    for key, renamed in _renamed(list(map(str, state)), rules).items():
        old, new = _plain(key), _plain(renamed)
        if found := _PART.fullmatch(new):
            if parts.setdefault(found["module"], {}).setdefault(found["part"], state[key]) is not state[key]:
                adapter.problems.append(f"{key} is a second {new}.")
            # The config's patterns refer to the names as they were before the rename rules.
            trained_as[found["module"]] = (_PART.fullmatch(old) or found)["module"]
        elif ".lora_" in f".{new}":
            adapter.problems.append(f"{renamed} is not named as any tensor of a LoRA layer is.")
        else:
            is_copy = (settings.saves(old) or old in wrapped) and ".original_module." not in key
            if not (adapter.copies if is_copy else adapter.originals).setdefault(new, state[key]).equals(state[key]):
                adapter.problems.append(f"{key} is a second value for {new}.")
    for module, own in parts.items():
        if unfit := [f"{part} is {item.dtype}" for part, item in own.items() if item.dtype.name not in FLOATS]:
            adapter.problems.append(f"{module} cannot be computed with: {some(unfit)}.")
            continue
        if (values := own.pop("trainable_tokens_delta", None)) is not None:
            adapter.rows[f"{module}.weight"] = Rows(values, settings.tokens_of(trained_as[module]))
        if own:
            _add_layer(adapter, module, trained_as[module], own)
    return adapter


def _choose_config(checkpoint: Checkpoint, ref: str) -> tuple[str, str | None]:
    """Return the path of the adapter's config, and the entry that it describes.

    If there are several adapters, this is the one that PEFT loads: the one in the top folder.
    """
    found = checkpoint.anatomy.configs.named(CONFIG)
    for kind, pattern in _OTHER_KINDS.items() if not found else ():
        if any(pattern.fullmatch(path.rpartition("/")[2]) for path in checkpoint.tensors()):
            raise InputError(
                f"{ref} is a {kind} LoRA, and merge-adapter takes only the adapters that PEFT saves.",
                "merge it with diffusers' load_lora_weights and fuse_lora, and import that result.",
            )
    if not found:
        raise InputError(
            f"{ref} has no {CONFIG}, which says how to scale the adapter.",
            "give --adapter the whole folder that PEFT saved, or a version imported from it.",
        )
    top = posixpath.join(posixpath.commonpath(list(map(posixpath.dirname, found))), CONFIG)
    if top not in found:
        raise InputError(
            f"{ref} holds several adapters: {some(map(posixpath.dirname, found))}.",
            "give --adapter the sub-folder of one; `modelops pull` fetches a version's files.",
        )
    return top, found[top]


def _renamed(keys: list[str], rules: Sequence[Rule]) -> dict[str, str]:
    names, problems = keys, []
    for pattern, replacement in rules:
        if not any(map(pattern.search, names)):
            problems.append(matches_nothing("--adapter-rule", pattern.pattern, names))
        names = [pattern.sub(replacement, name) for name in names]
    raise_all("the rules do not fit the adapter", problems)
    return dict(zip(keys, names, strict=True))


def _plain(key: str) -> str:
    return _WRAPPERS.sub("", _PEFT_PREFIX.sub("", key, count=1))


def _add_layer(adapter: Adapter, module: str, trained_as: str, parts: Mapping[str, Tensor]) -> None:
    settings, is_embedding = adapter.settings, any("embedding" in part for part in parts)
    down, up = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
    expected = [down, up, *["lora_magnitude_vector"] * settings.use_dora, *["lora_B.bias"] * settings.lora_bias]
    problems = [f"{module}.{part} is missing from the adapter." for part in expected if part not in parts]
    problems += [f"{module}.{part} is not called for by {CONFIG}." for part in parts if part not in expected]
    problems = problems or list(_factor_problems(module, parts[down], parts[up], settings.rank_of(trained_as)))
    adapter.problems += problems
    if not problems:
        scale, extras = settings.scale_of(trained_as), (parts.get("lora_magnitude_vector"), parts.get("lora_B.bias"))
        adapter.layers[f"{module}.weight"] = Layer(parts[down], parts[up], scale, is_embedding, *extras)


def _factor_problems(module: str, down: Tensor, up: Tensor, rank: int) -> Iterator[str]:
    is_formed = len(down.shape) == len(up.shape) >= 2 and set(up.shape[2:]) <= {1} and down.numel and up.numel
    if is_formed and down.shape[0] != rank:
        yield f"{module} has the rank {down.shape[0]}, but {CONFIG} says {rank}, so its scale is in doubt."
    elif is_formed and len(up.shape) > 2 and up.shape[1] < rank:
        yield f"{module} is a convolution with groups, which cannot be merged."
    elif not is_formed or up.shape[1] != rank:
        yield f"{module} has the factors {down!r} and {up!r}, which cannot be multiplied."
