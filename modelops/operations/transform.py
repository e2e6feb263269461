"""`modelops transform`: apply steps to a checkpoint, prove what changed, and register or write the result."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelops.core.errors import InputError
from modelops.core.plan import Call
from modelops.core.requirements import Requirement
from modelops.pipeline.behaviour import Validation
from modelops.pipeline.output import Output, local_output
from modelops.pipeline.recipes import Recipe, read_recipe
from modelops.pipeline.request import Request, repack_of
from modelops.pipeline.resolve import RefLike
from modelops.pipeline.results import Result
from modelops.pipeline.sidecars import read_given
from modelops.pipeline.source import open_source
from modelops.pipeline.transform import run_request
from modelops.registry.store import Store


def transform(
    model: RefLike,
    *,
    to: str | None = None,
    apply: str | Sequence[str] = (),
    params: Mapping[str, Any] | None = None,
    recipe: str | os.PathLike[str] | None = None,
    sidecars: Iterable[str | os.PathLike[str]] = (),
    name: str | None = None,
    alias: str | None = None,
    file: str | None = None,
    output: str | os.PathLike[str] | None = None,
    output_format: str | None = None,
    max_shard_size: str | int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    force: bool = False,
    drop_unknown: bool = False,
    keep_classes: str | Iterable[str] = (),
    evaluate: str | os.PathLike[str] | None = None,
    eval_part: str | None = None,
    drift: bool = False,
    samples: int | None = None,
    require: str | Sequence[str] = (),
    tracking_uri: str | None = None,
) -> Result:
    """Convert `model` to the layout `to`, run the `recipe` and then the steps in `apply`, and register the result.

    With none of the three, it goes to its family's newest layout. `params` sets the steps' parameters, by
    `param` or `step.param`. The other arguments are the flags of `modelops transform`: `sidecars` is `--with`,
    `output_format` is `--as`, `keep_classes` is `--keep-class` and `evaluate` is `--eval`.
    """
    if output is None and overwrite:
        raise InputError("--overwrite is for what --output names.", "add --output PATH.")
    target = None if output is None else local_output(output)
    if output_format is None and target is not None and target.suffix.lower() == ".safetensors":
        output_format = "safetensors"
    if output is not None and (name is not None or alias is not None):
        raise InputError("--output writes a file instead of a version, so --name and --alias cannot go with it.")
    steps = Recipe() if recipe is None else read_recipe(recipe)
    if to is not None and steps.to is not None:
        raise InputError("both --to and the recipe say which layout to convert to.", "leave one of them out.")
    requirements = (*steps.requirements, *map(Requirement.parse, _several(require)))
    request = Request(
        recipe=replace(steps, to=steps.to if to is None else to, calls=(*steps.calls, *map(Call, _several(apply)))),
        settings=params or {},
        given=read_given(sidecars),
        name=name,
        alias=alias,
        output=None if target is None else Output(target, overwrite),
        repack=repack_of(output_format, max_shard_size),
        dry_run=dry_run,
        force=force,
        validation=Validation(None if evaluate is None else Path(evaluate), eval_part, drift, samples, requirements),
    )
    store = Store.at(tracking_uri)
    with open_source(store, model, file, drop_unknown, keep_classes, "use") as source:
        return run_request(store, source, request)


def _several(values: str | Sequence[str]) -> Sequence[str]:
    return [values] if isinstance(values, str) else values
