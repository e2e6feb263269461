"""Putting an adapter's changes into one state dict, as PEFT does to the loaded model."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from modelops.base.text import some
from modelops.checkpoint.config import Config
from modelops.checkpoint.findings import Check, Finding, Note
from modelops.checkpoint.library import EXTRA
from modelops.checkpoint.ties import find_vocabulary, is_in_a_stack, tied_groups, unknown_ties
from modelops.general_steps.lora.adapter import CONFIG, Adapter, Layer, Rows
from modelops.general_steps.lora.arithmetic import Merged, with_bias, with_rows
from modelops.general_steps.lora.orientation import is_transposed, orientations
from modelops.general_steps.lora.parameters import MergeAdapter
from modelops.general_steps.lora.placement import Placement
from modelops.tensors.dtypes import FLOATS
from modelops.tensors.tensor import Tensor

T = TypeVar("T")


@dataclass(eq=False)
class _Parameter:
    """One weight of the loaded model. Tied names hold the same one, so a change through any is a change to all."""

    tensor: Tensor


class Merge:
    """One attempt to merge an adapter at one placement. It reads tensors only to tell whether tied names are equal.

    Attributes:
        problems: Every reason why the adapter does not fit. If there are any, the other attributes are not valid.
        before: The base's tensors.
        merged: The weights that got a low-rank change.
        replaced: The keys that got the adapter's values, wholly or in some rows.
        reach: The names that the adapter has, with those that are tied to them or follow their size.
        is_untied: Whether names that transformers would tie now hold different weights.
    """

    def __init__(self, adapter: Adapter, placement: Placement, config: Config, params: MergeAdapter) -> None:
        self._transposed = params.transposed
        self.placement, self.problems = placement, list(adapter.problems)
        self.findings: list[Finding] = []
        self.merged: list[Merged] = []
        self.replaced: set[str] = set()
        self.before = {key: item for key, item in placement.state.items() if isinstance(item, Tensor)}
        self._settings = adapter.settings

        self._named = list(map(placement.key_for, adapter.names))
        self.vocabulary = find_vocabulary(self.before, config, self._named).with_ties(params.tied)
        is_about_tokens = any(key in self.vocabulary.names for key in self._named)
        wanted = {*self._named, *(self.vocabulary.names if is_about_tokens else ())}
        self._groups = tied_groups(self.before, config, self.vocabulary, wanted)
        self._groups += self._other_groups(params.tied)
        self._model = {key: _Parameter(tensor) for key, tensor in self.before.items()}
        for group in self._groups:
            self._model |= dict.fromkeys(group, self._model[group[0]])

        layers, copies = self._keyed(adapter.layers), self._keyed(adapter.copies)
        biases = [key.removesuffix("weight") + "bias" for key, layer in layers.items() if layer.bias is not None]
        self.reach = wanted.union(biases, *self._groups)
        self.problems += [
            f"{key} would be untied, but modelops cannot tell which of the base's tensors are tied to it."
            for key in unknown_ties(self.before, config, self.vocabulary)
            if key in copies
        ]
        self._replace(self._keyed(adapter.originals), copies)
        self._set_rows(self._keyed(adapter.rows))
        if not self._settings.ensure_weight_tying:
            self._part_tied(layers, untie=params.untie)
        self._merge_layers(layers, config)
        self.is_untied = any(
            len({self._model[key] for key in group}) > 1 and group[0] in self.vocabulary.names for group in self._groups
        )

    def tensors(self) -> dict[str, Tensor]:
        """Return the merged tensors by key. A tied name that the base omits stays omitted, unless it became untied."""
        same = {key for group in self._groups for key in group if self._model[key] is self._model[group[0]]}
        omitted = set() if self.is_untied else same - self.before.keys()
        found = {}
        for key, parameter in self._model.items():
            if (old := self.before.get(key)) is None:
                found[key] = parameter.tensor
            else:
                origins = tuple(dict.fromkeys((*old.origins, *parameter.tensor.origins)))
                found[key] = replace(parameter.tensor, form=old.form, origins=origins)
        return {key: tensor for key, tensor in found.items() if key not in omitted}

    def _other_groups(self, tied: Mapping[str, str]) -> Iterator[list[str]]:
        """The class's ties that the usual names do not show. The loader leaves stored values that differ untied."""
        known = {key for group in self._groups for key in group}.union(filter(None, [self.vocabulary.head]))
        for source in dict.fromkeys(tied.values()):
            names = [source, *(key for key in tied if tied[key] == source)]
            if known.isdisjoint(names) and (stored := [key for key in names if key in self.before]):
                first = self.before[stored[0]]
                yield [stored[0], *(key for key in names if key != stored[0] and self._repeats(key, first))]

    def _repeats(self, key: str, tensor: Tensor) -> bool:
        return key not in self.before or self.before[key].equals(tensor)

    def _keyed(self, changes: Mapping[str, T]) -> dict[str, T]:
        """Key `changes` by the base's names. The embedding's change comes before a tied head's, as in PEFT."""
        keys = {name: self.placement.key_for(name) for name in changes}
        repeated = [key for key, count in Counter(keys.values()).items() if count > 1]
        self.problems += [f"{key} is the target of several of the adapter's modules." for key in repeated]
        order = sorted(changes, key=lambda name: keys[name] not in self.vocabulary.embeddings)
        return {keys[name]: changes[name] for name in order}

    def _find(self, key: str) -> _Parameter | None:
        """Return the floating-point weight named `key`, or record a problem and return None."""
        if (parameter := self._model.get(key)) is None:
            is_there = key in self.placement.state
            self.problems.append(f"{key} is {'quantised or sparse' if is_there else 'not'} in the base.")
        elif parameter.tensor.dtype.name not in FLOATS:
            self.problems.append(f"{key} is {parameter.tensor.dtype} in the base, so it is quantised.")
        else:
            return parameter
        return None

    def _replace(self, originals: Mapping[str, Tensor], copies: Mapping[str, Tensor]) -> None:
        if self._settings.ensure_weight_tying:
            tied = {key: tensor for key, tensor in copies.items() if any(key in group for group in self._groups)}
            originals, copies = {**originals, **tied}, {key: copies[key] for key in copies if key not in tied}
        loaded: dict[_Parameter, Tensor] = {}
        for key, tensor in originals.items():
            parameter = self._model.get(key)
            if key in copies and not any(key in group for group in self._groups):
                continue  # PEFT also saved the original module, which the trained copy replaces
            if parameter is None:
                self._find(key)
            elif loaded.setdefault(parameter, tensor).equals(tensor):
                parameter.tensor = self._fitted(key, tensor, may_resize=key in self.vocabulary.names)
            else:
                self._model[key] = _Parameter(self._fitted(key, tensor, may_resize=key in self.vocabulary.names))
        for key, tensor in copies.items():
            if key in self._model or self._may_be_new(key):
                self._model[key] = _Parameter(self._fitted(key, tensor, may_resize=not is_in_a_stack(key)))
            else:
                self._find(key)

    def _may_be_new(self, key: str) -> bool:
        """Whether `key` may be added to the base, as a head for a new task may.

        A module that the base has under another name must not be mistaken for a new one.
        """
        if is_in_a_stack(key) and key.partition(".")[0] in {name.partition(".")[0] for name in self.before}:
            return False
        starts = [key.rfind(f"{name}.") for name in self._settings.saved_modules if f"{name}." in key]
        tail = key[key.rfind(".", 0, min(starts, default=0)) + 1 :]
        return not any(f".{name}".endswith(f".{tail}") for name in self.placement.state)

    def _fitted(self, key: str, tensor: Tensor, *, may_resize: bool) -> Tensor:
        """Check the adapter's value for `key` against the base, and cast it to the base's dtype for that key.

        A new key gets the base's most common float dtype.
        """
        self.replaced.add(key)
        if key in self._model:
            old = self._model[key].tensor
            dtype, first = old.dtype.name, 1 if may_resize and old.shape and tensor.shape else 0
            is_alike = dtype == tensor.dtype.name or {dtype, tensor.dtype.name} <= set(FLOATS)
            if old.shape[first:] != tensor.shape[first:] or not is_alike:
                self.problems.append(f"{key} is {tensor!r} in the adapter, but {old!r} in the base.")
                return old
        else:
            types = Counter(item.dtype.name for item in self.before.values() if item.dtype.name in FLOATS)
            dtype = types.most_common(1)[0][0] if types and tensor.dtype.name in FLOATS else tensor.dtype.name
        return tensor if dtype == tensor.dtype.name else tensor.map_elements(lambda values: values, dtype)

    def _set_rows(self, changes: Mapping[str, Rows]) -> None:
        done: dict[_Parameter, Tensor] = {}
        for key, rows in changes.items():
            if (parameter := self._find(key)) is None:
                continue
            weight, indices = parameter.tensor, rows.indices
            if indices is None:
                if not (parameter in done and done[parameter].equals(rows.values)):
                    self.problems.append(f"{key} has trained rows, but {CONFIG} does not say which they are.")
            elif len(weight.shape) != 2 or rows.values.shape != (len(indices), weight.shape[1]):
                self.problems.append(f"{key} is {weight!r}, so {rows.values!r} cannot be {len(indices)} of its rows.")
            elif max(indices) >= weight.shape[0]:
                self.problems.append(f"{key} has {weight.shape[0]} rows, but the adapter trained row {max(indices)}.")
            else:
                parameter.tensor, done[parameter] = with_rows(weight, indices, rows.values), rows.values
                self.replaced.add(key)

    def _part_tied(self, layers: Mapping[str, Layer], *, untie: bool) -> None:
        """In training, factors act only through the name that they have. Merged, they would act through all."""
        problems = []
        for group in self._groups:
            for key in (key for key in group if key in layers):
                others = [name for name in group if name != key and self._model[name] is self._model[key]]
                if others and untie:
                    self._model[key] = _Parameter(self._model[key].tensor)
                elif others:
                    problems.append(f"the change to {key} would reach {some(others)} too, unlike in training")
        if problems:
            hint = "For the trained model's outputs, add --untie. Accepting this gives what PEFT's merge gives."
            self.findings.append(Check.of("the factors change only their own weights", problems, id="ties", hint=hint))

    def _merge_layers(self, layers: Mapping[str, Layer], config: Config) -> None:
        found = {key: parameter for key in layers if (parameter := self._find(key))}
        fitting = {key: orientations(layers[key], parameter.tensor) for key, parameter in found.items()}
        linear = {key: fitting[key] for key in found if not layers[key].is_embedding and len(layers[key].up.shape) == 2}
        done: dict[_Parameter, Layer] = {}
        doubtful = []
        for key, parameter in found.items():
            layer, weight, flag = layers[key], parameter.tensor, self._settings.fan_in_fan_out
            transposed = is_transposed(key, linear, config, flag) if key in linear else layer.is_embedding
            if len(linear.get(key, ())) > 1 and self._transposed is not None:
                transposed = any(re.search(pattern, key) for pattern in self._transposed)
            elif transposed is None:
                doubtful.append(f"{key} is square, and may or may not be stored transposed")
                transposed = flag
            if not fitting[key]:
                self.problems.append(
                    f"{key} is {weight!r}, which the factors {layer.up!r} and {layer.down!r} do not fit."
                )
            elif layer.magnitude is not None and layer.magnitude.numel != layer.up.shape[0]:
                self.problems.append(f"{key} has {layer.up.shape[0]} outputs, but the magnitude {layer.magnitude!r}.")
            elif parameter in done and self._settings.ensure_weight_tying:
                self._skip_tied(key, layer, done[parameter])
            else:
                # PEFT rounds twice in embeddings and in torch's MultiheadAttention, and once in all other layers.
                twin = key.removesuffix("out_proj.weight").removesuffix("in_proj_weight") + "in_proj_weight"
                is_attention = twin in layers
                is_rounded = (layer.is_embedding or is_attention) and layer.magnitude is None
                self.merged.append(merged := Merged(weight, layer, is_transposed=transposed, rounds_change=is_rounded))
                parameter.tensor, done[parameter] = merged.tensor, layer
                self._add_bias(key.removesuffix("weight") + "bias", layer)
        if doubtful:
            hint = (
                f"PEFT saves one fan_in_fan_out for all layers. Let transformers say ({EXTRA}, and the base's "
                "config.json), or name the transposed ones with --transposed PATTERN, or none with --transposed '[]'."
            )
            self.findings.append(Check.of("each weight's orientation is known", doubtful, id="load", hint=hint))

    def _skip_tied(self, key: str, layer: Layer, first: Layer) -> None:
        """Check that a tied head's factors are the embedding's, transposed, as `ensure_weight_tying` makes them.

        The two are then one change, which is not added again.
        """
        pairs = ((layer.down, first.up), (layer.up, first.down))
        is_same = layer.scale == first.scale and all(np.array_equal(a.numpy(), b.numpy().T) for a, b in pairs)
        if is_same and layer.magnitude is None:
            self.findings.append(Note(f"{key} shares its weight and its change with the embedding: it was added once."))
        else:
            self.problems.append(f"{key} is tied by ensure_weight_tying, but its change is not the embedding's.")

    def _add_bias(self, key: str, layer: Layer) -> None:
        if layer.bias is None or (parameter := self._find(key)) is None:
            return
        if parameter.tensor.shape == layer.bias.shape:
            parameter.tensor = with_bias(parameter.tensor, layer.bias, layer.scale)
        else:
            self.problems.append(f"{key} is {parameter.tensor!r}, but the adapter adds {layer.bias!r} to it.")
