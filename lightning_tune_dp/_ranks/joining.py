"""The start of a call as rank 0 lives it: handing it to the pool, and waiting until each rank has dialled in."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from typing import Any

import psutil
import ray

from lightning_tune_dp._ranks import call, follower, pool
from lightning_tune_dp._ranks.failures import monitor
from lightning_tune_dp._ranks.internals import trial_facts
from lightning_tune_dp._ranks.process.process_state import ProcessState
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._ranks.transport import group
from lightning_tune_dp._ranks.transport.connections import Connection, Listener

_SECONDS_FOR_A_PROCESS = 20
_SECONDS_FOR_IMPORTS = 90
"""On top of the timeout, for a new rank at work. So a timeout that suits the steps need not allow for a start."""


def invite(
    this_call: call.Call, rendezvous: group.Rendezvous, stack: ExitStack
) -> tuple[list[Connection], monitor.Monitor]:
    """Ranks that died while idle are replaced."""
    layout = this_call.layout
    state, random_state = ProcessState.capture(), RandomState.capture(this_call.device)
    of_the_trial = trial_facts.capture()
    for is_last_try in (False, True):
        with closing(Listener(rendezvous.host)) as listener:
            tasks = {
                rank: actor.take_part.remote(
                    follower.Invitation(
                        rank,
                        layout,
                        listener.address,
                        rendezvous,
                        state,
                        random_state,
                        this_call.in_trial,
                        of_the_trial,
                    )
                )
                for rank, actor in pool.followers_for(layout).items()
            }
            try:
                connections = _accept_all(listener, tasks, rendezvous.timeout, stack)
            except (TimeoutError, _LostError) as error:
                pool.dismiss()
                if is_last_try or isinstance(error, TimeoutError):
                    raise
                continue
        statuses = {rank: connections[rank, follower.STATUS] for rank in tasks}
        followers = monitor.Monitor(statuses, tasks, rendezvous.timeout)
        stack.callback(followers.selector.close)
        return [connections[rank, follower.CHANNEL] for rank in tasks], followers
    raise AssertionError("unreachable")


class Patience:
    """How long one rank may hold up the start of a call."""

    def __init__(self, rank: int, timeout: timedelta) -> None:
        self._rank, self._seconds = rank, timeout.total_seconds()
        self._work: object = None
        self._looked_at = self._worked_at = time.monotonic()
        self.is_idle = False
        """For all of the timeout."""

    def is_over(self, waited: float) -> bool:
        stage, now = pool.stage_of(self._rank), time.monotonic()
        if stage is pool.Stage.NEW and now - self._looked_at > self._seconds / (2 * monitor.LOOKS_IN_A_TIMEOUT):
            before, self._work, self._looked_at = self._work, _work_of(pool.process_of(self._rank)), now
            if self._work != before:
                self._worked_at = now
            self.is_idle = min(waited, now - self._worked_at) >= self._seconds
        extra = {pool.Stage.WARM: 0, pool.Stage.NEW: _SECONDS_FOR_IMPORTS, pool.Stage.UNSTARTED: _SECONDS_FOR_A_PROCESS}
        return self.is_idle or waited >= self._seconds + extra[stage]

    def __str__(self) -> str:
        reasons = {
            pool.Stage.UNSTARTED: "has not been given a process by Ray (see `ray status`)",
            pool.Stage.NEW: "is still importing your modules",
            pool.Stage.WARM: "does not answer, so it is stopped or stuck",
        }
        idle = "does no work on its imports, so it is stopped or stuck"
        return f"rank {self._rank} {idle if self.is_idle else reasons[pool.stage_of(self._rank)]}"


def _work_of(process: psutil.Process | None) -> object:
    """A value that stays the same only while the process is known to do nothing.

    Ray's threads are never quite idle, so of its own only the main one counts. A child may be a compiler.
    """
    with suppress(psutil.Error):
        if process is not None and process.status() not in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
            main = [thread for thread in process.threads() if thread.id == process.pid]
            if main:  # only Linux names it
                return main, [child.cpu_times() for child in process.children(recursive=True)]
    return object()


class _LostError(RuntimeError):
    pass


def _accept_all(
    listener: Listener, tasks: Mapping[int, Any], timeout: timedelta, stack: ExitStack
) -> dict[tuple[int, int], Connection]:
    connections: dict[tuple[int, int], Connection] = {}
    began, has_said = time.monotonic(), False
    patience = {rank: Patience(rank, timeout) for rank in tasks}
    while missing := [patience[rank] for rank in tasks if (rank, follower.STATUS) not in connections]:
        if (caller := listener.accept(0.05)) is not None:
            rank, purpose, connection = caller
            connections[rank, purpose] = stack.enter_context(closing(connection))
            continue
        _check_none_is_lost(tasks)
        waited = time.monotonic() - began
        if late := [each for each in missing if each.is_over(waited)]:
            raise TimeoutError(
                f"After {waited:.0f} s, with a timeout of {timeout.total_seconds():g} s, the call has not begun: "
                f"{_describe(late)}. If nothing is stuck and the work is just slow, pass a longer "
                "`timeout=timedelta(...)`."
            )
        if waited > monitor.SECONDS_UNTIL_A_WAIT_IS_SAID and not has_said:
            has_said = True
            monitor.say_waiting(waited, _describe(missing))
    return connections


def _describe(ranks: list[Patience]) -> str:
    return "; ".join(map(str, ranks))


def _check_none_is_lost(tasks: Mapping[int, Any]) -> None:
    for rank, task in tasks.items():
        if ray.wait([task], timeout=0)[0]:
            try:
                ray.get(task)
            except ray.exceptions.RayError as error:
                raise _LostError(f"Could not start rank {rank}: {error}") from None
            raise _LostError(f"Could not start rank {rank}: it cannot connect to rank 0.")
