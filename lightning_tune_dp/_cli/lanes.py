"""Lay trials out on the rows of a timeline: one row for each card, or for each CPU rank that ran at the same time."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from lightning_tune_dp._cli.search_log import Attempt, Card, Trial

_ROUNDING = 1e-6
_SHORTEST_PAUSE = 2.0
"""In seconds. A running study hands a process its next trial sooner, and a new run takes longer to start one."""


@dataclass(frozen=True)
class Bar:
    """One rank of one attempt, or a loan. `offset` and `height` are shares of the row, counted from its top."""

    trial: Trial
    attempt: Attempt
    offset: float
    height: float

    @property
    def is_borrowed(self) -> bool:
        return not any(self.attempt is each for each in self.trial.attempts)


@dataclass(frozen=True)
class Row:
    card: Card
    label: str
    bars: tuple[Bar, ...]

    @property
    def most_at_once(self) -> int:
        changes = sorted(each for bar in self.bars for each in ((bar.attempt.start, 1), (bar.attempt.end, -1)))
        return max(accumulate(change for _, change in changes))


def without_pauses(trials: Sequence[Trial]) -> tuple[Sequence[Trial], list[tuple[float, float]]]:
    """Close the gaps between the runs of a study. Returns the moved trials, and each pause's new time and its length.

    The records do not say which run a trial was in, so a pause is a time with no trial at all. Under Tune such a time
    is the start of an actor, which is a cost of the search.
    """
    attempts = sorted((each for trial in trials for each in trial.attempts), key=lambda attempt: attempt.start)
    if not attempts or not any(trial.mode for trial in trials):
        return trials, []
    pauses, shifts, shift, end = [], {}, 0.0, attempts[0].start
    for attempt in attempts:
        if (gap := attempt.start - end) > _SHORTEST_PAUSE:
            pauses.append((end - shift, gap))
            shift += gap
        shifts[attempt.start], end = shift, max(end, attempt.end)
    moved = [
        replace(trial, attempts=tuple(_earlier(each, shifts[each.start]) for each in trial.attempts))
        for trial in trials
    ]
    return moved, pauses


def _earlier(attempt: Attempt, seconds: float) -> Attempt:
    loans = tuple(_earlier(loan, seconds) for loan in attempt.loans)
    return replace(attempt, start=attempt.start - seconds, end=attempt.end - seconds, loans=loans)


def lay_out(trials: Iterable[Trial]) -> list[Row]:
    """Return the rows by node, then by card. No two bars overlap."""
    holders: dict[Card, list[tuple[Trial, Attempt]]] = defaultdict(list)
    for trial in trials:
        for attempt in (stay for each in trial.attempts for stay in (each, *each.loans)):
            for card in attempt.cards:
                holders[card].append((trial, attempt))

    several_nodes = len({card.node for card in holders}) > 1
    rows = []
    for card in sorted(holders, key=lambda card: (_natural(card.node), card.is_cpu, _natural(card.name))):
        bars = _stack(card, holders[card])
        depth = max(1.0, *(bar.offset + bar.height for bar in bars))
        label = f"{card.node} {card.name}" if several_nodes else card.name
        if card.is_cpu:
            for lane in range(round(depth)):
                in_lane = tuple(replace(bar, offset=0.0) for bar in bars if round(bar.offset) == lane)
                rows.append(Row(card, f"{label} {lane}", in_lane))
        else:
            # Shares of unequal size can leave gaps too small to reuse, so the stack may be deeper than the card.
            fitted = tuple(replace(bar, offset=bar.offset / depth, height=bar.height / depth) for bar in bars)
            rows.append(Row(card, label, fitted))
    return rows


def time_range(rows: Sequence[Row]) -> tuple[float, float]:
    """Return the first start and the last report."""
    attempts = [bar.attempt for row in rows for bar in row.bars]
    return min(attempt.start for attempt in attempts), max(attempt.end for attempt in attempts)


def busy_share(rows: Sequence[Row], seconds: float) -> float:
    """Return how much of `seconds` the rows were held for after start-up. A quarter of a card counts as that."""
    return sum(_held_seconds(row) for row in rows) / (len(rows) * seconds) if seconds > 0 else 0.0


def _held_seconds(row: Row) -> float:
    changes = []
    for bar in row.bars:
        share = _share(row.card, bar.attempt)
        changes += [(bar.attempt.start + bar.attempt.start_up, share), (bar.attempt.end, -share)]
    held = load = previous = 0.0
    for time, change in sorted(changes):
        # Clocks differ between nodes, so consecutive holders can seem to overlap.
        held += min(load, 1.0) * (time - previous)
        load, previous = load + change, time
    return held


def _stack(card: Card, holders: list[tuple[Trial, Attempt]]) -> list[Bar]:
    """Put each holder in the first gap that is free when it starts."""
    bars: list[Bar] = []
    running: list[Bar] = []
    for trial, attempt in sorted(holders, key=lambda holder: holder[1].start):
        running = [bar for bar in running if bar.attempt.end > attempt.start]
        offset, height = 0.0, _share(card, attempt)
        for other in sorted(running, key=lambda bar: bar.offset):
            if offset + height <= other.offset + _ROUNDING:
                break
            offset = other.offset + other.height
        bars.append(Bar(trial, attempt, offset, height))
        running.append(bars[-1])
    return bars


def _share(card: Card, attempt: Attempt) -> float:
    return 1.0 if card.is_cpu else attempt.gpu_fraction


def _natural(text: str) -> str:
    """A sort key that puts gpu2 before gpu10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), text)
