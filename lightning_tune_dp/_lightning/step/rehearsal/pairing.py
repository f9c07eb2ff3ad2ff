"""Which operations of a rehearsal's runs are the same ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from lightning_tune_dp._lightning.step.rehearsal.trace import Operation, Trace

Paired = dict[int, tuple[Operation, ...]]
"""By their numbers in the first run, in order."""


def side_by_side(traces: Sequence[Trace]) -> Paired:
    """Of a loop over the samples, only the rounds at the runs' start or end are among them."""
    count, start = len(traces[0].operations), _while_alike(trace.operations for trace in traces)
    end = _while_alike(reversed(trace.operations[len(start) :]) for trace in traces)
    found = dict(enumerate(start)) | dict(enumerate(reversed(end), count - len(end)))
    return found if len(found) == count else dict(sorted((found | _by_site(traces)).items()))


def _while_alike(runs: Iterable[Iterable[Operation]]) -> list[tuple[Operation, ...]]:
    return list(takewhile(lambda row: len({each.name for each in row}) == 1, zip(*runs, strict=False)))


def _by_site(traces: Sequence[Trace]) -> Paired:
    """Those of each place in the code that all runs have passed equally often."""
    numbers: defaultdict[tuple[int, str], list[list[int]]] = defaultdict(lambda: [[] for _ in traces])
    for run, trace in enumerate(traces):
        for number, operation in enumerate(trace.operations):
            numbers[operation.site, operation.name][run].append(number)
    rows = (row for runs in numbers.values() if len(set(map(len, runs))) == 1 for row in zip(*runs, strict=True))
    return {row[0]: tuple(trace.operations[at] for trace, at in zip(traces, row, strict=True)) for row in rows}
