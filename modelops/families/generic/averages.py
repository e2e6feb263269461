"""Finding a checkpoint's averaged (EMA) weights, and the plain ones that they stand for."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import InputError, listed
from modelops.core.tensor import Tensor
from modelops.core.text import some, suggest
from modelops.core.tree import path_of
from modelops.families.generic.weights import Place, State, name_of, outside_training_state, require_weights

RAW = ("raw_state_dict",)
_EMA = re.compile(r"(?<![a-z0-9])ema(?![a-z0-9])", re.IGNORECASE)
# DistributedDataParallel, torch.compile and EMA wrappers each add a prefix of their own.
_WRAPPERS = re.compile(r"^((module|_orig_mod|ema_model)\.)+")
_TOP_MODULE = re.compile(r"((module|_orig_mod)\.)*[^.]+\.")
_WORD = re.compile(r"[^_\-./]+")
_LIVE_COPY = "online_model."
"""Where ema-pytorch keeps the plain weights a second time."""


@dataclass(frozen=True)
class Part:
    """A state dict or, with a `prefix`, one of the modules in it."""

    place: Place
    state: State
    """By key, without the prefix."""
    prefix: str = ""

    @property
    def name(self) -> str:
        return path_of(*self.place, f"{self.prefix}*") if self.prefix else name_of(self.place)

    @property
    def is_named_ema(self) -> bool:
        return _EMA.search(self.prefix or path_of(*self.place)) is not None


@dataclass(frozen=True)
class Pair:
    plain: Part
    ema: Part
    twins: Mapping[str, Tensor]
    """The averaged tensors, by the keys of `plain.state`."""


def find_pair(checkpoint: Checkpoint, ema_entry: str | None) -> Pair:
    entries = [Part(place, state) for place, state in require_weights(checkpoint).items()]
    modules = [module for entry in entries if entry.place != RAW for module in _modules(entry)]
    if ema_entry is None:
        averaged = [part for part in entries if part.is_named_ema] or [part for part in modules if part.is_named_ema]
    elif not (averaged := [part for part in entries + modules if part.name == ema_entry]):
        names = [part.name for part in entries + modules]
        raise InputError(f"the checkpoint has no weights at '{ema_entry}'.", suggest(ema_entry, names))
    if not averaged:
        raise _none_found(checkpoint, entries)
    if len(averaged) > 1:
        names = [part.name for part in averaged]
        raise InputError(f"the checkpoint has several EMA entries: {some(names)}.", "pick one with --ema-entry.")
    (ema,) = averaged
    if ema.prefix:
        return _beside_module(ema, next(entry for entry in entries if entry.place == ema.place))
    plain = [entry for entry in entries if entry is not ema and not entry.is_named_ema and entry.place != RAW]
    if not plain:
        raise InputError(f"{ema.name} holds the checkpoint's only weights, so there are none to replace.")
    return _paired(next((entry for entry in plain if _is_namesake(entry, ema)), plain[0]), ema)


def _modules(entry: Part) -> list[Part]:
    states: dict[str, dict[str, object]] = {}
    for key, item in entry.state.items():
        if found := _TOP_MODULE.match(key):
            states.setdefault(found[0], {})[key[found.end() :]] = item
    return [Part(entry.place, state, prefix) for prefix, state in states.items()]


def _is_namesake(plain: Part, ema: Part) -> bool:
    return _WORD.findall(plain.name) == _WORD.findall(_EMA.sub("", ema.name))


def _beside_module(ema: Part, entry: Part) -> Pair:
    """An EMA that is a module of the model averages another of its modules, or all the rest."""
    rest = Part(entry.place, {key: item for key, item in entry.state.items() if not key.startswith(ema.prefix)})
    others = [module for module in _modules(rest) if not module.is_named_ema]
    fitting = []
    for plain in (*others, rest):
        with suppress(InputError):
            fitting.append(_paired(plain, ema))
    fitting = [pair for pair in fitting if _is_namesake(pair.plain, ema)] or fitting
    if len(fitting) > 1:
        raise InputError(
            f"{ema.name} could be the average of any of {some(pair.plain.name for pair in fitting)}.",
            "name it after the right one, as model_ema is after model, with --apply rename-keys first.",
        )
    return fitting[0] if fitting else _paired(next((part for part in others if _is_namesake(part, ema)), rest), ema)


def _paired(plain: Part, ema: Part) -> Pair:
    offered = {key: item for key, item in ema.state.items() if not key.startswith(_LIVE_COPY)}
    unwrapped = {_WRAPPERS.sub("", key): item for key, item in offered.items()}
    twins = {}
    for key, item in plain.state.items():
        bare = _WRAPPERS.sub("", key)
        # Latent diffusion keeps its averages as buffers, whose names may have no dots.
        twin = offered.get(key, unwrapped.get(bare, unwrapped.get(bare.replace(".", ""))))
        if isinstance(item, Tensor) and isinstance(twin, Tensor):
            twins[key] = twin
    # A few shared keys are no proof: a generator and a discriminator have those.
    if not twins or 2 * _count_arrays(twins) < _count_arrays(offered):
        raise InputError(
            f"{ema.name} does not have the model's keys: it has {some(offered, 3)}, "
            f"and the model {some(plain.state, 3)}.",
            "make them agree with --apply rename-keys first.",
        )
    unlike = [
        f"{key} is {twin!r}, not {plain.state[key]!r}"
        for key, twin in twins.items()
        if twin.shape != plain.state[key].shape
    ]
    if unlike:
        raise InputError(listed(f"{ema.name} does not have the model's shapes", unlike, 5))
    return Pair(plain, ema, twins)


def _count_arrays(state: State) -> int:
    """Tensors other than single numbers, such as the decay and the step that an EMA keeps among its weights."""
    return sum(isinstance(item, Tensor) and item.shape != () for item in state.values())


def _none_found(checkpoint: Checkpoint, entries: list[Part]) -> InputError:
    for path, _ in outside_training_state(checkpoint.tree):
        holder, _, index = path.rpartition("/")
        if index.isdecimal() and _EMA.search(holder):
            return InputError(
                f"{holder} lists its tensors without names, so only the model's code knows which weight each is.",
                "save the EMA weights as a state dict, or match them in a step of your own.",
            )
    names = some(entry.name if entry.place else "one state dict" for entry in entries)
    return InputError(
        f"the checkpoint has no EMA weights, only {names}.", "if they go by another name, give it with --ema-entry."
    )
