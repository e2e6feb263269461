"""`Checkpoint`, which readers return, steps transform and writers take, and `Layout`, which identifies its kind."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from modelops.base.errors import InputError
from modelops.checkpoint import tree as trees
from modelops.checkpoint.anatomy import Anatomy
from modelops.checkpoint.bundle import Bundle
from modelops.checkpoint.config import Configs
from modelops.checkpoint.findings import Finding, warning
from modelops.checkpoint.inert import Dropped
from modelops.checkpoint.places import Place, removed, updated
from modelops.checkpoint.reading import Reading
from modelops.tensors.data import Data
from modelops.tensors.dtypes import Array
from modelops.tensors.tensor import Tensor

USUAL_WEIGHTS = (
    "state_dict",
    "model_state_dict",
    "model",
    "module",
    "net",
    "network",
    "weights",
    "params",
    "ema_state_dict",
    "model_ema",
    "state_dict_ema",
    "ema",
    "raw_state_dict",
)


@dataclass(frozen=True)
class Runtime:
    """How to run a layout's network. Each function raises `CannotRunError` for a checkpoint that it cannot run."""

    load_network: Callable[[Checkpoint, str | None], Any]
    """Builds the `torch.nn.Module` of a part, in eval mode. None selects the default part."""
    probe: Callable[[Checkpoint, str | None], Array] | None = None
    """Returns a part's outputs on a fixed input, for `--drift`."""
    evaluate: Callable[[Checkpoint, Path, str | None], Iterable[Finding]] | None = None
    """Measures a part on the data that a manifest lists, for `--eval`."""
    sample: Callable[[Checkpoint, int], Iterable[Finding]] | None = None
    """Runs the network on the given number of fixed seeds and returns checks and pictures, for `--samples`."""
    bundle: Callable[[Checkpoint], Bundle] | None = None
    """Returns the serving code to store with a version. It must not import torch."""
    prepare: Callable[[Checkpoint, Path | None, str | None], None] | None = None
    """Raises `InputError`, without reading tensors, if the part or the manifest could not be used."""
    in_use: Callable[[Checkpoint, str | None], tuple[Mapping[str, Tensor], object]] | None = None
    """Returns the weights and settings that decide a part's outputs.

    Without this function, any change to the checkpoint is assumed to affect them.
    """
    load_as: Callable[[Checkpoint, str | None, Callable[..., Any]], Any] | None = None
    """Like `load_network`, but builds the caller's own class from the stored constructor arguments."""


@dataclass(frozen=True)
class Layout:
    """One structure that a model family's checkpoints can have, such as `jasper:v1`."""

    name: str
    matches: Callable[[Checkpoint], bool] = field(repr=False)
    """Says whether a checkpoint has this layout, from its structure alone. It must cope with any tree."""
    check: Callable[[Checkpoint], Iterable[Finding]] | None = field(default=None, repr=False)
    """Returns structural checks and metrics. It runs on every result that has this layout."""
    describe: Callable[[Checkpoint], Mapping[str, Any]] | None = field(default=None, repr=False)
    """Returns facts for `modelops inspect`, as JSON values."""
    sidecars: tuple[str, ...] = ()
    """Lower-case glob patterns for the files that become sidecars when the checkpoint is read from a folder."""
    weights: tuple[str, ...] = USUAL_WEIGHTS
    """The top-level entries that may hold state dicts, the main one first.

    If this is empty, only a checkpoint that is itself a state dict has weights.
    """
    strip: Callable[[Checkpoint], Checkpoint] | None = field(default=None, repr=False)
    """Removes training state, leaving what the family's loaders need."""
    runtime: Runtime | None = field(default=None, repr=False)
    find_sidecars: Callable[[Sequence[str], Callable[[str], bytes]], Iterable[str]] | None = field(
        default=None, repr=False
    )
    """Picks further sidecars by their contents, given the names of a folder's small files and a way to read one."""

    @property
    def family(self) -> str:
        """The part of the name before the colon, such as `jasper`."""
        return self.name.partition(":")[0]


UNKNOWN = Layout("unknown", matches=lambda checkpoint: True)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """What `torch.load` would return, with lazy tensors, and the small files that travel with it.

    Never change one in place: each `with_` method gives a new checkpoint.
    """

    tree: Any
    sidecars: Mapping[str, bytes] = field(default_factory=dict)
    layout: Layout = UNKNOWN
    """The layout, which is detected from the contents before each step."""
    findings: tuple[Finding, ...] = ()
    has_unknown: bool = field(default=False, repr=False)
    """Whether the tree still has placeholders for values that `--drop-unknown` left out. Steps never see those."""
    reading: Reading = field(default=Reading(), repr=False)
    """What the reader kept and left out while reading the file."""
    carried: Mapping[str, Data] = field(default_factory=dict, repr=False)
    """A model folder's other files by path, such as its tokenizer. A step can drop them, or take another parent's."""
    configs: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    """Maps each sidecar that is a model folder's config to the entry that it describes, or to None for the whole."""
    is_program: bool = field(default=False, repr=False)
    """Whether the file holds a network as well as its weights: a pickled Module, or an exported program."""

    @cached_property
    def anatomy(self) -> Anatomy:
        """What the checkpoint holds: its networks, EMA copies, optimizers, other training state and configs."""
        return Anatomy(self.tree, self.layout.weights, Configs(self.sidecars, self.configs))

    def get(self, key: str, default: Any = None) -> Any:
        """Return the top-level entry `key`, or `default` if it is missing or the tree is not a dict."""
        return self.tree.get(key, default) if isinstance(self.tree, Mapping) else default

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor by path, such as `state_dict/encoder.weight`, in file order."""
        return {path: leaf for path, leaf in trees.leaves(self.tree) if isinstance(leaf, Tensor)}

    def state_dicts(self) -> dict[str | None, Mapping[str, Any]]:
        """The model's weights by top-level entry, the main ones first. A bare state dict is under None."""
        stored = self.anatomy.stored.items() if isinstance(self.tree, Mapping) else ()
        return {place[0] if place else None: state for place, state in stored if len(place) <= 1}

    def with_tree(self, tree: Any) -> Checkpoint:
        """Return a copy whose contents are `tree`, with the same sidecars and findings."""
        return replace(self, tree=tree)

    def with_entries(self, entries: Mapping[Any, Any]) -> Checkpoint:
        """Return a copy with the top-level `entries` set. As in `state_dicts`, the key None means the whole tree."""
        if None in entries:
            return self.with_tree(entries[None])
        return self.with_tree(trees.like(self.tree, {**self.tree, **entries}))

    def without_entries(self, *keys: Any) -> Checkpoint:
        """Return a copy without the top-level entries `keys`. Keys that are absent are ignored."""
        return self.with_tree(trees.like(self.tree, {key: item for key, item in self.tree.items() if key not in keys}))

    def with_change(self, place: Place, change: Callable[[Any], Any]) -> Checkpoint:
        """Return a copy with `change(value)` for the value at `place`. Every container keeps its class."""
        return self.with_tree(updated(self.tree, place, change))

    def with_items(self, place: Place, items: Mapping[str, Any]) -> Checkpoint:
        """Return a copy with `items` set in the dict at `place`."""
        return self.with_change(place, lambda old: trees.like(old, {**old, **items}))

    def without_place(self, place: Place) -> Checkpoint:
        """Return a copy without the entry at `place`. In a list or tuple it becomes None."""
        return self.with_tree(removed(self.tree, place))

    def with_sidecar(self, name: str, content: bytes) -> Checkpoint:
        """Return a copy in which the sidecar `name` holds `content`, replacing any file of that name.

        Raises:
            InputError: `name` is new, and is not a plain file name.
        """
        is_new = name not in self.sidecars and name not in self.carried
        if is_new and (name in ("", ".", "..") or any(char in name for char in "/\\\0")):
            raise InputError(f"{name!r} cannot be a sidecar's name.", "a sidecar has a plain file name.")
        carried = {path: data for path, data in self.carried.items() if path != name}
        return replace(self, sidecars={**self.sidecars, name: content}, carried=carried)

    def with_sidecars(self, sidecars: Mapping[str, bytes]) -> Checkpoint:
        """Return a copy with `sidecars`, given as contents by file name, added or replaced.

        Raises:
            InputError: A new name is not a plain file name.
        """
        return reduce(lambda checkpoint, name: checkpoint.with_sidecar(name, sidecars[name]), sidecars, self)

    def with_findings(self, *findings: Finding) -> Checkpoint:
        """Return a copy with `findings` (checks, metrics, notes or pictures) added for the job's report."""
        return replace(self, findings=self.findings + findings)

    def with_warning(self, text: str) -> Checkpoint:
        """Return a copy with the warning `text` added for the job's report and the terminal."""
        return self.with_findings(warning(text))

    def without_unknown(self) -> Checkpoint:
        """Return the checkpoint without the placeholders for values that `--drop-unknown` left out."""
        if not self.has_unknown:
            return self
        tree = trees.replace_along(self.tree, lambda _, item: trees.REMOVE if isinstance(item, Dropped) else item)
        return replace(self, tree=tree, has_unknown=False)

    def map_tensors(self, function: Callable[[str, Tensor], Tensor]) -> Checkpoint:
        """Return a copy with each tensor replaced by `function(path, tensor)`.

        Tied tensors stay tied only if `function` returns tensors that share their data.
        """
        return self.with_tree(trees.map_tensors(self.tree, function))
