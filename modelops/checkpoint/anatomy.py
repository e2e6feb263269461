"""What a checkpoint holds, worked out from its structure alone. Steps, checks and writers all ask this one value."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from modelops.checkpoint.config import Configs
from modelops.checkpoint.network import LIVE_COPY, Copy, Network
from modelops.checkpoint.places import Place, children, containers, is_within, keys_of, opened, tensors_in
from modelops.checkpoint.training import FLAT_OPTIMIZER, Optimizer, is_training_state, optimizers_in
from modelops.checkpoint.tree import holds_tensor, key_text, leaves, path_of
from modelops.checkpoint.weights import (
    AVERAGE_WORDS,
    State,
    has_module_keys,
    is_array,
    is_by_name,
    is_modules_state,
    is_named_average,
    is_state,
    is_weight,
)
from modelops.tensors.scanning import distinct
from modelops.tensors.tensor import Tensor

_SETTINGS = ("hyper_parameters", "datamodule_hyper_parameters", "hparams")
"""Entries that hold hyperparameters. They are never state dicts, even with a tensor such as `pos_weight` in them."""


@dataclass(frozen=True, eq=False)
class Anatomy:
    """A checkpoint's networks, EMA copies, optimizers, other training state and configs.

    Each part is worked out when it is first asked for, and no tensor is read.
    """

    tree: Any = field(repr=False)
    entries: Sequence[str]
    """The top-level entries that the layout expects state dicts in, the main one first."""
    configs: Configs = field(repr=False)

    @cached_property
    def networks(self) -> dict[Place, Network]:
        """Every state dict outside the training state, EMA copies included, with the main one first."""
        return {place: Network(place, _own(state), configs=self.configs) for place, state in self.stored.items()}

    @cached_property
    def stored(self) -> dict[Place, State]:
        """The dict that holds each of the `networks`, with any training state or counters saved among its keys."""
        top, tree = opened(self.tree)
        if not self.entries and not is_state(tree):
            return {}
        named = self._named
        found = dict(_state_dicts(tree, top, any_in_lists=False)) or dict(_state_dicts(tree, top, any_in_lists=True))
        # When weights were found under a usual name, any other dict of tensors may just hold statistics or metrics.
        others = {
            place: state
            for place, state in found.items()
            if not named or (place != top and has_module_keys(state) and not any(is_within(place, n) for n in named))
        }
        ranks: dict[Place, int] = {(key,): rank for rank, key in enumerate(self.entries)}
        return dict(sorted((named | others).items(), key=lambda item: ranks.get(keys_of(item[0])[:1], len(ranks))))

    @property
    def has_main_entry(self) -> bool:
        """Whether one entry is the model. A pipeline's networks, or a GAN's under names of its own, rank alike."""
        return next(iter(self.stored), None) in self._named and not any(self.configs.entries.values())

    @cached_property
    def main(self) -> dict[Place, Network]:
        """The networks that are the model: those in the main entry, or else all but the EMA copies."""
        if self.has_main_entry:
            entry = keys_of(next(iter(self.networks)))[0]
            return {place: net for place, net in self.networks.items() if keys_of(place)[0] == entry}
        return {at: net for at, net in self.networks.items() if not (net.is_named_ema and self._is_copy(net))}

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The tensors of every network by path, or all tensors if there is no network."""
        found: dict[str, Tensor] = {}
        for place, network in self.networks.items():
            start = f"{path_of(*place)}/" if place else ""
            found |= {start + key_text(key): tensor for key, tensor in network.tensors.items()}
        return found or tensors_in(self.tree, ())

    @cached_property
    def parameters(self) -> int:
        """The number of values in the main networks. Tied weights count once, and an EMA among their keys does not."""
        tensors: list[Tensor] = []
        for network in self.main.values():
            prefixes = tuple(ema.prefix for ema in _ema_modules(network) if self._is_copy(ema))
            tensors += [tensor for key, tensor in network.tensors.items() if not key.startswith(prefixes)]
        return sum(tensor.numel for tensor in distinct(tensors or self.weights.values()))

    @cached_property
    def emas(self) -> list[Network]:
        """What is named as an EMA: state dicts anywhere, even in a callback, and top-level modules of the networks."""
        named = [net for net in (*self.networks.values(), *self.others.values()) if net.is_named_ema and net.arrays]
        return named + [module for network in self._plain for module in _ema_modules(network)]

    @cached_property
    def copies(self) -> list[Copy]:
        """Each EMA state dict or module, held against the network that it is most like. It may still not fit that."""
        emas = [ema for ema in self.emas if ema.place in self.networks or ema.place in self.strays]
        return list(map(self._copy, emas)) if self._plain else []

    @cached_property
    def followers(self) -> list[Copy]:
        """Each copy that has to keep a network's keys and shapes, such as an average, wherever it is kept."""
        networks = list(self.networks.values())
        copies = [network for network in networks if _may_be_copy(network, networks[0])]
        leaders = [network for network in networks if network not in copies]
        copies += [net for place, net in self.others.items() if place in self.loose_averages]
        found = []
        for copy in copies:
            live = [module for module in copy.modules if module.prefix == LIVE_COPY]
            found += _followers([copy, *live], leaders) or _followers(copy.modules, leaders)
        for network in leaders:
            found += [pair for ema in _ema_modules(network) for pair in _followers([ema], [network.without(ema)])]
        return found

    @cached_property
    def leaders(self) -> dict[Place, Network]:
        """The networks that are not among the `followers`."""
        following = {pair.ema.place for pair in self.followers if pair.ema.place != pair.plain.place}
        return {place: network for place, network in self.networks.items() if place not in following}

    @cached_property
    def listed_averages(self) -> dict[Place, Sequence[Tensor]]:
        """The averages that list their tensors without names."""
        lists = {place: node for place, node in self.loose_averages.items() if isinstance(node, list | tuple)}
        return {place: node for place, node in lists.items() if all(isinstance(item, Tensor) for item in node)}

    def originals_of(self, ema: Network) -> list[Network]:
        """What `ema` could be the average of: each plain network and each of its modules, without `ema` itself."""
        found = []
        for network in self.networks.values():
            if network.place == ema.place:
                found += [rest] if (rest := network.without(ema)).arrays else []
            elif not network.is_named_ema:
                found.append(network)
        return found + [module for network in found for module in network.modules if not module.is_named_ema]

    @cached_property
    def others(self) -> dict[Place, Network]:
        """Every other dict that has tensors under names, wherever it is and whatever it is for."""
        return {
            place: Network(place, node)
            for place, node in self._containers
            if place not in self.stored and is_by_name(node) and any(map(is_weight, node.values()))
        }

    @cached_property
    def strays(self) -> dict[Place, State]:
        """The `others` that look like state dicts, which are in a callback, an optimizer or an object."""
        # A callback's best scores are single numbers under file names, which have dots too.
        return {place: net.state for place, net in self.others.items() if is_modules_state(net.state) and net.arrays}

    @cached_property
    def loose_averages(self) -> dict[Place, Any]:
        """What may be averaged weights outside the networks: `strays`, and tensors under a name such as `ema`."""
        found = dict[Place, Any](self.strays)
        for place, node in self._containers:
            if place in self.stored or place in found:
                continue
            arrays = {inner: value for _, inner, value in children(node, place) if is_array(value)}
            if arrays and is_named_average(*place):
                found[place] = node
            else:
                found |= {at: array for at, array in arrays.items() if is_named_average(at[-1])}
        return found

    @cached_property
    def optimizers(self) -> list[Optimizer]:
        top, tree = opened(self.tree)
        firsts = [(*place, keys[0]) for place, keys in self.flat_optimizers.items()]
        return [*optimizers_in(tree, top), *(Optimizer(first, first, None) for first in firsts)]

    @cached_property
    def flat_optimizers(self) -> dict[Place, list[str]]:
        """The keys of optimizer state that is saved among a network's own, by the place of that network."""
        found = {place: list(filter(FLAT_OPTIMIZER.match, state)) for place, state in self.stored.items()}
        return {place: keys for place, keys in found.items() if keys}

    @cached_property
    def training_state(self) -> dict[Place, Any]:
        """The top-level entries that only training needs. In a bare state dict, a value so named may be a buffer."""
        top, tree = opened(self.tree)
        is_bare = top in self.stored
        return {
            place: value
            for key, place, value in (children(tree, top) if isinstance(tree, Mapping) else ())
            if (isinstance(value, dict | list | tuple) or not is_bare) and is_training_state(key, value)
        }

    @cached_property
    def outside_training_state(self) -> dict[str, Tensor]:
        """Each tensor, by path, that no optimizer, schedule or the like holds."""
        return dict(_outside_training_state(*opened(self.tree)))

    @cached_property
    def _named(self) -> dict[Place, State]:
        """The state dicts in the `entries`, or in lists there."""
        top, tree = opened(self.tree)
        found: dict[Place, State] = {}
        for key in self.entries if isinstance(tree, Mapping) else ():
            place, value = opened(tree.get(key), (*top, key))
            if is_state(value):
                found[place] = value
            elif isinstance(value, list | tuple):
                found.update(_state_dicts(value, place, any_in_lists=True))
        # If the checkpoint is itself a state dict with an averaged copy under one key, the copy is not the main model.
        return {} if found and all(is_named_average(*place) for place in found) and is_modules_state(tree) else found

    @cached_property
    def _plain(self) -> list[Network]:
        return [network for network in self.networks.values() if not network.is_named_ema]

    @cached_property
    def _containers(self) -> list[tuple[Place, Any]]:
        return list(containers(self.tree))

    def _is_copy(self, ema: Network) -> bool:
        return self._copy(ema).shares_most_keys

    def _copy(self, ema: Network) -> Copy:
        copies = [Copy(plain, ema) for plain in self.originals_of(ema) or [Network(ema.place, {})]]
        most = max(len(copy.keys) for copy in copies)
        return min((copy for copy in copies if len(copy.keys) == most), key=lambda copy: len(copy.misshapen))


def _may_be_copy(network: Network, first: Network) -> bool:
    if is_named_average(*network.place) and not network.is_named_raw:
        return True
    is_wrapped = next(iter(network.arrays), "").startswith("module.") and network.arrays[0] not in first.state
    is_wrapped = is_wrapped and len(network.twins_in(first)) == len(first.tensors)
    return "n_averaged" in network.state or (network is not first and (network.is_named_raw or is_wrapped))


def _followers(copies: Sequence[Network], leaders: Sequence[Network]) -> list[Copy]:
    """Pair each copy with the network or module that it fits best, if any. Between equals, a namesake wins."""

    def merit(pair: Copy) -> tuple[int, bool]:
        return len(pair.keys), pair.plain.words == [word for word in pair.ema.words if word not in AVERAGE_WORDS]

    parts = [*leaders, *(module for leader in leaders for module in leader.modules if not module.is_named_ema)]
    found = []
    for copy in copies:
        pairs = (Copy(part, copy) for part in parts)
        if fitting := [pair for pair in pairs if pair.shares_most_keys and not pair.misshapen]:
            found.append(max(fitting, key=merit))
    return found


def _ema_modules(network: Network) -> list[Network]:
    if network.is_named_ema or "ema" not in "".join(network.state).lower():
        return []
    return [module for module in network.modules if module.is_named_ema]


def _own(state: State) -> State:
    """The entries of a state dict that belong to its network. It is the same dict if they all do."""
    beside = {
        key
        for key, value in state.items()
        if FLAT_OPTIMIZER.match(key) or not ("." in key or is_weight(value) or _is_module_value(key, value))
    }
    return {key: value for key, value in state.items() if key not in beside} if beside else state


def _is_module_value(key: str, value: Any) -> bool:
    """Whether a value that is not a tensor belongs to the network, unlike a counter, training state or an average."""
    if key in ("_extra_state", "_packed_params"):
        return True
    if is_training_state(key, value) or (isinstance(opened(value)[1], dict) and is_named_average(key)):
        return False
    return any(is_array(leaf) if isinstance(leaf, Tensor) else is_weight(leaf) for _, leaf in leaves(value))


def _state_dicts(node: Any, place: Place, *, any_in_lists: bool) -> Iterator[tuple[Place, State]]:
    is_settings = any(key in _SETTINGS for key in keys_of(place)[-1:])
    # A module's extra state is a dict within its state dict, and must not be taken for the weights.
    if not is_settings and is_modules_state(node):
        yield place, node
        return
    inner = [
        found
        for key, within, value in children(node, place)
        if not isinstance(value, Tensor) and holds_tensor(value) and not is_training_state(key, value)
        for found in _state_dicts(value, within, any_in_lists=any_in_lists)
    ]
    if not isinstance(node, Mapping):
        # A list of dicts of tensors is just as likely to be a history of metrics as a list of networks.
        yield from (found for found in inner if any_in_lists or has_module_keys(found[1]))
    elif inner or is_settings or not is_by_name(node):
        yield from inner
    elif any(isinstance(value, Tensor) and not is_training_state(key, value) for key, value in node.items()):
        yield place, node


def _outside_training_state(place: Place, node: Any) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(node, Mapping | list | tuple):
        yield from tensors_in(node, place).items()
    for key, inner, value in children(node, place):
        if holds_tensor(value) and not is_training_state(key, value):
            yield from _outside_training_state(inner, value)
