"""Finding a checkpoint's averaged (EMA) weights among all that it holds."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from modelops.base.errors import InputError, NoMatchError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.places import containers, is_within, keys_of, name_of, spellings
from modelops.checkpoint.weights import averages_in, is_array, tensor_dicts
from modelops.general_steps.ema.matching import AmbiguousError, Pair, Part, best_pair, offer, paired
from modelops.general_steps.ema.swapped import LEAVE_OUT, find_swap
from modelops.general_steps.reach import require_weights

RAW = "raw_state_dict"


def find_pair(checkpoint: Checkpoint, ema_entry: str | None, plain_entry: str | None) -> tuple[Pair, list[str]]:
    """Return the EMA weights paired with the weights that they replace, and the names of averages that fit nothing.

    Raises:
        InputError: There is no such pair, there are several, or the average is in place already.
    """
    weights = require_weights(checkpoint)
    swap = find_swap(checkpoint, weights)
    if swap and ema_entry is None:
        raise swap.refusal
    # The raw weights that a trainer or --keep-original has put aside are neither an average nor the model.
    aside = {(key,) for key in (RAW, *(swap.entries[1:] if swap else ()))}
    entries = [Part(place, state) for place, state in weights.items() if keys_of(place) not in aside]
    others = [Part(place, state) for place, state in tensor_dicts(checkpoint.tree).items() if place not in weights]
    search = _Search(checkpoint, entries, [part for part in others if keys_of(part.place) not in aside], plain_entry)
    if ema_entry is None:
        return search.by_name()
    if swap and ema_entry.strip().strip("/").partition("/")[0] in swap.entries:
        raise swap.refusal
    return search.pair_for(search.at(ema_entry)), []


@dataclass(frozen=True)
class _Search:
    checkpoint: Checkpoint
    entries: Sequence[Part]
    """The model's state dicts. Only these can be replaced."""
    others: Sequence[Part]
    """Every other dict of tensors, such as one in a callback."""
    plain_entry: str | None

    def by_name(self) -> tuple[Pair, list[str]]:
        """Try every entry that is named like an EMA. Exactly one must fit the weights."""
        named = [part for part in (*self.entries, *self.others) if part.is_named_ema and _has_arrays(part)]
        plain = [entry for entry in self.entries if not entry.is_named_ema]
        named += [module for entry in plain for module in entry.modules() if module.is_named_ema]
        if not named:
            raise self._none_found()
        fitting: dict[Part, Pair | AmbiguousError] = {}
        unfit: dict[Part, InputError] = {}
        for ema in named:
            try:
                fitting[ema] = self.pair_for(ema)
            except AmbiguousError as error:
                fitting[ema] = error
            except InputError as error:
                unfit[ema] = error
        if len(fitting) > 1:
            raise InputError(
                f"the checkpoint has several EMA entries: {some((ema.name for ema in fitting), 10)}.",
                f"pick one with {offer('--ema-entry', fitting)}.",
            )
        found = next(iter((fitting or unfit).values()))
        if isinstance(found, InputError):
            raise found
        return found, [ema.name for ema in unfit]

    def at(self, path: str) -> Part:
        parts = [*self.entries, *self.others]
        parts += [module for part in parts for module in part.modules()]
        if found := next((part for part in parts if part.is_at(path)), None):
            return found
        usable, wanted = self._usable(), path.strip().strip("/")
        for place, node in containers(self.checkpoint.tree):
            if wanted in spellings(place):
                if isinstance(node, list | tuple) and any(map(is_array, node)):
                    raise _nameless(name_of(place))
                usable = [part for part in usable if is_within(part.place, place)] or usable
        names = some(part.name for part in usable)
        hint = f"these could be an average: {names}." if usable else "see what it holds with `modelops inspect`."
        raise InputError(f"the checkpoint has no weights at '{path}' that could be an average.", hint)

    def pair_for(self, ema: Part) -> Pair:
        candidates = self._replaceable(ema)
        if not candidates:
            raise NoMatchError(
                f"the checkpoint has only averaged weights already, in {ema.name}, so there are none to replace.",
                LEAVE_OUT,
            )
        if self.plain_entry is None:
            return best_pair(ema, candidates)
        if plain := next((part for part in candidates if part.is_at(self.plain_entry)), None):
            return paired(plain, ema)
        raise InputError(
            f"the checkpoint has no plain weights at '{self.plain_entry}'.",
            f"it has {some((part.name for part in candidates), 10)}.",
        )

    def _replaceable(self, ema: Part) -> list[Part]:
        """List what `ema` could replace: each plain state dict and each of its modules, without `ema` itself."""
        found = []
        for entry in self.entries:
            if entry.place == ema.place:
                rest = {key: item for key, item in entry.state.items() if not key.startswith(ema.prefix)}
                found += [Part(entry.place, rest)] if any(map(is_array, rest.values())) else []
            elif not entry.is_named_ema:
                found.append(entry)
        return found + [module for entry in found for module in entry.modules() if not module.is_named_ema]

    def _usable(self) -> list[Part]:
        """List the parts that --ema-entry could name, except the main weights and anything named as raw weights."""
        main = self.entries[:1] if self.entries and not self.entries[0].is_named_ema else []
        # An optimizer has a dict for each parameter, and trying each in full would take long.
        endings = {ending for entry in self.entries for ending in _endings(entry)}
        parts = [*self.entries[len(main) :], *(part for part in self.others if endings & _endings(part))]
        parts += [module for entry in main for module in entry.modules() if _is_network(module)]
        usable = []
        for part in parts:
            with suppress(InputError):
                with suppress(AmbiguousError):
                    self.pair_for(part)
                usable.append(part)
        return [part for part in usable if not part.is_named_raw]

    def _none_found(self) -> InputError:
        for place, node in averages_in(self.checkpoint).items():
            if isinstance(node, list | tuple):
                return _nameless(name_of(place))
        names = some(entry.name if keys_of(entry.place) else "one state dict" for entry in self.entries) or RAW
        usable = self._usable()
        hint = f"if the average goes by another name, give {offer('--ema-entry', usable)}." if usable else LEAVE_OUT
        return NoMatchError(f"the checkpoint has no EMA weights, only {names}.", hint)


def _has_arrays(part: Part) -> bool:
    """Whether a part has a tensor with axes. An EMA's scalar counters alone are not averaged weights."""
    return any(map(is_array, part.state.values()))


def _endings(part: Part) -> set[str]:
    return {key.rpartition(".")[2] for key, item in part.state.items() if is_array(item)}


def _is_network(module: Part) -> bool:
    """Whether a module has sub-modules. Single layers are not suggested, since they often match by chance."""
    return any("." in key for key in module.state)


def _nameless(name: str) -> InputError:
    return InputError(
        f"{name} lists its tensors without names, so only the model's code knows which weight each is.",
        "save the EMA weights as a state dict, or match them in a step of your own.",
    )
