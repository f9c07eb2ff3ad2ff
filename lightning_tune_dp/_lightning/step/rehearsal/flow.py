"""What a rehearsal's operations show that its values can hide.

A mask's mean is 1 until a value is missing, and a rare class's term is 0 until one of its samples comes. Values then
agree by chance. But the shapes of the three runs tell which tensors have a row for each sample, and which are totals.
"""

import enum
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import torch

from lightning_tune_dp._lightning.step.rehearsal.trace import (
    A_GUESS_AT_LOGITS,
    A_GUESS_IN_A_FUNCTION,
    COUNTS_OF_ANY_LENGTH,
    CROSS_ENTROPY,
    FROM_PYTHON,
    QUOTIENTS,
    READ,
    READ_BY_A_LIBRARY,
    SELECTIONS,
    Operation,
    Place,
    Trace,
)

_USES_A_TOTAL = "computes a sample's values from a total over all samples"
_SLACK = 0.002
_LOOK_UP_IN = {"aten::isin": -1, "aten::bucketize": -1, COUNTS_OF_ANY_LENGTH: 0}
_LOOK_UP_IN |= dict.fromkeys(("aten::_unique2", "aten::unique_dim", "aten::unique_consecutive"), 0)
"""Each has the place of the operand in which it looks up values."""
_EXTREMES = {f"aten::{name}" for name in ("max", "min", "amax", "amin", "any", "all")}
_PICKS = ("aten::select", "aten::slice")
_LINEAR = {
    f"aten::{name}{in_place}"
    for name in (
        *("add", "sub", "rsub", "neg", "mul", "div", "sum", "mean", "dot", "mv", "mm", "stack", "cat", "copy", "fill"),
        *("_to_copy", "clone", "detach", "alias", "view", "_unsafe_view", "squeeze", "unsqueeze", "expand", "t"),
        *("transpose", "permute", "select", "slice", "unbind", "index", "index_put"),
    )
    for in_place in ("", "_")
}


_ON_THE_WAY_TO_A_CHECK = {
    f"aten::{name}" for name in ("ge", "detach", "clone", "_to_copy", "view", "squeeze", "select", "slice")
}


class _Holds(enum.Enum):
    ROWS = enum.auto()
    A_TOTAL = enum.auto()
    A_SAMPLE = enum.auto()


class Mask(enum.Enum):
    OUT_OF_SIGHT = enum.auto()
    IN_A_DIVISOR = enum.auto()
    """One of the loss or of an evaluation. Each step that reads those shows when the mask begins to count."""


class Flow:
    def __init__(self, traces: Sequence[Trace], rows: Sequence[int]) -> None:
        """The first run has had all samples, and each has had so many `rows`."""
        self._whole, self._rows, self._paired = traces[0], rows, _side_by_side(traces)
        self._has_a_loop = len({len(each.operations) for each in traces}) > 1
        self._behind_the_end = traces[0].behind(number for number, _ in traces[0].ends)
        self._held: dict[Place | None, _Holds] = {}
        self._inputs: dict[int, list[_Holds | None]] = {}
        found = [each for number, operations in self._paired.items() for each in self._follow(number, operations)]
        if self._whole.has_a_function_of_a_number and self._has_a_loose_total():
            found.append("hands a total over all samples to an `autograd.Function`, as for an auxiliary loss")
        self.mixing = next(iter(found), "")
        """How one sample's result depends on other samples, or ""."""

    def _follow(self, number: int, operations: tuple[Operation, ...]) -> Iterator[str]:
        first, given = operations[0], list(zip(*(each.given for each in operations), strict=False))
        if any({axis, axis + len(first.given[0])} & self._axes_of(given[0]) for axis in first.moved_axes):
            yield f"runs `{first.name.removeprefix('aten::')}` across the samples"
        origins = zip(given, first.origins, strict=False)
        self._inputs[number] = [_Holds.ROWS if self._axes_of(each) else self._held.get(at) for each, at in origins]
        at = _LOOK_UP_IN.get(first.name) if first.is_by_the_user or number in self._behind_the_end else None
        if at is not None and self._inputs[number][at] is _Holds.ROWS:
            yield "looks for a sample's values among those of the others"
        if number in self._behind_the_end and self._bends_a_total(number, first.have_gradients):
            yield "computes its loss from totals over all samples in a way that is not linear"
        if first.name == A_GUESS_IN_A_FUNCTION and not self._are_probabilities(number):
            yield "gives a metric scores that it takes for logits only if one in the batch lies outside 0 to 1"
        if len({len(each.made) for each in operations}) > 1:  # it takes the samples apart
            return
        inputs = set(self._inputs[number]) - {None}
        has_rows, has_others = _Holds.ROWS in inputs, bool(inputs - {_Holds.ROWS})
        if has_rows and has_others:
            yield _USES_A_TOTAL
        for at, shapes in enumerate(zip(*(each.made for each in operations), strict=True)):
            if len(axes := self._axes_of(shapes)) > 1:
                yield "computes a value for each pair of samples"
            if axes or (len(set(shapes)) > 1 and has_rows):
                self._held[number, at] = _Holds.ROWS
                yield from [_USES_A_TOTAL] * has_others
            elif inputs and shapes[0].numel():
                is_of_all = _Holds.A_TOTAL in inputs or (has_rows and first.name not in _PICKS)
                self._held[number, at] = _Holds.A_TOTAL if is_of_all else _Holds.A_SAMPLE

    def _are_probabilities(self, number: int) -> bool:
        """The scores that the operation checks."""
        operation = self._whole.operations[number]
        while operation.origins and (origin := operation.origins[0]):
            operation = self._whole.operations[origin[0]]
            is_of_flags = operation.name == "aten::mul" and operation.is_learned and not operation.is_smooth
            if not (is_of_flags or operation.name in _ON_THE_WAY_TO_A_CHECK):
                break
        return operation.name in ("aten::sigmoid", "aten::_softmax")

    def _has_a_loose_total(self) -> bool:
        """One with a gradient, from which no operation leads to the end."""
        totals = (place[0] for place, held in self._held.items() if place and held is _Holds.A_TOTAL)
        return any(at not in self._behind_the_end and any(self._whole.operations[at].have_gradients) for at in totals)

    def has_a_bend_behind(self, values: Sequence[Any]) -> bool:
        """Such as the logged size of a mean error, which is linear while all parts' errors have one sign."""
        operations, is_smooth = self._whole.operations, self._whole.is_smooth
        behind = self._whole.behind_values(values) & self._inputs.keys()
        smooth = (number for number in behind if operations[number].is_smooth)
        guesses = (number for number in behind if operations[number].name == A_GUESS_AT_LOGITS)
        return not all(map(self._are_probabilities, guesses)) or any(
            self._bends_a_total(number, map(is_smooth, operations[number].origins)) for number in smooth
        )

    def _bends_a_total(self, number: int, counts: Iterable[bool]) -> bool:
        """Values do not show that while the term's weight is zero, or its hinge is at rest."""
        operation = self._whole.operations[number]
        operands = zip(self._inputs[number], counts, map(self._whole.is_learned, operation.origins), strict=False)
        found = [(has_one, is_learned) for held, has_one, is_learned in operands if held is _Holds.A_TOTAL]
        totals, factors = sum(has_one for has_one, _ in found), sum(map(any, found))  # as the load of each expert is
        multiplies = operation.name.startswith(("aten::mul", "aten::dot", "aten::mm", "aten::mv"))
        is_a_product = multiplies and totals > 0 and factors > 1
        return is_a_product or (totals > 0 and operation.name not in _LINEAR)

    def _axes_of(self, shapes: Sequence[torch.Size]) -> set[int]:
        return {axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if self._goes_with_the_rows(sizes)}

    def _goes_with_the_rows(self, sizes: Sequence[float]) -> bool:
        return sizes[0] != sizes[1] and len({size / rows for size, rows in zip(sizes, self._rows, strict=True)}) == 1

    def has_a_silent_term(self, *, trusts_means: bool, trusts_penalties: bool) -> bool:
        """Whether a sum was zero in the first run. Any rule fits such a term. A penalty is a sum over weights."""

        def is_over_samples(number: int, operation: Operation) -> bool:
            if number not in self._paired:
                return operation.made[0].numel() == 1
            whole, part, *_ = operations = self._paired[number]
            if trusts_means and whole.name == "aten::mean" and self._axes_of([each.given[0] for each in operations]):
                return False
            if not trusts_penalties and number in self._behind_the_end and whole.made[0].numel() == 1:
                return True
            return whole.made == part.made and (whole.given != part.given or not all(map(all, whole.given)))

        found = ((at, each) for at, each in enumerate(self._whole.operations) if each.has_a_zero is not False)
        return any(is_over_samples(at, each) and each.has_a_zero for at, each in found)

    def detour(self, *, loss_is_a_mean: bool = False) -> str:
        """How values of several samples get into Python, where no trace can follow, and may come back. Or "".

        What it does after the loss's last operation on rows shows in the graph of each step, unless the whole batch
        would take a branch that none of its parts takes.
        """
        on_rows = [number for number in self._behind_the_end if _Holds.ROWS in self._inputs.get(number, ())]
        end = max(on_rows, default=len(self._whole.operations))
        deciding = {number: operations for number, operations in self._deciding() if number < end}
        late = (at for at, each in self._deciding() if at > end and each[0].decides)
        if any(self._tells_python(number, operations) for number, operations in deciding.items()) or any(
            self._may_lie_beyond_the_parts(number, loss_is_a_mean) for number in late
        ):
            return "takes a value of the whole batch into Python, as in `if x.max() > 1`, and may choose by it"
        reads = (at for at, each in deciding.items() if each[0].name == READ and self._inputs[at][-1] is _Holds.ROWS)
        later = self._behind_the_end.intersection(range(min(reads, default=end), end))
        if any(self._whole.operations[number].name == FROM_PYTHON for number in later):
            return "takes its samples into NumPy or a list and back, where they may affect each other"
        return ""

    def _may_lie_beyond_the_parts(self, number: int, loss_is_a_mean: bool) -> bool:
        """As a sum or a spread does. Means lie between those of the parts, and an extreme is that of one of them."""
        operations = self._whole.operations
        ends = [place for at, _ in self._whole.ends for place in operations[at].origins] if loss_is_a_mean else []
        waiting, totals = [number], set()
        for at in waiting:
            if at != number and _Holds.ROWS in self._inputs.get(at, ()):
                totals |= {at} if self._held.get((at, 0)) is _Holds.A_TOTAL else set()
            else:
                waiting += {place[0] for place in operations[at].origins if place and place not in ends} - {*waiting}
        names = [operations[at].name for at in totals]
        return not (set(names) <= {"aten::mean"} or (len(names) == 1 and names[0] in _EXTREMES))

    def takes_rows_into_python(self) -> bool:
        reads = (at for at, each in self._paired.items() if each[0].name in (READ, READ_BY_A_LIBRARY))
        return any(_Holds.ROWS in self._inputs[number] for number in reads)

    def _tells_python(self, number: int, operations: tuple[Operation, ...]) -> bool:
        first, held = operations[0], self._inputs[number][-1]
        if first.name != READ:
            return first.name in SELECTIONS and first.is_by_the_user and not any(each.number for each in operations)
        if held is _Holds.A_SAMPLE:  # it stands for all, unless this is a loop over them
            return not self._has_a_loop
        return held is _Holds.A_TOTAL or isinstance(first.number, bool)

    def floor(self) -> float:
        """The highest number that a count is kept from falling below before it divides, as by `clamp(min=1)`."""
        operations = self._whole.operations
        divisors = (each.origins[-1] for each in operations if each.name in QUOTIENTS and each.origins)
        behind = self._whole.behind(place[0] for place in divisors if place)
        on_totals = (operations[at] for at in behind if _Holds.A_TOTAL in self._inputs.get(at, ()))
        bends = (each for each in on_totals if each.name not in _LINEAR and not each.is_smooth)
        return max((min(map(float, each.bounded), default=1) for each in bends), default=-math.inf)

    def untried_masks(self) -> set[Mask]:
        """Counts that have gone with the samples, and so pass for their number."""
        found = set()
        for number, operations in self._deciding():
            if not self._is_an_untried_count(number, operations):
                continue
            name, made = operations[0].name, operations[0].made
            is_read = name != READ and (number in self._behind_the_end or not self._whole.ends)
            is_by_column = name in QUOTIENTS and made[0].numel() > 1 and _Holds.ROWS not in self._inputs[number]
            if is_by_column or not is_read:
                found.add(Mask.OUT_OF_SIGHT)
            elif not name.startswith(CROSS_ENTROPY):
                found.add(Mask.IN_A_DIVISOR)
        return found

    def _is_an_untried_count(self, number: int, operations: tuple[Operation, ...]) -> bool:
        """An accuracy is all right if it is 100%, and torchmetrics counts the samples by adding hits and misses."""
        first = operations[0]
        is_learned = self._whole.is_learned(first.origins[-1])
        if is_learned and (first.name == READ or not (first.is_by_the_user or self._follows_a_marking(number))):
            return False
        if first.name in QUOTIENTS and self._inputs[number][-1] is not _Holds.A_TOTAL:
            return False
        if any(each.number is None or isinstance(each.number, tuple) for each in operations):
            return False
        counts = [float(torch.as_tensor(each.number).sum()) for each in operations]
        for_a_row = [count / rows for count, rows in zip(counts, self._rows, strict=True)]
        return _are_alike(for_a_row) or (first.name in QUOTIENTS and _are_alike(counts))

    def _follows_a_marking(self, number: int) -> bool:
        """That is how torchmetrics keeps the targets with an `ignore_index` out of its hits and misses."""
        earlier = ((at, self._whole.operations[at]) for at in self._whole.behind([number]))
        return any(
            each.name == "aten::index_put_" and not each.is_learned and _Holds.ROWS in self._inputs.get(at, ())
            for at, each in earlier
        )

    def _deciding(self) -> Iterator[tuple[int, tuple[Operation, ...]]]:
        """Those with a number that comes from the samples."""
        for number, operations in self._paired.items():
            if operations[0].number is not None and any(self._inputs[number][-1:]):
                yield number, operations


def _are_alike(counts: list[float]) -> bool:
    """Nearly, since people add a little to a divisor."""
    return counts[0] > 0 and all(math.isclose(each, counts[0], rel_tol=_SLACK) for each in counts)


def _side_by_side(traces: Sequence[Trace]) -> dict[int, tuple[Operation, ...]]:
    """By their numbers in the first run. Where the runs differ, as in a loop over the samples, there are none."""

    def while_alike(runs: Iterable[Iterable[Operation]]) -> list[tuple[Operation, ...]]:
        return list(takewhile(lambda row: len({each.name for each in row}) == 1, zip(*runs, strict=False)))

    start = while_alike(trace.operations for trace in traces)
    end = while_alike(reversed(trace.operations[len(start) :]) for trace in traces)
    return dict(enumerate(start)) | dict(enumerate(reversed(end), len(traces[0].operations) - len(end)))
