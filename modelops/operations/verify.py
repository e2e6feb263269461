"""`modelops verify`: whether a version's stored bytes are still what was recorded, and can be derived again."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace

from modelops.base.arguments import checked_arguments
from modelops.base.errors import CheckError, InputError, MissingError
from modelops.checkpoint.findings import Check
from modelops.jobs.check.verification import EXPECTED, Verification, fingerprint_problems, verify_origin
from modelops.jobs.plugins.own_steps import OwnSteps, PluginLike
from modelops.jobs.replay import replay_problems
from modelops.jobs.source.resolve import RefLike, resolve
from modelops.registry.client.store import Store


@checked_arguments
def verify(
    ref: RefLike,
    *,
    expect: str | None = None,
    replay: bool = False,
    plugins: PluginLike | Iterable[PluginLike] = (),
    file: str | None = None,
    tracking_uri: str | None = None,
) -> Verification:
    """Check every stored file of a version against the hashes that were recorded for it.

    Damage is reported in the result, not raised.

    Args:
        ref: The version, such as `jasper@v2`, or a folder that `copy` wrote.
        expect: The fingerprint that it must have.
        replay: Also run the recorded steps on the version's parents again, and compare the digests.
        plugins: For a replay, the files or step objects that the job used. Stored code is never run.
        file: Which checkpoint to read, if modelops did not make the version and it holds several.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: There is no such version, or it cannot be replayed.
        StoreError: The registry or the storage failed.
    """
    store = Store.at(tracking_uri)
    with closing(resolve(store, ref).as_stored()) as origin:
        result = verify_origin(origin, file)
        if expect is not None:
            result = _with_check(result, EXPECTED, fingerprint_problems(result.fingerprint, expect))
        if not replay:
            return result
        try:
            if origin.stored is None:
                raise InputError(
                    f"modelops did not make {origin.label}, so there are no steps to replay.", "leave --replay out."
                )
            if origin.version is None:
                raise InputError(f"{origin.label} is a folder, without its parents.", "replay it in its own registry.")
            own_steps = OwnSteps.load(plugins)
            own_steps.require_same(origin.stored.record.plugins, origin.label)
            problems, warnings = replay_problems(store, origin.stored, own_steps.catalogue)
        except (CheckError, MissingError) as error:
            problems, warnings = [error.message], []
    result = _with_check(result, "replaying the recorded steps gives the same digest", problems, "replay: ")
    return replace(result, warnings=[*result.warnings, *warnings])


def _with_check(result: Verification, name: str, problems: Sequence[str], prefix: str = "") -> Verification:
    found = [*result.problems, *(prefix + problem for problem in problems)]
    return replace(result, ok=not found, problems=found, checks=[*result.checks, Check.of(name, problems)])
