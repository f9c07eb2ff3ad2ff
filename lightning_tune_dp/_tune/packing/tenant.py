"""In a trial's process: reports to the search's usher, obeys it, and finds out when the trial must start again.

Reports and orders go through Ray's key-value store, so neither side ever waits for the other.
"""

import json
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import psutil
import ray

from lightning_tune_dp._ranks import call
from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._ranks.process import cards, host, importing
from lightning_tune_dp._tune.packing.measurements import MORE_ROOM_GB, Order, Report
from lightning_tune_dp._tune.packing.steps import Steps

PREFIX = "lightning_tune_dp seat "
REPORTS, ORDERS, IN_PIECES = "report of ", "order for ", "in pieces under "
_OPTIMIZERS = "torch.optim.optimizer"
_SECONDS_BETWEEN_REPORTS = 0.25
_SECONDS_BETWEEN_LOOKS_AT_THE_CARD = 2.0
_SECONDS_UNTIL_IDLE = 1.0
_SECONDS_FOR_MEMORY_TO_COME_BACK = 10.0
"""From a neighbour that has left."""
_SECONDS_TO_MOVE = 10.0
"""About what a new process costs."""


class NeedsRoomError(RuntimeError):
    """Tells the driver to run the trial again, alone on a device. It is no failure."""


class Leaving(BaseException):
    """It passes through the user's `except Exception`."""


class Tenant:
    def __init__(self, name: str) -> None:
        self._name, self._pid, self.order = name, os.getpid(), Order()
        self._card = next(map(str, ray.get_gpu_ids()), None)
        self.needs_pieces = self.pieces_might_help = self.is_leaving = False
        self._trial = self._reason_to_leave = ""
        self._steps, self._load = Steps(), host.Load()
        self._has_trained = self._is_waiting = self._counts_steps = False
        self._ended_at = self._cramped_at = self._look_at = -math.inf
        self._saved_at = self._loss = 0.0
        self._failed_allocations = 0
        self._measured = Report()
        self._talking = threading.Lock()
        threading.Thread(target=self._keep_talking, name="lightning_tune_dp tenant", daemon=True).start()

    @contextmanager
    def running(self, trial: str) -> Iterator[None]:
        """Raises `NeedsRoomError` in place of any result or error that the trial's neighbours may have caused."""
        if not self._counts_steps:
            importing.once_imported(_OPTIMIZERS, self._count_steps)
        self.needs_pieces, self.pieces_might_help = bool(ray_internals.read(self._key_of(trial))), False
        with self._talking:
            cards.forget_peak()
            self._failed_allocations, self._look_at = cards.failed_allocations(), -math.inf
            self._trial, self._steps, self._reason_to_leave = trial, Steps(), ""
            self._saved_at, self._loss, self._measured = time.monotonic(), 0.0, replace(self._measured, card_gb=0.0)
        self._talk()
        try:
            try:
                yield
            except Exception as error:
                self.judge(error)
                raise
            self.judge()
        except Leaving:
            raise NeedsRoomError(f"Trial {trial} {self._reason_to_leave}.") from None
        finally:
            with self._talking:
                self._trial, self._steps, self._ended_at = "", Steps(), time.monotonic()

    def _key_of(self, trial: str) -> str:
        return f"{IN_PIECES}{self._name.rpartition('/')[0]}/{trial}"

    # Running out of memory

    def judge(self, error: BaseException | None = None) -> None:
        """Before a result counts, with the error that the trial has ended in. It may also have caught one itself."""
        ran_out = error is not None and "torch" in sys.modules and _is_about_memory(error)
        if ran_out or cards.failed_allocations() > self._failed_allocations:
            self._talk(has_run_out=True)
        if ran_out and self.pieces_might_help and not (self.needs_pieces or self._reason_to_leave):
            ray_internals.post(self._key_of(self._trial), "1")
            self._reason_to_leave = "ran out of memory with its card to itself, and starts again in pieces"
        self._leave_if_due()

    def leave_if_cramped(self) -> None:
        """For a trial that has just run out of memory."""
        self._talk(has_run_out=True)
        self._leave_if_due()

    def _leave_if_due(self) -> None:
        if self._reason_to_leave:
            self.is_leaving = True
            raise Leaving

    # Steps

    def _count_steps(self) -> None:
        if not self._counts_steps:
            self._counts_steps = True
            sys.modules[_OPTIMIZERS].register_optimizer_step_post_hook(self._after_a_step)

    def _after_a_step(self, *_: Any) -> None:
        if sys.modules["torch"].compiler.is_compiling() or not self._trial or os.getpid() != self._pid:
            return
        now, last = time.monotonic(), self._steps.counted[2]
        self._steps.note(now)
        self._has_trained = True
        self._bear(now - (last or now))
        if self.order.must_wait:
            self._wait()

    def _wait(self) -> None:
        self._is_waiting = True
        try:
            while self.order.must_wait:
                time.sleep(0.05)
                self._saved_at += 0.05
                self._bear(0.05)
        finally:
            self._is_waiting = False
            self._steps.skip_to(time.monotonic())

    def _bear(self, seconds: float) -> None:
        """Nobody knows how long a trial will last. So it moves once staying has cost as much as moving would."""
        self._loss = self._loss + seconds * self.order.needless_loss if self.order.needless_loss else 0.0
        if self._loss > _SECONDS_TO_MOVE + time.monotonic() - self._saved_at:
            self._reason_to_leave = "is slowed by its neighbours, and starts again on a device that stands idle"
        self._leave_if_due()

    def note_checkpoint(self, *, is_ours: bool) -> None:
        """The function may never load one of its own, and Tune would count on from it all the same."""
        self._saved_at = time.monotonic() if is_ours else -math.inf

    # Talking

    def _keep_talking(self) -> None:
        while True:
            with suppress(ray.exceptions.RayError):  # the head is busy or restarting
                self._talk()
            time.sleep(_SECONDS_BETWEEN_REPORTS)

    def _talk(self, *, has_run_out: bool = False) -> None:
        """A shortage is judged at once, since the neighbour that has caused it may soon be gone."""
        with self._talking:
            failures = cards.failed_allocations()
            has_run_out, self._failed_allocations = has_run_out or failures > self._failed_allocations, failures
            if self._card is not None and (has_run_out or time.monotonic() > self._look_at):
                self._look_at_the_card(self._card)
            ray_internals.post(f"{REPORTS}{self._name}", json.dumps(asdict(self._report())))
            had_company = self.order.has_company
            self.order = Order(**json.loads(ray_internals.read(f"{ORDERS}{self._name}") or "{}"))
            if had_company or self.order.has_company:
                self._cramped_at = time.monotonic()
            is_cramped = time.monotonic() - self._cramped_at < _SECONDS_FOR_MEMORY_TO_COME_BACK
            if has_run_out and is_cramped and self._trial and not self.order.is_exclusive:
                self._reason_to_leave = "ran out of memory beside other work, and starts again on the emptiest card"

    def _look_at_the_card(self, name: str) -> None:
        card, self._look_at = cards.called(name), time.monotonic() + _SECONDS_BETWEEN_LOOKS_AT_THE_CARD
        self._measured = replace(self._measured, card_free_gb=card.free_gb if card else 0.0)
        own_gb = cards.reserved_by_torch_gb() + cards.CONTEXT_GB
        if card and card.total_gb - card.free_gb - own_gb > MORE_ROOM_GB:
            self._cramped_at = time.monotonic()

    def _report(self) -> Report:
        now, last, (steps, seconds, last_step_at) = time.monotonic(), self._measured, self._steps.counted
        if self._card is not None:
            last = replace(last, card_gb=max(last.card_gb, cards.peak_of_torch_gb() + cards.CONTEXT_GB))
        this_call, (own_cores, idle_cores) = call.current(), self._load.read(is_at_work=steps > last.steps)
        is_in_use = bool(self._trial) or now - self._ended_at < _SECONDS_UNTIL_IDLE
        self._measured = replace(
            last,
            at=now,
            trial=self._trial,
            steps=steps,
            seconds=seconds,
            last_step_at=last_step_at,
            is_working=self._has_trained and is_in_use and not self._is_waiting,
            ranks=this_call.world_size if this_call else 1,
            host_gb=psutil.Process().memory_info().rss / cards.GB,
            cores=own_cores,
            host_free_gb=host.room_gb(),
            idle_cores=idle_cores,
        )
        return self._measured


def _is_about_memory(error: BaseException) -> bool:
    """Or was raised while such an error was being handled."""
    from lightning_tune_dp._ranks.failures import memory

    earlier = error.__cause__ or error.__context__
    return memory.ran_out(error) or (earlier is not None and _is_about_memory(earlier))


@cache
def of_this_process() -> Tenant | None:
    """None unless an usher has seated it."""
    name = ray.get_runtime_context().get_actor_name() or ""
    return Tenant(name) if name.startswith(PREFIX) else None
