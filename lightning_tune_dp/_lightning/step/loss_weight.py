"""The strategy's `loss_weight`: the user's word on what a batch's loss is divided by."""

import math
from collections.abc import Callable
from typing import Any

LossWeight = Callable[[Any], Any]


def of(function: LossWeight, batch: Any) -> float:
    weight = function(batch)
    try:
        number = float(weight)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(
            f"`loss_weight` must return one number, 0 or more, but returned {weight!r}. Return what the loss is "
            'divided by, as in `lambda batch: (batch["labels"] != -100).sum()`.'
        )
    return number
