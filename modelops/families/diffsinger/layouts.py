"""DiffSinger's two models. A voice usually has one of each."""

from modelops.checkpoint.checkpoint import Layout
from modelops.families.diffsinger.configs import configs_in_folder
from modelops.families.diffsinger.report import describe
from modelops.families.diffsinger.sidecars import SIDECARS
from modelops.families.diffsinger.tables import category_of


def _layout(category: str) -> Layout:
    return Layout(
        f"diffsinger:{category}",
        lambda checkpoint: category_of(checkpoint) == category,
        describe=describe,
        sidecars=SIDECARS,
        find_sidecars=configs_in_folder,
    )


ACOUSTIC, VARIANCE = _layout("acoustic"), _layout("variance")
