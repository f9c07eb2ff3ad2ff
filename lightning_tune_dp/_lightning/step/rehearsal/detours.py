"""How values of several samples get into Python, where no trace can follow them, and may come back."""

import math
from itertools import islice
from typing import Any

import numpy as np
import torch

from lightning_tune_dp._lightning.step.rehearsal import keeping
from lightning_tune_dp._lightning.step.rehearsal.flow import KEEP_VALUES, Flow, Holds
from lightning_tune_dp._lightning.step.rehearsal.guards import Use
from lightning_tune_dp._lightning.step.rehearsal.pairing import Paired
from lightning_tune_dp._lightning.step.rehearsal.trace import (
    FROM_PYTHON,
    READ,
    READ_BY_A_LIBRARY,
    SELECTIONS,
    Operation,
)


def first_in(flow: Flow, *, loss_is_a_mean: bool = False) -> str:
    """In words, or "".

    What follows the loss's last operation on rows shows in the graph of each step, unless the whole batch would take a
    branch that none of its parts takes.
    """
    operations = flow.whole.operations
    counting = (at for at in range(len(operations)) if flow.counts(at))
    end = max((at for at in counting if flow.takes(at, Holds.ROWS)), default=len(operations))
    # The last operation is Lightning's division, for accumulation.
    losses = [place for at, _ in flow.whole.ends for place in operations[at].origins if place and loss_is_a_mean]
    deciding = {at: each for at, each in flow.deciding() if each[0].use is not Use.LOGGED}
    if any(
        each[0].use is Use.MEASURED
        or (_tells_python(flow, at, each) if at < end else _may_choose_otherwise(flow, at, losses))
        for at, each in deciding.items()
    ):
        return "takes a value of the whole batch into Python, as in `if x.max() > 1`, and may choose by it"
    reads = [at for at, each in deciding.items() if each[0].name == READ and flow.inputs[at][-1] is Holds.ROWS]
    later = flow.behind_the_end.intersection(range(min(reads, default=end), end))
    comes_back = any(operations[number].name == FROM_PYTHON for number in later)
    if comes_back or _goes_on_with_rows(flow, reads) or any(operations[at].use is Use.GROUPED for at in reads):
        return "takes its samples into NumPy or a list, where they may affect each other"
    if any(operations[at].use in (Use.MEASURED, Use.GROUPED, Use.CLAMPED) for at in _in_a_loop(flow)):
        return "takes a size or a value of each sample into Python, and may compare them, as in `max(map(len, rows))`"
    if any(
        each.has_one_fraction and flow.counts(at) and flow.takes(at, Holds.ROWS) for at, each in enumerate(operations)
    ):
        return "computes a weight for each sample in Python, and those that were tried are all alike"
    if _ends_a_loop(flow, deciding):
        return "ends a loop by a value of the whole batch"
    return ""


def _goes_on_with_rows(flow: Flow, reads: list[int]) -> bool:
    """Any number that it then uses may come from all samples, as in `x[:, :max(lengths)]`."""
    operations = flow.whole.operations
    of_extremes = (at for at, each in enumerate(operations) if each.name == READ and each.use is Use.CLAMPED)
    of_samples = (at for at in of_extremes if any(flow.takes(each, Holds.ROWS) for each in flow.whole.behind([at])))
    kept = _lines_around(flow, reads).only_keep
    used = (at for at in reads if operations[at].line not in kept)
    first = min({*used, *islice(of_samples, 1)} - flow.whole.handed_back, default=len(operations))
    later = (at for at in range(first, len(operations)) if flow.counts(at) and operations[at].name not in KEEP_VALUES)
    return any(operations[at].is_smooth for at in later if flow.takes(at, Holds.ROWS) or operations[at].is_by_the_user)


def _in_a_loop(flow: Flow) -> list[int]:
    """Over the samples. The runs have other numbers of these operations, which therefore have no partners."""
    return [at for at in range(len(flow.whole.operations)) if at not in flow.paired]


def _lines_around(flow: Flow, reads: list[int]) -> keeping.Lines:
    operations = flow.whole.operations
    counting = [at for at in range(len(operations)) if flow.counts(at)] if reads else []
    return keeping.lines_in(code for at in (*reads, *counting) for code in operations[at].callers)


def _ends_a_loop(flow: Flow, deciding: Paired) -> bool:
    """As `if finished.all(): break` does. Without gradients, the number of rounds shows in no graph."""
    first_at: dict[int, int] = {}
    for at, (read, *_) in deciding.items():
        if read.use is Use.TESTED and flow.takes(at, Holds.A_TOTAL):
            a_round = range(first_at.setdefault(read.site, at), at)
            if any(flow.takes(each, Holds.ROWS) and flow.whole.operations[each].is_smooth for each in a_round):
                return True
    return False


def untried_padding(flow: Flow, tried: list[str], name: str) -> str:
    """In words, or "". Only unequal padding shows whether it counts, so `tried` notes the name once it has been."""
    if name in tried or not (differ := flow.paddings_that_differ()):
        return ""
    if not all(differ):
        return "pads its sequences to the longest, which was as long in each part as in the whole"
    tried.append(name)
    return ""


def _tells_python(flow: Flow, number: int, operations: tuple[Operation, ...]) -> bool:
    first, held = operations[0], flow.inputs[number][-1]
    if first.name != READ:
        return first.name in SELECTIONS and first.is_by_the_user and not any(each.number for each in operations)
    if held is Holds.A_SAMPLE:  # it stands for all, unless this is a loop over them
        return not flow.has_a_loop
    return held is Holds.A_TOTAL or isinstance(first.number, bool)


def _may_choose_otherwise(flow: Flow, number: int, means: list[Any]) -> bool:
    read = flow.whole.operations[number]
    if read.use is Use.CLAMPED:
        return flow.takes(number, Holds.A_TOTAL)
    return read.use is Use.TESTED and any(flow.may_lie_beyond_the_parts(each, means) for each in read.origins)


def may_come_from_numpy(flow: Flow, mean: Any) -> bool:
    """Then neither its mask nor its divisor can be seen."""
    reads = {at: each for at, each in enumerate(flow.whole.operations) if each.name in (READ, READ_BY_A_LIBRARY)}
    if not any(flow.takes(at, Holds.ROWS) for at in reads):
        return False
    if isinstance(mean, torch.Tensor):
        return _is_made_in_python(flow, flow.whole.behind_values([mean]))
    return isinstance(mean, float | np.floating) and not any(
        math.isclose(mean * factor, each.number) and not _is_made_in_python(flow, flow.whole.behind([at]))
        for at, each in reads.items()
        if isinstance(each.number, int | float)
        for factor in (1, flow.rows[0])
    )


def may_come_from_a_list(flow: Flow, logged: Any) -> bool:
    """A count of distinct values passes for a sum, and the size of the largest group for a constant."""
    operations = flow.whole.operations
    if isinstance(logged, torch.Tensor) and not _is_made_in_python(flow, flow.whole.behind_values([logged])):
        return False
    of_samples = {at for at in flow.paired if flow.takes(at, Holds.ROWS)}.union(_in_a_loop(flow))
    reads = [at for at in of_samples - flow.whole.handed_back if operations[at].name == READ]
    return not _lines_around(flow, reads).lead_to_no_log.issuperset(operations[at].line for at in reads)


def _is_made_in_python(flow: Flow, behind: set[int]) -> bool:
    has_come_from_there = any(flow.whole.operations[at].name == FROM_PYTHON for at in behind)
    return has_come_from_there and not any(flow.takes(at, Holds.ROWS) for at in behind)
