"""Which rank of a call runs where. Plain values, with no Ray and no torch."""

from dataclasses import dataclass, replace
from functools import cached_property


@dataclass(frozen=True)
class Device:
    """What one rank computes on."""

    index: int | None
    """Its CUDA index under the rank's mask, or None for the CPU."""
    mask: str | None = None
    """A `CUDA_VISIBLE_DEVICES` for this rank alone. By default it has that of its node's first rank, which keeps the
    mask that it was started with."""


@dataclass(frozen=True)
class Node:
    """The ranks that one reservation holds on one machine."""

    devices: tuple[Device, ...]
    threads: int = 1
    """For each rank."""
    bundle: int | None = None
    """Its bundle in the trial's placement group. None outside a trial."""
    remote_id: str | None = None
    """Ray's id of the machine, unless it is that of rank 0."""
    gpus_to_claim: float = 0
    """Ray names a bundle's cards only to an actor that takes them. Rank 0 already holds those of its own node."""

    def __post_init__(self) -> None:
        if self.devices[0].mask is not None:
            raise ValueError("A node's first rank cannot be given a mask, since CUDA may already have read its own.")


@dataclass(frozen=True)
class Rank:
    """One rank of a layout."""

    index: int
    local_rank: int
    node_rank: int
    world_size: int
    node: Node
    gpu_fraction: float

    @property
    def device(self) -> Device:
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
    def ranks(self) -> tuple[Rank, ...]:
        each = [(local, index, node) for index, node in enumerate(self.nodes) for local in range(len(node.devices))]
        return tuple(
            Rank(index, local_rank, node_rank, len(each), node, self.gpu_fraction)
            for index, (local_rank, node_rank, node) in enumerate(each)
        )

    @property
    def world_size(self) -> int:
        return len(self.ranks)

    @property
    def on_gpu(self) -> bool:
        return self.nodes[0].devices[0].index is not None

    def first_rank_only(self) -> "Layout":
        node = self.nodes[0]
        return replace(self, nodes=(replace(node, devices=node.devices[:1], threads=node.threads * len(node.devices)),))

    @property
    def on_one_machine(self) -> bool:
        return all(node.remote_id is None for node in self.nodes)


def first_devices(count: int, *, gpu: bool) -> tuple[Device, ...]:
    """The `devices` of a node whose ranks take its first `count` cards, or the CPU."""
    return tuple(Device(index if gpu else None) for index in range(count))
