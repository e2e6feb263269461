"""The step that takes weights from another checkpoint."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from modelops.base.errors import InputError
from modelops.base.text import counted, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Headline
from modelops.checkpoint.network import Network
from modelops.checkpoint.places import Place, keys_of, pattern_for
from modelops.engine.parent_parameters import Parent
from modelops.engine.step import Effects, Params, step
from modelops.general_steps.following import Change, followed, plain_networks, with_following
from modelops.general_steps.patterns import compiled, matches_nothing, require_matches, search, texts
from modelops.general_steps.rename import parse_rule
from modelops.tensors.data import Data
from modelops.tensors.tensor import Tensor


def _takes(value: object) -> list[str]:
    for text in texts(value):
        parse_rule(text) if "->" in text else compiled(text)
    return list(texts(value))


class Graft(Params):
    donor: Parent = Field(description="The checkpoint to take weights from.")
    take: Annotated[tuple[str, ...], BeforeValidator(_takes)] = Field(
        min_length=1, description="'PATTERN', or 'PATTERN -> REPLACEMENT' to rename the weights. Repeatable."
    )


def _effects(checkpoint: Checkpoint, params: Graft) -> Effects:
    paths = tuple(pattern_for((*place, key)) for place, taken in _taken(checkpoint, params).items() for key in taken)
    return with_following(checkpoint, Effects(changes=paths, adds=paths))


@step("graft", revision=1, effects=_effects)
def graft(checkpoint: Checkpoint, params: Graft) -> Checkpoint:
    """Take the donor's weights whose keys contain a match, in place of the base's or as new ones.

    An EMA copy gets the same values, and an optimizer forgets what it knew of those weights.
    """
    networks, taken = plain_networks(checkpoint), _taken(checkpoint, params)
    changes = {place: _change(networks[place], tensors) for place, tensors in taken.items()}
    untied = [problem for place, tensors in taken.items() for problem in _untied(networks[place], tensors)]
    hint = "Take both, or untie them first, as with --apply edit-config --fields tie_word_embeddings=false."
    checks = [Check.of("tied weights are replaced together", untied, id="ties", hint=hint)] if untied else []
    headline = Headline(f"Took {counted(sum(map(len, taken.values())), 'weight')} from {params.donor}")
    return followed(checkpoint, changes).with_findings(headline, *checks)


def _taken(checkpoint: Checkpoint, params: Graft) -> dict[Place, dict[str, Tensor]]:
    """The donor's weights that go into each of the base's networks, under their new keys."""
    donors, taken, problems = params.donor.checkpoint.anatomy.main.values(), dict[Place, dict[str, Tensor]](), []
    for text in params.take:
        pattern, replacement = parse_rule(text) if "->" in text else (re.compile(text), r"\g<0>")
        matches = [
            (net, key, found) for net in donors for key in net.tensors if (found := search(pattern, net.name, key))
        ]
        if not matches:
            problems.append(matches_nothing("--take", pattern.pattern, (key for net in donors for key in net.tensors)))
        for donor, key, found in matches:
            name = pattern.sub(replacement, found.string).removeprefix(f"{donor.name}/")
            place = _home(checkpoint, donor, len(donors) > 1)
            if not name or taken.setdefault(place, {}).setdefault(name, donor.tensors[key]) is not donor.tensors[key]:
                problems.append(InputError(f"--take '{text}' gives {key} the name '{name}', which is empty or taken."))
    require_matches("the donor's weights cannot be taken", problems, has_any=bool(taken))
    return taken


def _home(checkpoint: Checkpoint, donor: Network, is_one_of_several: bool) -> Place:
    """The base's network that takes a donor's weights: its only main one, or else the one of the same name."""
    main = checkpoint.anatomy.main
    namesakes = [place for place in plain_networks(checkpoint) if keys_of(place) == keys_of(donor.place)]
    if namesakes and (is_one_of_several or len(main) > 1):
        return namesakes[0]
    if len(main) > 1:
        names = some(network.name for network in main.values())
        raise InputError(f"the donor's {donor.name} could go into any of {names}.", "give it one of those names.")
    return next(iter(main))


def _change(network: Network, taken: Mapping[str, Tensor]) -> Change:
    state = dict(network.state)
    last = {key.rpartition(".")[0]: position for position, key in enumerate(state)}
    order = {key: position for position, key in enumerate(state)}
    for key, tensor in taken.items():
        old = network.tensors.get(key)
        state[key] = tensor if old is None else replace(tensor, form=old.form)
        # A new key joins its module, or goes last.
        order.setdefault(key, last.get(key.rpartition(".")[0], len(network.state)))
    state = {key: state[key] for key in sorted(state, key=order.__getitem__)}
    return Change(_tied_as_before(network, state), {key: () if key in taken else (key,) for key in state})


def _tied_as_before(network: Network, state: Mapping[str, Any]) -> dict[str, Any]:
    """Give replaced weights the base's ties and not the donor's, since the base's code has a parameter for each."""
    result, firsts, used = dict(state), dict[Data, Tensor](), set[Data]()
    for key, old in network.tensors.items():
        new = state[key]
        if old.data in firsts and new.equals(firsts[old.data]):
            new = replace(new, data=firsts[old.data].data)
        elif new.data in used and new is not old:
            new = replace(new, data=new.data.copy())
        result[key] = new
        firsts.setdefault(old.data, new)
        used.add(new.data)
    return result


def _untied(network: Network, taken: Mapping[str, Tensor]) -> Iterator[str]:
    for group in network.ties(taken):
        values = [
            taken.get(name) or network.tensors[name] for name in group if name in taken or name in network.tensors
        ]
        if not all(tensor.equals(values[0]) for tensor in values):
            yield f"{some(group)} are one weight once loaded, and would differ"
