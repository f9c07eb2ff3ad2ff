"""The call that this process is taking part in."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import ray
import torch

from lightning_tune_dp._ranks.process import cards, environment
from lightning_tune_dp._ranks.process.layout import Layout, Seat
from lightning_tune_dp._ranks.process.meter import Meter
from lightning_tune_dp._ranks.transport.channel import Channel


@dataclass(frozen=True)
class Place:
    """Where a rank really is."""

    rank: int
    node: str
    pid: int
    card: str
    uuid: str | None
    nccl_host: str | None = None
    """NCCL takes ranks whose `NCCL_HOSTID` differs for separate machines, and so lets them share a card."""

    def __str__(self) -> str:
        return f"rank {self.rank} (node {self.node}, {self.card}, pid {self.pid})"


def locate(rank: int, device: torch.device) -> Place:
    node = ray.util.get_node_ip_address() if ray.is_initialized() else socket.gethostname()
    if device.type != "cuda":
        return Place(rank, node, os.getpid(), "cpu", None)
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    return Place(rank, node, os.getpid(), cards.label(uuid), uuid, os.environ.get(environment.NCCL_HOST))


@dataclass
class Call:
    layout: Layout
    seat: Seat
    device: torch.device
    channel: Channel
    places: list[Place]
    backend: str
    in_trial: bool
    meter: Meter
    leave: Callable[[BaseException], None] = lambda error: None
    """Tell rank 0 of an error now, ahead of clean-up that may be slow or never end."""
    thread: int = field(default_factory=threading.get_ident)
    has_trainer: bool = False
    exchange: Callable[[Any, str], dict[int, Any]] | None = None
    """A Trainer's own way to gather values, which knows which ranks to wait for."""
    builds_its_own_model: bool = False
    """True under `run_on_ranks`. Otherwise the other ranks work on copies of what rank 0 holds."""

    @property
    def place(self) -> Place:
        return self.places[self.seat.rank]


_current: Call | None = None


def current() -> Call | None:
    return _current


@contextmanager
def taking_part(call: Call) -> Iterator[None]:
    global _current
    _current = call
    try:
        yield
    finally:
        _current = None


def device_of(seat: Seat) -> torch.device:
    return torch.device("cpu") if seat.device_index is None else torch.device("cuda", seat.device_index)


def take_card(seat: Seat) -> None:
    """The current device is per thread, and Tune runs each trial in a new one."""
    if seat.device_index is not None:
        torch.cuda.set_device(seat.device_index)
        if seat.gpu_fraction < 1:
            torch.cuda.set_per_process_memory_fraction(seat.gpu_fraction, seat.device_index)


@contextmanager
def seated(seat: Seat) -> Iterator[torch.device]:
    """Take the seat's device and its share of the CPUs."""
    take_card(seat)
    threads = torch.get_num_threads()
    torch.set_num_threads(seat.node.threads)
    variables = environment.read(["CUDA_DEVICE_ORDER"])  # Lightning sets it, too late for this process but not the next
    variables["OMP_NUM_THREADS"] = str(seat.node.threads)
    try:
        with environment.changed(variables):
            yield device_of(seat)
    finally:
        torch.set_num_threads(threads)
