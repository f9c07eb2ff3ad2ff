"""What a rehearsal's operations show that its values can hide.

A mask's mean is 1 until a value is missing, and a rare class's term is 0 until one of its samples comes. Values then
agree by chance. But the shapes of the three runs tell which tensors have a row for each sample, and which are totals.
"""

import enum
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch

from lightning_tune_dp._lightning.step.rehearsal.guards import Use
from lightning_tune_dp._lightning.step.rehearsal.pairing import side_by_side
from lightning_tune_dp._lightning.step.rehearsal.trace import (
    A_GUESS_AT_LOGITS,
    A_GUESS_IN_A_FUNCTION,
    COUNTS_OF_ANY_LENGTH,
    IS_FINITE,
    PADS_TO_THE_LONGEST,
    QUOTIENTS,
    READ,
    Operation,
    Place,
    Trace,
)

_USES_A_TOTAL = "computes a sample's values from a total over all samples"
_ORDERINGS = {f"aten::{name}" for name in ("lt", "le", "gt", "ge")}
_COMPARISONS = _ORDERINGS | {"aten::eq", "aten::ne"}
_CHOICES = (Use.TESTED, Use.CLAMPED)
_MONOTONE = _ORDERINGS | {f"aten::{name}" for name in ("bitwise_not", "logical_not", "sqrt", "exp", "log")}
_OF_NANS = ("aten::isnan", "aten::isinf", IS_FINITE)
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


KEEP_VALUES = {f"aten::{name}" for name in ("detach", "clone", "_to_copy", "view", "squeeze", "select", "slice")}


_RESHAPE = KEEP_VALUES | {f"aten::{name}" for name in ("unsqueeze", "transpose", "permute")}
_MASKING = ("aten::masked_fill", "aten::where", "aten::index_put")


class Holds(enum.Enum):
    ROWS = enum.auto()
    A_TOTAL = enum.auto()
    A_SAMPLE = enum.auto()


class Flow:
    def __init__(self, traces: Sequence[Trace], rows: Sequence[int]) -> None:
        """The first run has had all samples, and each has had so many `rows`."""
        self.whole, self.rows, self.paired = traces[0], rows, side_by_side(traces)
        self.has_a_loop = len({len(each.operations) for each in traces}) > 1
        self.behind_the_end = traces[0].behind(number for number, _ in traces[0].ends)
        self._held: dict[Place | None, Holds] = {}
        self._positions: set[Place | None] = set()
        """The results that number the rows."""
        self.inputs: dict[int, list[Holds | None]] = {}
        """What the operands of each operation hold."""
        found = [each for number, operations in self.paired.items() for each in self._follow(number, operations)]
        if self.whole.has_a_function_of_a_number and self._has_a_loose_total():
            found.append("hands a total over all samples to an `autograd.Function`, as for an auxiliary loss")
        self.mixing = next(iter(found), "")
        """How one sample's result depends on other samples, or ""."""

    def _follow(self, number: int, operations: tuple[Operation, ...]) -> Iterator[str]:
        first, given = operations[0], list(zip(*(each.given for each in operations), strict=False))
        if first.moved_axes and self._moves_rows(first, given[0]):
            yield f"runs `{first.name.removeprefix('aten::')}` across the samples"
        origins = zip(given, first.origins, strict=False)
        self.inputs[number] = [Holds.ROWS if self._axes_of(each) else self._held.get(at) for each, at in origins]
        at = _LOOK_UP_IN.get(first.name) if first.is_by_the_user or number in self.behind_the_end else None
        if at is not None and self.inputs[number][at] is Holds.ROWS:
            yield "looks for a sample's values among those of the others"
        if first.would_cut_off_rows and self.counts(number) and self.takes(number, Holds.ROWS):
            yield "keeps only the first rows of a tensor, if there are many"
        if self._takes_an_extreme_over_padding(operations, given[:1]) and self.counts(number):
            yield "takes an extreme over padding, whose length depends on the other samples"
        if self._compares_positions(number, operations) and self.counts(number):
            yield "treats its rows by their position"
        if number in self.behind_the_end and self._bends_a_total(number, first.have_gradients):
            yield "computes its loss from totals over all samples in a way that is not linear"
        if first.name == A_GUESS_IN_A_FUNCTION and not self._are_probabilities(number):
            yield "gives a metric scores that it takes for logits only if one in the batch lies outside 0 to 1"
        if len({len(each.made) for each in operations}) > 1:  # it takes the samples apart
            return
        inputs = set(self.inputs[number]) - {None}
        has_rows, has_others = Holds.ROWS in inputs, bool(inputs - {Holds.ROWS})
        if has_rows and has_others:
            yield _USES_A_TOTAL
        for at, shapes in enumerate(zip(*(each.made for each in operations), strict=True)):
            if len(axes := self._axes_of(shapes)) > 1:
                yield "computes a value for each pair of samples"
            if axes or (len(set(shapes)) > 1 and has_rows):
                self._held[number, at] = Holds.ROWS
                yield from [_USES_A_TOTAL] * has_others
            elif inputs and shapes[0].numel():
                is_of_all = Holds.A_TOTAL in inputs or (has_rows and first.name not in _PICKS)
                self._held[number, at] = Holds.A_TOTAL if is_of_all else Holds.A_SAMPLE

    def _moves_rows(self, operation: Operation, shapes: Sequence[torch.Size]) -> bool:
        """Rows that a mask has chosen do not go with the number of samples, and lie along the first axis."""
        are_chosen = self._held.get(operation.origins[0]) is Holds.ROWS
        axes = self._axes_of(shapes) or ({0} if are_chosen else set())
        return any({axis, axis + len(shapes[0])} & axes for axis in operation.moved_axes)

    def _takes_an_extreme_over_padding(self, operations: Sequence[Operation], given: Sequence[Any]) -> bool:
        """Without a mask. A padded place is the largest only now and then."""
        first = operations[0]
        if not (first.is_smooth and (first.name in _EXTREMES or "max_pool" in first.name) and self._axes_of(given[0])):
            return False
        before, after = ([shape.numel() for shape in each] for each in (given[0], [one.made[0] for one in operations]))
        has_a_mask = self._before_reshaping(first).name.startswith(_MASKING)
        return self._goes_with_the_rows(after) and not (self._goes_with_the_rows(before) or has_a_mask)

    def _before_reshaping(self, operation: Operation) -> Operation:
        while operation.origins and (origin := operation.origins[0]):
            if (operation := self.whole.operations[origin[0]]).name not in _RESHAPE:
                break
        return operation

    def _compares_positions(self, number: int, operations: tuple[Operation, ...]) -> bool:
        """As `arange(len(x)) < 100` does, which a few rows all pass. It follows them on the way."""
        first = operations[0]
        has_some = not self._positions.isdisjoint(first.origins)
        is_a_ranking = first.name == "aten::sort" and len(first.given[0]) == 1 and self.takes(number, Holds.ROWS)
        is_a_range = first.name == "aten::arange" and self._axes_of([each.made[0] for each in operations])
        if is_a_ranking or is_a_range or (has_some and first.name in _LINEAR and "index" not in first.name):
            self._positions.add((number, int(is_a_ranking)))
        return has_some and first.name in _ORDERINGS

    def counts(self, number: int) -> bool:
        """Whether the loss or a layer's outputs follow from it. In an evaluation anything may count."""
        return number in self.behind_the_end or not self.whole.ends

    def _are_probabilities(self, number: int) -> bool:
        """The scores that the operation checks."""
        operation = self.whole.operations[number]
        while operation.origins and (origin := operation.origins[0]):
            operation = self.whole.operations[origin[0]]
            is_of_flags = operation.name == "aten::mul" and operation.is_learned and not operation.is_smooth
            if not (is_of_flags or operation.name in (*KEEP_VALUES, "aten::ge")):
                break
        return operation.name in ("aten::sigmoid", "aten::_softmax")

    def _has_a_loose_total(self) -> bool:
        """One with a gradient, from which no operation leads to the end."""
        totals = (place[0] for place, held in self._held.items() if place and held is Holds.A_TOTAL)
        return any(at not in self.behind_the_end and any(self.whole.operations[at].have_gradients) for at in totals)

    def has_a_bend_behind(self, values: Sequence[Any]) -> bool:
        """Such as the logged size of a mean error, which is linear while all parts' errors have one sign."""
        operations, is_smooth = self.whole.operations, self.whole.is_smooth
        behind = self.whole.behind_values(values) & self.inputs.keys()
        smooth = (number for number in behind if operations[number].is_smooth)
        guesses = (number for number in behind if operations[number].name == A_GUESS_AT_LOGITS)
        return not all(map(self._are_probabilities, guesses)) or any(
            self._bends_a_total(number, map(is_smooth, operations[number].origins)) for number in smooth
        )

    def _bends_a_total(self, number: int, counts: Iterable[bool]) -> bool:
        """Values do not show that while the term's weight is zero, or its hinge is at rest."""
        operation = self.whole.operations[number]
        operands = zip(self.inputs[number], counts, map(self.whole.is_learned, operation.origins), strict=False)
        found = [(has_one, is_learned) for held, has_one, is_learned in operands if held is Holds.A_TOTAL]
        totals, factors = sum(has_one for has_one, _ in found), sum(map(any, found))  # as the load of each expert is
        multiplies = operation.name.startswith(("aten::mul", "aten::dot", "aten::mm", "aten::mv"))
        is_a_product = multiplies and totals > 0 and factors > 1
        return is_a_product or (totals > 0 and operation.name not in _LINEAR)

    def _axes_of(self, shapes: Sequence[torch.Size]) -> set[int]:
        return {axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if self._goes_with_the_rows(sizes)}

    def _goes_with_the_rows(self, sizes: Sequence[float]) -> bool:
        return sizes[0] != sizes[1] and len({size / rows for size, rows in zip(sizes, self.rows, strict=True)}) == 1

    def has_a_silent_term(self, *, trusts_means: bool, trusts_penalties: bool) -> bool:
        """Whether a sum was zero in the first run. Any rule fits such a term. A penalty is a sum over weights."""

        def is_over_samples(number: int, operation: Operation) -> bool:
            if number not in self.paired:
                return operation.made[0].numel() == 1
            whole, part, *_ = operations = self.paired[number]
            if trusts_means and whole.name == "aten::mean" and self._axes_of([each.given[0] for each in operations]):
                return False
            if not trusts_penalties and number in self.behind_the_end and whole.made[0].numel() == 1:
                return True
            return whole.made == part.made and (whole.given != part.given or not all(map(all, whole.given)))

        found = ((at, each) for at, each in enumerate(self.whole.operations) if each.has_a_zero is not False)
        return any(is_over_samples(at, each) and each.has_a_zero for at, each in found)

    def paddings_that_differ(self) -> list[bool]:
        """For each padding to the longest sequence: whether a part's longest is shorter than the whole's."""
        counting = (each for at, each in self.paired.items() if self.counts(at))
        paddings = (each for each in counting if each[0].name == PADS_TO_THE_LONGEST and each[0].made)
        return [
            len({each.number for each in operations}) > 1
            or not self._goes_with_the_rows([each.made[0].numel() for each in operations])
            for operations in paddings
        ]

    def deciding(self) -> Iterator[tuple[int, tuple[Operation, ...]]]:
        """Those with a number that comes from the samples."""
        for number, operations in self.paired.items():
            first = operations[0]
            if first.number is not None and first.name != PADS_TO_THE_LONGEST and any(self.inputs[number][-1:]):
                yield number, operations

    def takes(self, number: int, holds: Holds) -> bool:
        return holds in self.inputs.get(number, ())

    def may_lie_beyond_the_parts(self, total: Place | None, means: Container[Place] = ()) -> bool:
        """As a sum or a spread does, or so that it compares otherwise than in every part.

        Means lie between those of the parts, an extreme is that of one of them, and a part's NaN is the whole's too.
        """
        waiting, on_the_way, reductions = [total], [], []
        for place in waiting:
            if place is None or (operation := self.whole.operations[place[0]]).name in _OF_NANS:
                continue
            if place in means:
                reductions.append(operation._replace(is_a_mean=True))
            elif not self.takes(place[0], Holds.ROWS):
                waiting += set(operation.origins).difference(waiting)
                on_the_way += [operation.name] * self.takes(place[0], Holds.A_TOTAL)
            elif self._held.get(place) is Holds.A_TOTAL:
                reductions.append(operation)
        if len(reductions) == 1 and reductions[0].name in _EXTREMES and reductions[0].made[0].numel() == 1:
            return False
        keeps_the_order = set(on_the_way) <= _LINEAR | _MONOTONE
        return bool(reductions) and not (keeps_the_order and all(each.is_a_mean for each in reductions))

    def counts_batches(self) -> bool:
        """As `self.batches += mask.any()` does, to which each piece would add. Values show that only now and then."""
        bent: set[int] = set()
        for at, (operation, *_) in self.paired.items():
            takes_a_total = self.takes(at, Holds.A_TOTAL)
            takes_a_bent_one = takes_a_total and any(place[0] in bent for place in filter(None, operation.origins))
            if operation.name == READ:
                if (
                    takes_a_total
                    and operation.use is not Use.LOGGED
                    and (takes_a_bent_one or operation.use in _CHOICES)
                ):
                    return True
            elif (
                takes_a_bent_one and operation.is_by_the_user and operation.name.startswith(("aten::add", "aten::sub"))
            ):
                return True
            elif takes_a_bent_one or operation.name in _EXTREMES or (takes_a_total and operation.name in _COMPARISONS):
                bent.add(at)
        return False

    def shares_a_total_with_the_end(self, value: Any) -> bool:
        shared = self.whole.behind_values([value]) & self.behind_the_end
        return any(self._held.get((at, 0)) is Holds.A_TOTAL and self.whole.operations[at].is_smooth for at in shared)

    def bends_a_count(self, value: torch.Tensor) -> bool:
        """As in `labels.sum() >= 2`. What is done with a count that also divides is left to `counts`."""
        operations, behind = self.whole.operations, self.whole.behind_values([value])
        quotients = {at for at, each in self.deciding() if at in behind and each[0].name in QUOTIENTS}
        dividing = quotients | self.whole.behind(place[0] for at in quotients if (place := operations[at].origins[-1]))
        for at in sorted(behind - dividing):
            totals = {place[0] for place in operations[at].origins if place and self._held.get(place) is Holds.A_TOTAL}
            if totals and totals <= dividing:
                dividing.add(at)
            elif totals and not (operations[at].is_smooth or operations[at].name in _LINEAR):
                return True
        return False
