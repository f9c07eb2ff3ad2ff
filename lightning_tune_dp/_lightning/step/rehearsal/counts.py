"""The counts that a step divides by. One that has gone with the samples so far need not do so in a later batch."""

import enum
import math

import torch

from lightning_tune_dp._lightning.step.rehearsal.flow import Flow, Holds
from lightning_tune_dp._lightning.step.rehearsal.trace import (
    CROSS_ENTROPY,
    IS_FINITE,
    QUOTIENTS,
    READ,
    SELECTIONS,
    Operation,
)

_SLACK = 0.002
_COMPARISONS = {IS_FINITE, *(f"aten::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isin"))}
_MAKE_A_MASK = _COMPARISONS | {"aten::bitwise_and", "aten::logical_and"}
_MARKINGS = ("aten::index_put_", "aten::masked_fill_")
"""What `targets[mask] = -1` becomes, in older and in newer releases of torch."""


class Mask(enum.Enum):
    OUT_OF_SIGHT = enum.auto()
    IN_A_DIVISOR = enum.auto()
    """One of the loss or of an evaluation. Each step that reads those shows when the mask begins to count."""


def floor(flow: Flow) -> float:
    """The highest number that a count is kept from falling below, as by `clamp(min=1)`."""
    clamps = (each for at, each in enumerate(flow.whole.operations) if each.bounded and flow.takes(at, Holds.A_TOTAL))
    return max((min(map(float, each.bounded)) for each in clamps if not each.is_smooth), default=-math.inf)


def untried_masks(flow: Flow) -> set[Mask]:
    """Counts that have gone with the samples, and so pass for their number, or have stood still."""
    found = set()
    for number, operations in flow.deciding():
        if not (counts := _counts_of(flow, number, operations)):
            continue
        name, made = operations[0].name, operations[0].made
        stands_still = name in QUOTIENTS and _are_alike(counts)
        if not (stands_still or _are_alike([count / rows for count, rows in zip(counts, flow.rows, strict=True)])):
            continue
        is_by_column = name in QUOTIENTS and made[0].numel() > 1 and not flow.takes(number, Holds.ROWS)
        may_move = stands_still and flow.may_lie_beyond_the_parts(operations[0].origins[-1])
        if is_by_column or may_move or not _is_read_in_each_step(flow, number):
            found.add(Mask.OUT_OF_SIGHT)
        elif not name.startswith(CROSS_ENTROPY):
            found.add(Mask.IN_A_DIVISOR)
    return found


def _counts_of(flow: Flow, number: int, operations: tuple[Operation, ...]) -> list[float]:
    """An accuracy is all right if it is 100%, and torchmetrics counts the samples by adding hits and misses."""
    first = operations[0]
    is_learned = flow.whole.is_learned(first.origins[-1])
    if is_learned and (first.name == READ or not (first.is_by_the_user or _follows_a_marking(flow, number))):
        return []
    if first.name in QUOTIENTS and flow.inputs[number][-1] is not Holds.A_TOTAL:
        return []
    if any(each.number is None or isinstance(each.number, tuple) for each in operations):
        return []
    return [float(torch.as_tensor(each.number).sum()) for each in operations]


def _follows_a_marking(flow: Flow, number: int) -> bool:
    """That is how torchmetrics keeps the targets with an `ignore_index` out of its hits and misses."""
    earlier = ((at, flow.whole.operations[at]) for at in flow.whole.behind([number]))
    return any(each.name in _MARKINGS and not each.is_learned and flow.takes(at, Holds.ROWS) for at, each in earlier)


def _are_alike(counts: list[float]) -> bool:
    """Nearly, since people add a little to a divisor."""
    return counts[0] > 0 and all(math.isclose(each, counts[0], rel_tol=_SLACK) for each in counts)


def _is_read_in_each_step(flow: Flow, number: int) -> bool:
    """In training that is done in the head of the loss's graph, which ends at any vector but a stack that is summed."""
    operations = flow.whole.operations
    if operations[number].name == READ or (flow.whole.ends and number not in flow.behind_the_end):
        return False
    if operations[number].name in SELECTIONS or operations[number].made[0].numel() > 1:
        return True
    after = {number}
    for at in sorted(flow.behind_the_end):
        for place, shape in zip(operations[at].origins, operations[at].given, strict=True):
            if place and place[0] in after:
                is_summed = operations[place[0]].name == "aten::stack" and operations[at].name in (
                    "aten::sum",
                    "aten::mean",
                )
                if shape.numel() > 1 and not is_summed:
                    return False
                after.add(at)
    return True


def is_a_ratio_of_counts(flow: Flow, value: object) -> bool:
    """Such as an F1 score. It has so few values for a few samples that some rule often fits by chance.

    A mean has one divisor, which adds up. One that a library has counted from predictions may go with the samples only
    for now, as a precision's does while every prediction is positive.
    """
    behind = flow.whole.behind_values([value]) - flow.behind_the_end
    for number, operations in flow.deciding():
        first = operations[0]
        if number not in behind or first.name not in QUOTIENTS or flow.inputs[number][-1] is not Holds.A_TOTAL:
            continue
        if first.given[-1].numel() > 1:
            return True
        if flow.whole.is_learned(first.origins[-1]) and not first.is_an_accuracy:
            whole, *parts = (math.nan if each.number is None else float(each.number) for each in operations)
            if not (first.is_by_the_user and math.isclose(whole, sum(parts), rel_tol=_SLACK)):
                return True
    return False


def has_a_mask_of_its_own(flow: Flow, mean: object) -> bool:
    """Of a value beside the loss, for which the loss's divisor has fitted. The loss's mask may be made anew for it."""
    operations = flow.whole.operations
    own = flow.whole.behind_values([mean]) - flow.behind_the_end
    counting = (
        operations[at] for at, each in flow.deciding() if at in own and each[0].name in (*QUOTIENTS, *SELECTIONS)
    )
    behind = flow.whole.behind(place[0] for each in counting if (place := each.origins[-1]))

    def masks_among(numbers: set[int]) -> list[Operation]:
        found = (operations[at] for at in numbers if flow.takes(at, Holds.ROWS))
        return [each for each in found if each.name in _MAKE_A_MASK and not each.is_learned]

    entropies = [operations[at] for at in flow.behind_the_end if operations[at].name.startswith(CROSS_ENTROPY)]
    of_the_loss = {each.constant for each in (*entropies, *masks_among(flow.behind_the_end))} - {None}
    return any(each.constant not in of_the_loss for each in masks_among(own & behind))
