"""How much each piece's loss counts in that of the batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lightning_tune_dp._lightning.data.pieces import Piece
from lightning_tune_dp._lightning.effects import user_code

LossWeight = Callable[[Any], Any]


class Weights(NamedTuple):
    coefficients: list[float]
    """With these the pieces' losses add up to the rank's."""
    share: float | None
    """With this the ranks' losses add up to the batch's. None if that is the rank's share of the samples."""
    given: list[float] | None = None
    """What `loss_weight` has returned for each piece."""


def weigh(pieces: Sequence[Piece], function: LossWeight | None, add_up: Callable[[float], float]) -> Weights:
    """`add_up` sums over the ranks that have a part in the batch."""
    samples = sum(piece.samples for piece in pieces)
    by_samples = Weights([piece.samples / (samples or 1) for piece in pieces], None)
    if function is None:
        return by_samples
    given = [_checked(function(piece.batch)) if piece.samples else 0.0 for piece in pieces]
    if not user_code.reads_argument(function, 0):  # the whole batch is divided by the same number as each piece
        return Weights([float(piece.samples > 0) for piece in pieces], 1.0, given)
    own = sum(given)
    total = add_up(own)
    return Weights([each / (own or 1) for each in given], own / total, given) if total else by_samples


def _checked(weight: Any) -> float:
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
