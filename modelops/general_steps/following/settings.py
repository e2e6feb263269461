"""The parameters with which a user settles which slot of an optimizer is which parameter."""

import re

from pydantic import Field

from modelops.checkpoint.slots import Order
from modelops.engine.step import Params
from modelops.general_steps.patterns import Patterns


class SlotSettings(Params):
    untrained: Patterns = Field(
        (), description="A regular expression for buffers and frozen weights, which no optimizer has. Repeatable."
    )
    slots: Order | None = Field(None, description="The order of the optimizer's parameters, if both would fit.")

    def is_untrained(self, key: str) -> bool:
        return any(re.search(pattern, key) for pattern in self.untrained)
