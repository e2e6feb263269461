"""What a merge is asked to do, and what transformers adds to that."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from modelops.engine.parent_parameters import Parent
from modelops.engine.step import Params
from modelops.general_steps.patterns import compiled, texts
from modelops.general_steps.rename import checked_rules


def _patterns(value: object) -> list[str] | None:
    return None if value is None else [compiled(text).pattern for text in texts(value)]


class MergeAdapter(Params):
    adapter: Parent = Field(description="The folder that PEFT saved, or a version of it.")
    adapter_rule: Annotated[tuple[str, ...], BeforeValidator(checked_rules)] = Field(
        (), description="'PATTERN -> REPLACEMENT' for the adapter's keys, such as 'q_proj -> query'. Repeatable."
    )
    untie: bool = Field(False, description="Give a tied weight that has factors a tensor of its own, as in training.")
    stored_as: dict[str, str] = Field(
        {},
        description="The base's key for each name in memory, with * for a layer's number. Default: ask transformers.",
    )
    transposed: Annotated[tuple[str, ...] | None, BeforeValidator(_patterns)] = Field(
        None,
        description="A regular expression for the weights that are stored transposed. Default: ask transformers.",
    )
    tied: dict[str, str] = Field(
        {}, description="The key that each dependent key is tied to. Default: ask transformers."
    )
    architecture: str | None = Field(
        None, description="The class that has the adapter's new head. Default: ask transformers."
    )
