"""Where the ranks of a call sit. Plain values, with no Ray and no torch."""

from dataclasses import dataclass, replace
from functools import cached_property


@dataclass(frozen=True)
class Node:
    """Ranks that share a machine and one `CUDA_VISIBLE_DEVICES`."""

    devices: tuple[int | None, ...]
    """For each rank its CUDA index under that mask, or None for the CPU."""
    threads: int = 1
    bundle: int | None = None
    """Its bundle in the trial's placement group. None outside a trial."""
    elsewhere: str | None = None
    """Ray's id of the machine, unless it is that of rank 0."""
    gpus_to_claim: float = 0
    """Ray names a bundle's cards only to an actor that takes them. Rank 0 already holds those of its own node."""


@dataclass(frozen=True)
class Seat:
    """One rank's place in a layout."""

    rank: int
    local_rank: int
    node_rank: int
    world_size: int
    node: Node
    gpu_fraction: float

    @property
    def device_index(self) -> int | None:
        return self.node.devices[self.local_rank]


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered node by node.

    With two nodes whose masks are "6,3" and "0,1", rank 0 is `cuda:0` on card 6, rank 1 is `cuda:1` on card 3, and
    ranks 2 and 3 are `cuda:0` and `cuda:1` on cards 0 and 1 of the second node.
    """

    nodes: tuple[Node, ...]
    gpu_fraction: float = 1.0

    @cached_property
    def seats(self) -> tuple[Seat, ...]:
        places = [(local, index, node) for index, node in enumerate(self.nodes) for local in range(len(node.devices))]
        return tuple(
            Seat(rank, local, index, len(places), node, self.gpu_fraction)
            for rank, (local, index, node) in enumerate(places)
        )

    @property
    def world_size(self) -> int:
        return len(self.seats)

    @property
    def on_gpu(self) -> bool:
        return self.nodes[0].devices[0] is not None

    def first_rank_only(self) -> "Layout":
        node = self.nodes[0]
        return replace(self, nodes=(replace(node, devices=node.devices[:1], threads=node.threads * len(node.devices)),))

    @property
    def on_one_machine(self) -> bool:
        return all(node.elsewhere is None for node in self.nodes)


def ranks_on(count: int, *, gpu: bool) -> tuple[int | None, ...]:
    """The `devices` of a node whose ranks take its first `count` cards, or the CPU."""
    return tuple(range(count)) if gpu else (None,) * count
