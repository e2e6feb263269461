"""`modelops verify`: whether a version's stored bytes are still what was recorded, and can be derived again."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

from modelops.base.arguments import checked_arguments
from modelops.base.errors import CheckError, InputError, MissingError
from modelops.checkpoint.findings import Check
from modelops.jobs.check.verification import Verification, verify_origin
from modelops.jobs.plugins.own_steps import OwnSteps, PluginLike
from modelops.jobs.replay import replay_problems
from modelops.jobs.source.resolve import RefLike, resolve
from modelops.registry.client.store import Store


@checked_arguments
def verify(
    ref: RefLike,
    *,
    replay: bool = False,
    plugins: PluginLike | Iterable[PluginLike] = (),
    file: str | None = None,
    tracking_uri: str | None = None,
) -> Verification:
    """Check every stored file of a version against the hashes that were recorded for it.

    Damage is reported in the result, not raised.

    Args:
        ref: The version, such as `jasper@v2`.
        replay: Also run the recorded steps on the version's parents again, and compare the digests.
        plugins: For a replay, the files or step objects that the job used. Stored code is never run.
        file: Which checkpoint to read, if modelops did not make the version and it holds several.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: There is no such version, or it cannot be replayed.
        StoreError: The registry or the storage failed.
    """
    store = Store.at(tracking_uri)
    with closing(resolve(store, ref)) as origin:
        result = verify_origin(origin, file)
        if not replay:
            return result
        try:
            if origin.stored is None:
                raise InputError(
                    f"modelops did not make {origin.label}, so there are no steps to replay.", "leave --replay out."
                )
            own_steps = OwnSteps.load(plugins)
            own_steps.require_same(origin.stored.record.plugins, origin.label)
            problems, warnings = replay_problems(store, origin.stored, own_steps.catalogue)
        except (CheckError, MissingError) as error:
            problems, warnings = [error.message], []
    check = Check.of("replaying the recorded steps gives the same digest", problems)
    problems = [*result.problems, *(f"replay: {problem}" for problem in problems)]
    return replace(
        result,
        ok=not problems,
        problems=problems,
        checks=[*result.checks, check],
        warnings=[*result.warnings, *warnings],
    )
