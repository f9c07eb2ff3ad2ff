"""Putting this process on its rank's device, and saying where it has landed."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import ray
import torch

from lightning_tune_dp._ranks.process import cards, environment
from lightning_tune_dp._ranks.process.layout import Device, Rank


@dataclass(frozen=True)
class RankProcess:
    """The running process of a rank, as errors and results name it."""

    rank: int
    node: str
    pid: int
    card: str
    uuid: str | None
    nccl_host: str | None = None
    """NCCL takes ranks whose `NCCL_HOSTID` differs for separate machines, and so lets them share a card."""
    build: tuple[int, ...] = ()
    """Of its card. From one seed, cards of another build fill a large tensor with other random numbers."""

    def __str__(self) -> str:
        return f"rank {self.rank} (node {self.node}, {self.card}, pid {self.pid})"


def this_process(rank: int, device: torch.device) -> RankProcess:
    node = ray.util.get_node_ip_address() if ray.is_initialized() else socket.gethostname()
    if device.type != "cuda":
        return RankProcess(rank, node, os.getpid(), "cpu", None)
    card = torch.cuda.get_device_properties(device)
    uuid, build = f"GPU-{card.uuid}", (card.major, card.minor, card.multi_processor_count)
    return RankProcess(rank, node, os.getpid(), cards.label(uuid), uuid, os.environ.get(environment.NCCL_HOST), build)


def to_torch(device: Device) -> torch.device:
    return torch.device("cpu") if device.index is None else torch.device("cuda", device.index)


def from_torch(device: torch.device) -> Device:
    return Device(device.index if device.type == "cuda" else None)


def take_card(rank: Rank) -> None:
    """The current device is per thread, and Tune runs each trial in a new one."""
    if (index := rank.device.index) is not None:
        torch.cuda.set_device(index)
        if rank.gpu_fraction < 1:
            total_gb = torch.cuda.get_device_properties(index).total_memory / cards.GB
            torch.cuda.set_per_process_memory_fraction(cards.cap_gb(rank.gpu_fraction, total_gb) / total_gb, index)


@contextmanager
def taken_by(rank: Rank) -> Iterator[torch.device]:
    """Take the rank's device and its share of the CPUs.

    Backward passes run in the calling thread. With a thread for the card, timing and each thread's own count of
    operations would decide the order of the collectives in them, and a rehearsal's trace would not see them.
    """
    take_card(rank)
    threads = torch.get_num_threads()
    torch.set_num_threads(rank.node.threads)
    try:
        variables = environment.read([environment.ORDER]) | {"OMP_NUM_THREADS": str(rank.node.threads)}
        with environment.changed(variables), torch.autograd.set_multithreading_enabled(False):
            yield to_torch(rank.device)
    finally:
        torch.set_num_threads(threads)
