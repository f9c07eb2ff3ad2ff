"""Which samples of a step go to which rank. Plain values, with no torch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import Any


@dataclass(frozen=True)
class Share:
    """One rank's part of a step."""

    indices: Sequence[Any]
    """Never empty. A rank with no samples of its own gets some of another's, to run the step on."""
    samples: int
    """0 in that case."""


def split(batch: Sequence[Any], ranks: int, smallest: int = 1) -> list[Sequence[Any]]:
    """Consecutive slices of nearly equal size. Ranks at the end get nothing rather than fewer than `smallest`."""
    used = max(1, min(ranks, len(batch) // smallest))
    size, extra = divmod(len(batch), used)
    edges = accumulate((size + (rank < extra) for rank in range(used)), initial=0)
    return [batch[start:end] for start, end in pairwise(edges)]


def share_of(parts: Sequence[Sequence[Any]], rank: int) -> Share:
    return Share(parts[rank], len(parts[rank])) if rank < len(parts) else Share(parts[-1], 0)


def cut(samples: int, size: int, smallest: int = 1) -> list[range]:
    """Code that is used to several samples, as with `squeeze()` or BatchNorm, is spared a single one at the end."""
    edges = [*range(0, samples, size), samples]
    if len(edges) > 2 and samples % size == 1:
        if size > 2:
            edges[-2] -= 1
        elif smallest > 1:
            del edges[-2]
    return [range(start, end) for start, end in pairwise(edges)]


def own_or_stand_in(pieces: list[list[range]], rank: int) -> list[range]:
    return pieces[rank] or [next(theirs for theirs in reversed(pieces) if theirs)[-1]]


@dataclass(frozen=True)
class Dealer:
    """Turns the batches that one device would see into steps, each a list of the ranks' parts."""

    ranks: int
    split_batches: bool
    smallest: int = 1
    may_regroup: bool = False
    """Whether the batches are mere runs of samples, which a short last step may divide anew."""
    drop_last: bool = False
    smallest_piece: int = 1
    """What the model needs. Unlike `smallest`, it does not depend on the number of ranks."""

    def pieces(self, samples: int, size: int | None) -> list[list[range]]:
        """For each rank a run of consecutive pieces. Without a size, its slice is its one piece."""
        runs: list[Any]
        if size is None:
            runs = [[span] for span in split(range(samples), self.ranks, self.smallest)]
        else:
            runs = split(cut(samples, size, self.smallest_piece), self.ranks)
        return [*map(list, runs), *([] for _ in range(self.ranks - len(runs)))]

    def steps(self, batches: Iterable[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
        """Reads no sooner than it must, since a sampler's random state depends on how far it was read."""
        if self.split_batches:
            yield from (split(batch, self.ranks, self.smallest) for batch in batches)
            return
        remaining, is_first = iter(batches), True
        while parts := list(islice(remaining, self.ranks)):
            if self.drop_last and len(parts) < self.ranks and not is_first:
                return
            if self.may_regroup and (len(parts) < self.ranks or len(parts[-1]) < len(parts[0])):
                parts = split([sample for part in parts for sample in part], self.ranks, self.smallest)
            is_first = False
            yield parts

    def count_steps(self, batches: int) -> int:
        if self.split_batches:
            return batches
        full, rest = divmod(batches, self.ranks)
        return full + (rest > 0 and not (self.drop_last and full))
