"""`modelops transform`: apply steps to a checkpoint, prove what changed, and register or write the result."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelops.base.arguments import checked_arguments
from modelops.base.forms import several
from modelops.engine.parent_parameters import as_text
from modelops.engine.step import Step
from modelops.jobs.check.own_metrics import EvalFunction
from modelops.jobs.plugins.own_steps import PluginLike, has_code
from modelops.jobs.plugins.working_folder import anchored
from modelops.jobs.results import Result
from modelops.jobs.source.other_parents import read_fit
from modelops.jobs.source.resolve import RefLike
from modelops.jobs.source.source import open_source
from modelops.jobs.spec import CallSpec, names_a_function
from modelops.jobs.transform import run_transform
from modelops.registry.client.store import Store


@checked_arguments
def transform(
    model: RefLike,
    *,
    to: str | None = None,
    layout: str | None = None,
    apply: str | Step | Sequence[str | Step] = (),
    params: Mapping[str, Any] | None = None,
    recipe: str | os.PathLike[str] | None = None,
    reverse: bool = False,
    plugins: PluginLike | Iterable[PluginLike] = (),
    into: RefLike | None = None,
    fits: RefLike | None = None,
    baseline: RefLike | None = None,
    sidecars: Iterable[str | os.PathLike[str]] = (),
    name: str | None = None,
    alias: str | None = None,
    tags: Mapping[str, str] | None = None,
    file: str | None = None,
    output: str | os.PathLike[str] | None = None,
    output_format: str | None = None,
    max_shard_size: str | int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    force: bool = False,
    drop_unknown: bool = False,
    keep_classes: str | Iterable[str] = (),
    evaluate: str | os.PathLike[str] | EvalFunction | None = None,
    eval_part: str | None = None,
    drift: bool = False,
    samples: int | None = None,
    require: str | Sequence[str] = (),
    accept: str | Sequence[str] = (),
    tracking_uri: str | None = None,
) -> Result:
    """Convert `model` to the layout `to`, run the `recipe` and then the steps in `apply`, and register the result.

    If none of `to`, `recipe` and `apply` is given, the model is converted to its family's newest layout.

    Args:
        model: The checkpoint to start from (the base), such as `jasper@v1`, a path or an S3 URI.
        to: The layout to convert to, such as `v2`.
        layout: The source's layout, such as `v2`, if its keys fit several of a family's.
        apply: Steps, by name or as objects made with `modelops.step`.
        params: The steps' parameters, keyed by `param` or `step.param`.
        recipe: A YAML file of steps and gates.
        reverse: Undo the steps of `recipe` and `apply`, last to first. Each must have a reverse.
        plugins: Python files whose steps this call may use, and YAML files that declare families.
        into: A model folder or MLflow model. The result is a copy of it that holds the transformed main weights.
        fits: A checkpoint whose keys and shapes the result's main weights must have.
        baseline: A model to evaluate too, such as `net@champion`, for gates such as `accuracy>=baseline.accuracy`.
        sidecars: Small files to store with the result, such as a config.
        name: The model to register the result under. By default, the base's.
        alias: An alias to move to the result once it has passed its checks.
        tags: Tags for the version. A new one is created with them.
        file: Which checkpoint to read, if `model` holds several.
        output: A local file or folder to write instead of a version.
        output_format: The file format to write, such as `safetensors`.
        max_shard_size: The largest shard of a model folder, in bytes or as text such as `2GB`.
        overwrite: Replace what is at `output`.
        dry_run: Plan and check the structure, and write nothing.
        force: Make a new version even if this job has made one before, and merge an adapter that the base has already.
        drop_unknown: Leave out values of classes that modelops does not know.
        keep_classes: Glob patterns for such classes to carry through instead.
        evaluate: A family's manifest of data, or a function as an object or as `FILE.py:FUNCTION`. The function gets
            the path of a copy of the result, and then of the base, and returns a dict of numbers and arrays.
        eval_part: Which weights to run for a manifest or for `drift`, such as `ema`.
        drift: Measure how far the outputs move from the base's.
        samples: How many images to render from a generator.
        require: Gates, such as `wer<=0.05` or `accuracy>=parent.accuracy-0.01`.
        accept: Checks that may fail, by the ids that their refusals give.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: An argument is invalid, or a source cannot be read.
        CheckError: A check or a gate failed, so nothing was made.
        StoreError: The registry or the storage failed.
    """
    arguments = dict(locals())
    arguments["steps"] = [item.name if isinstance(item, Step) else item for item in several(apply)]
    arguments["plugins"] = [*several(plugins), *(item for item in several(apply) if isinstance(item, Step))]
    with anchored(runs_own_code=has_code(arguments["plugins"]) or names_a_function(evaluate)) as here:
        store = Store.at(tracking_uri, here.folder)
        spec = CallSpec.of(arguments | {"into": into and here.ref(into)}, here)
        fit = None if fits is None else read_fit(store, here.ref(fits))
        with open_source(store, here.ref(model), spec.file, spec.drop_unknown, spec.keep_classes, "use") as source:
            result = run_transform(store, source, spec, lambda ref: (store, as_text(here.ref(ref))), fit)
    return replace(
        result, source=here.as_typed(result.source), output=result.output and Path(here.as_typed(result.output))
    )
