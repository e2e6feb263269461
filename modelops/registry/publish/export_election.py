"""Choosing one of the runs that racing exports made, so that every process reports the same.

Runs have no numbers to compare, and MLflow has no compare-and-swap, but a param can be written only once.
Each complete attempt goes through all the runs of its job in one fixed order, and tries to write its
candidate, at first itself, into a param of each. Where another name is there already, it adopts that one.
Every attempt's list has the run that was created first, so from that run on all carry the same name.
Nobody waits for anybody, so an attempt that is killed holds up no other.
"""

from modelops.base.errors import ModelopsError, StoreError
from modelops.registry.client import tags
from modelops.registry.runs import Run, search_runs

_BALLOT = "modelops.vote"


def elect(own: Run, job: str) -> Run:
    """Elect the one run that stands for the job. `own` must be complete, since another process may now finish it."""
    ballot = _BALLOT
    while True:
        attempts = search_runs(own.store, f"tags.`{tags.JOB}` = '{job}'")
        candidate = own.id
        for attempt in sorted(attempts, key=lambda run: (run.started, run.id)):
            candidate = attempt.params.get(ballot) or _vote(attempt, ballot, candidate)
        winner = Run.find(own.store, candidate)
        if winner is not None and tags.DISCARDED not in winner.tags:
            return winner
        if candidate == own.id:
            raise StoreError(f"run {own.id} was deleted while it was being made.", "run it again.")
        # These votes are from an earlier race, whose winner has since been deleted.
        ballot = f"{_BALLOT}.{candidate}"


def _vote(attempt: Run, ballot: str, candidate: str) -> str:
    """Try to write `candidate` into the run's ballot param, and return the run id that the param then holds."""
    try:
        attempt.log({}, {ballot: candidate})
    except ModelopsError:
        # Either another name was there first, or the reply was lost. Only reading it can tell.
        found = Run.find(attempt.store, attempt.id)
        if found is None or ballot not in found.params:
            raise
        return found.params[ballot]
    return candidate
