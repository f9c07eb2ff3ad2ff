"""The call that this process is taking part in."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a process that has no call can ask for it without importing torch
    import torch

    from lightning_tune_dp._ranks.process.devices import RankProcess
    from lightning_tune_dp._ranks.process.layout import Layout, Rank
    from lightning_tune_dp._ranks.process.meter import Meter
    from lightning_tune_dp._ranks.transport.channel import Channel


@dataclass
class Call:
    layout: Layout
    own: Rank
    device: torch.device
    channel: Channel
    processes: list[RankProcess]
    backend: str
    in_trial: bool
    meter: Meter
    leave: Callable[[BaseException], None] = lambda error: None
    """Tell rank 0 of an error now, ahead of clean-up that may be slow or never end."""
    thread: int = field(default_factory=threading.get_ident)
    has_trainer: bool = False
    leftovers: dict[int, ExitStack] = field(default_factory=dict)
    """Changes to the user's objects, by their id, that outlast a Trainer's call and end with this one."""
    builds_its_own_model: bool = False
    """True under `run_on_ranks`. Otherwise the other ranks work on copies of what rank 0 holds."""

    @property
    def rank(self) -> int:
        return self.own.index

    @property
    def world_size(self) -> int:
        return self.own.world_size

    @property
    def process(self) -> RankProcess:
        return self.processes[self.rank]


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
        while call.leftovers:
            call.leftovers.popitem()[1].close()
