"""Which samples of a step go to which rank. Plain values, with no torch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import Any


@dataclass(frozen=True)
class Share:
    """One rank's part of a step."""

    samples: Sequence[Any]
    """Never empty. A rank with no samples of its own gets some of another's, in case it must run the step."""
    weight: float
    """The factor for its mean loss that makes the average over the ranks the mean over all samples. 0 if idle."""


def split(batch: Sequence[Any], ranks: int, smallest: int = 1) -> list[Sequence[Any]]:
    """Consecutive slices of nearly equal size. Ranks at the end get nothing rather than fewer than `smallest`."""
    used = max(1, min(ranks, len(batch) // smallest))
    size, extra = divmod(len(batch), used)
    edges = accumulate((size + (rank < extra) for rank in range(used)), initial=0)
    return [batch[start:end] for start, end in pairwise(edges)]


def share_of(parts: Sequence[Sequence[Any]], rank: int, ranks: int) -> Share:
    if rank >= len(parts):
        return Share(parts[-1], 0.0)
    return Share(parts[rank], len(parts[rank]) * ranks / sum(map(len, parts)))


@dataclass(frozen=True)
class Dealer:
    """Turns the batches that one device would see into steps, each a list of the ranks' parts."""

    ranks: int
    split_batches: bool
    smallest: int = 1
    may_regroup: bool = False
    """Whether the batches are mere runs of samples, which a short last step may divide anew."""
    drop_last: bool = False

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


def interleave(shards: Sequence[Sequence[Any]]) -> list[Any]:
    """Undo the dealing of evaluation, in which batch i goes to rank i % N."""
    return [shard[turn] for turn in range(max(map(len, shards))) for shard in shards if turn < len(shard)]
