"""Finding a checkpoint's averaged (EMA) weights among all that it holds."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from modelops.base.errors import InputError, NoMatchError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.network import Copy, Network
from modelops.checkpoint.places import containers, is_within, keys_of, name_of, spellings
from modelops.checkpoint.weights import is_array
from modelops.general_steps.ema.matching import AmbiguousError, best_pair, offer, paired
from modelops.general_steps.ema.swapped import LEAVE_OUT, find_swap
from modelops.general_steps.reach import require_networks

RAW = "raw_state_dict"


def find_pair(checkpoint: Checkpoint, ema_entry: str | None, plain_entry: str | None) -> tuple[Copy, list[str]]:
    """Return the EMA weights paired with the weights that they replace, and the names of averages that fit nothing.

    Raises:
        InputError: There is no such pair, there are several, or the average is in place already.
    """
    networks, anatomy = require_networks(checkpoint), checkpoint.anatomy
    swap = find_swap(checkpoint, anatomy.stored)
    if swap and ema_entry is None:
        raise swap.refusal
    # The raw weights that a trainer or --keep-original has put aside are neither an average nor the model.
    aside = {(key,) for key in (RAW, *(swap.entries[1:] if swap else ()))}
    entries, others = (
        [network for place, network in found.items() if keys_of(place) not in aside]
        for found in (networks, anatomy.others)
    )
    search = _Search(checkpoint, entries, others, plain_entry)
    if ema_entry is None:
        return search.by_name()
    if swap and ema_entry.strip().strip("/").partition("/")[0] in swap.entries:
        raise swap.refusal
    return search.pair_for(search.at(ema_entry)), []


@dataclass(frozen=True)
class _Search:
    checkpoint: Checkpoint
    entries: Sequence[Network]
    """The model's state dicts. Only these can be replaced."""
    others: Sequence[Network]
    """Every other dict of tensors, such as one in a callback."""
    plain_entry: str | None

    def by_name(self) -> tuple[Copy, list[str]]:
        """Try every entry that is named like an EMA. Exactly one must fit the weights."""
        named = self._not_aside(self.checkpoint.anatomy.emas)
        if not named:
            raise self._none_found()
        fitting: dict[Network, Copy | AmbiguousError] = {}
        unfit: dict[Network, InputError] = {}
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

    def at(self, path: str) -> Network:
        parts = [*self.entries, *self.others]
        parts += [module for part in parts for module in part.modules]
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

    def pair_for(self, ema: Network) -> Copy:
        candidates = self._not_aside(self.checkpoint.anatomy.originals_of(ema))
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

    def _not_aside(self, parts: Sequence[Network]) -> list[Network]:
        places = {part.place for part in (*self.entries, *self.others)}
        return [part for part in parts if part.place in places]

    def _usable(self) -> list[Network]:
        """List the parts that --ema-entry could name, except the main weights and anything named as raw weights."""
        main = self.entries[:1] if self.entries and not self.entries[0].is_named_ema else []
        # An optimizer has a dict for each parameter, and trying each in full would take long.
        endings = {ending for entry in self.entries for ending in _endings(entry)}
        parts = [*self.entries[len(main) :], *(part for part in self.others if endings & _endings(part))]
        parts += [module for entry in main for module in entry.modules if _is_network(module)]
        usable = []
        for part in parts:
            with suppress(InputError):
                with suppress(AmbiguousError):
                    self.pair_for(part)
                usable.append(part)
        return [part for part in usable if not part.is_named_raw]

    def _none_found(self) -> InputError:
        for place, node in self.checkpoint.anatomy.loose_averages.items():
            if isinstance(node, list | tuple):
                return _nameless(name_of(place))
        names = some(entry.name if keys_of(entry.place) else "one state dict" for entry in self.entries) or RAW
        usable = self._usable()
        hint = f"if the average goes by another name, give {offer('--ema-entry', usable)}." if usable else LEAVE_OUT
        return NoMatchError(f"the checkpoint has no EMA weights, only {names}.", hint)


def _endings(part: Network) -> set[str]:
    return {key.rpartition(".")[2] for key, item in part.state.items() if is_array(item)}


def _is_network(module: Network) -> bool:
    """Whether a module has sub-modules. Single layers are not suggested, since they often match by chance."""
    return any("." in key for key in module.state)


def _nameless(name: str) -> InputError:
    return InputError(
        f"{name} lists its tensors without names, so only the model's code knows which weight each is.",
        "save the EMA weights as a state dict, or match them in a step of your own.",
    )
