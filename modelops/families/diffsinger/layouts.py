"""DiffSinger's two models. A voice usually has one of each."""

from modelops.checkpoint.checkpoint import Checkpoint, Layout
from modelops.families.diffsinger.configs import configs_in_folder
from modelops.families.diffsinger.report import describe
from modelops.families.diffsinger.sidecars import SIDECARS
from modelops.families.diffsinger.tables import category_of


def _strip(checkpoint: Checkpoint) -> Checkpoint:
    """Remove training state.

    The optimizer and scheduler lists are emptied, not removed: training resumes with a fresh optimizer from empty
    lists, but fails if they are missing.
    """
    emptied = {key: list[object]() for key in ("optimizer_states", "lr_schedulers") if key in checkpoint.tree}
    # The callbacks' state is the paths of checkpoints on the training machine.
    return checkpoint.with_entries(emptied).without_entries("callbacks", "MixedPrecision")


def _layout(category: str) -> Layout:
    return Layout(
        f"diffsinger:{category}",
        lambda checkpoint: category_of(checkpoint) == category,
        describe=describe,
        sidecars=SIDECARS,
        strip=_strip,
        find_sidecars=configs_in_folder,
    )


ACOUSTIC, VARIANCE = _layout("acoustic"), _layout("variance")
