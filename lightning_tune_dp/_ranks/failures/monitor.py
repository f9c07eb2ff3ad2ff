"""What ranks tell rank 0 outside their collectives, and the verdict that it draws from that."""

import math
import selectors
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.failures import errors, exceptions, traces
from lightning_tune_dp._ranks.process.devices import RankProcess
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.connections import Connection, ConnectionClosedError

LEFT, KEPT_WAITING = "left", "kept waiting"
_SECONDS_TO_CLEAN_UP = 0.7
_SECONDS_BETWEEN_QUESTIONS = 0.2
_SECONDS_FOR_THE_CAUSE = 2.0
"""How long an echo waits for the failure behind it."""
SECONDS_UNTIL_A_WAIT_IS_SAID = 60
LOOKS_IN_A_TIMEOUT = 8


def say_waiting(seconds: float, reason: str) -> None:
    log.warning("Rank 0 has waited for %.0f s: %s.", seconds, reason)


def seconds_between_counts(timeout: timedelta) -> float:
    """How often a rank says how many NCCL collectives it has queued."""
    return min(1.0, timeout.total_seconds() / 8)


@dataclass(frozen=True)
class Whereabouts:
    stack: str
    in_channel: bool
    in_torch_collective: bool

    @classmethod
    def of(cls, thread: int, channel: Channel | None) -> "Whereabouts":
        frames = traceback.extract_stack(sys._current_frames()[thread])
        maybe_collective = any(part in frames[-1].filename for part in ("torch/distributed", "torch/autograd"))
        return cls(traces.of_stack(frames), channel is not None and channel.waiting, maybe_collective)


class Monitor:
    """Rank 0's view of the other ranks. One thread at a time uses it."""

    def __init__(self, connections: Mapping[int, Connection], tasks: Mapping[int, Any], timeout: timedelta) -> None:
        self.processes: dict[int, RankProcess] = {}
        self.kept_waiting = self._has_said_a_wait = False
        self.selector = selectors.DefaultSelector()
        self.connections, self._tasks, self._timeout = connections, tasks, timeout
        self._failures: dict[int, errors.Failure] = {}
        self._dead: list[int] = []
        self._left: set[int] = set()
        self._whereabouts: dict[int, Whereabouts] = {}
        self._counts: dict[int, int] = {}
        self._heard_at: dict[int, float] = {}
        self._behind: tuple[int, float] | None = None
        """The count of the slowest rank while others are ahead of it, and since when that is so."""
        self._late: list[int] = []
        self._asked_ray_at = time.monotonic()
        for rank, connection in connections.items():
            self.selector.register(connection, selectors.EVENT_READ, rank)

    @property
    def has_failure(self) -> bool:
        return bool(self._failures or self._dead)

    def listen(self, seconds: float) -> None:
        events = self.selector.select(seconds)
        for key, _ in events:
            if key.data is not None:
                self._read(key.data)
        if time.monotonic() - self._asked_ray_at > _SECONDS_BETWEEN_QUESTIONS:
            self._asked_ray_at = time.monotonic()
            self._ask_ray()

    def limit_waits(
        self, rank: int, connection: Connection, is_too_long: Callable[[float], bool] | None = None
    ) -> None:
        """From now on, that rank may keep rank 0 waiting on that connection for the timeout, or until `is_too_long`."""
        seconds = self._timeout.total_seconds()

        def after(waited: float) -> None:
            waited += 1e-6  # it is a sum of rounded parts
            if is_too_long(waited) if is_too_long else waited >= seconds:
                self.kept_waiting = True
            elif waited >= SECONDS_UNTIL_A_WAIT_IS_SAID and not self._has_said_a_wait:
                self._has_said_a_wait = True
                say_waiting(waited, f"{self._name(rank)} is busy elsewhere")

        connection.on_silence(
            seconds / max(math.ceil(seconds / SECONDS_UNTIL_A_WAIT_IS_SAID), LOOKS_IN_A_TIMEOUT), after
        )

    def compare_counts(self, own: int | None) -> None:
        """Our deadline for NCCL. A rank that waits for a collective blocks on some later read, where no timer runs."""
        now, seconds = time.monotonic(), self._timeout.total_seconds()
        if own is None or self._left or len(self._counts) < len(self.connections):
            return
        counts = {0: own} | self._counts
        least = min(counts.values())
        if least == max(counts.values()):
            self._behind = None
        elif self._behind is None or self._behind[0] != least:
            self._behind = least, now
        self._late = [rank for rank, heard_at in self._heard_at.items() if now - heard_at > seconds]
        if self._behind is not None and now - self._behind[1] > seconds:
            self._late = [rank for rank, count in counts.items() if count == least]
        self.kept_waiting |= bool(self._late)

    def _read(self, rank: int) -> None:
        try:
            message = self.connections[rank].receive_object()
        except ConnectionClosedError:
            self.selector.unregister(self.connections[rank])
            if rank not in self._left:
                self._dead.append(rank)
            return
        if isinstance(message, RankProcess):
            self.processes[rank] = message
        elif isinstance(message, errors.Failure):
            self._failures[rank] = message
        elif isinstance(message, Whereabouts):
            self._whereabouts[rank] = message
        elif isinstance(message, int):
            self._counts[rank], self._heard_at[rank] = message, time.monotonic()
        elif message == LEFT:
            self._left.add(rank)
        else:
            self.kept_waiting = True

    def _ask_ray(self) -> None:
        """A machine that vanishes closes no connection."""
        for rank, task in self._tasks.items():
            if rank not in self._left and ray.wait([task], timeout=0)[0]:
                try:
                    ray.get(task)
                except ray.exceptions.RayError:
                    self._dead.append(rank)

    def _listen_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and (remaining := deadline - time.monotonic()) > 0:
            self.listen(min(remaining, 0.2))

    def all_leave(self) -> bool:
        """Give the ranks a moment to clean up. Returns whether all did, and so are fit for another call."""
        self._listen_until(lambda: self._left.union(self._dead).issuperset(self.connections), _SECONDS_TO_CLEAN_UP)
        return self._left.issuperset(self.connections)

    def verdict(
        self, classes: Sequence[type], own_error: BaseException | None, own_whereabouts: Whereabouts | None
    ) -> BaseException:
        """The first cause of the trouble. Rank 0 gives either the echo that it got, or where it still is."""
        self._listen_until(lambda: self._cause(classes) is not None, _SECONDS_FOR_THE_CAUSE)
        if (cause := self._cause(classes)) is not None:
            return cause
        timed_out = any(failure.timeout for failure in self._failures.values())
        if self.kept_waiting or timed_out or (own_error is not None and errors.is_timeout(own_error)):
            return self._who_hangs(own_whereabouts, own_error)
        if own_error is not None and not errors.blames_a_peer(own_error):
            return own_error
        for rank, failure in sorted(self._failures.items(), key=lambda entry: entry[1].blames_a_peer):
            return failure.rebuild(self._name(rank), classes)
        return own_error or RuntimeError("The ranks lost contact with each other.")

    def _cause(self, classes: Sequence[type]) -> BaseException | None:
        for rank, failure in self._failures.items():
            if not failure.echo:
                return failure.rebuild(self._name(rank), classes)
        for rank in self._dead:
            return exceptions.ProcessDiedError.of(self._name(rank))
        return None

    def _who_hangs(self, own_whereabouts: Whereabouts | None, own_error: BaseException | None) -> TimeoutError:
        asked = [rank for rank in self.connections if rank not in self._failures]
        for rank in asked:
            with suppress(ConnectionClosedError):
                self.connections[rank].send(b"")
        self._listen_until(lambda: len(self._whereabouts) == len(asked), _SECONDS_FOR_THE_CAUSE)
        silent = Whereabouts("  (it does not answer: it is stopped, or stuck in native code)", False, False)
        found = {0: own_whereabouts} if own_whereabouts else {}
        found |= {rank: self._whereabouts.get(rank, silent) for rank in asked}
        absent = {rank: where for rank, where in found.items() if not where.in_channel}
        absent = {rank: where for rank, where in absent.items() if not where.in_torch_collective} or absent
        absent = {rank: found[rank] for rank in self._late if rank in found} or absent
        waited = f"The ranks waited for longer than the timeout of {self._timeout.total_seconds():g} s"
        advice = "If nothing is stuck and the work is just slow, pass a longer `timeout=timedelta(...)`."
        if not absent:
            stacks = {rank: where.stack for rank, where in found.items()}
            stacks |= {rank: failure.error.trace for rank, failure in self._failures.items()}
            stacks |= {0: traces.of_error(own_error)} if own_error else {}
            rule = "all in different collectives. Every rank must make the same ones"
            return TimeoutError(f"{waited}, {rule}.\n{self._list(stacks)}")
        stacks = {rank: where.stack for rank, where in absent.items()}
        late = " and ".join(f"rank {rank}" for rank in absent)
        return TimeoutError(f"{waited} for {late}. {advice}\n{self._list(stacks)}")

    def _list(self, stacks: Mapping[int, str]) -> str:
        return "\n".join(f"{self._name(rank)} was at:\n{stack}" for rank, stack in sorted(stacks.items()))

    def _name(self, rank: int) -> str:
        return str(self.processes.get(rank, f"rank {rank}"))
