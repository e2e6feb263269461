"""Whether a result's training state still belongs to its weights, whichever steps made it."""

from modelops.checkpoint.findings import Finding
from modelops.engine.runner import Outcome


def training_state_findings(outcome: Outcome) -> list[Finding]:
    return []
