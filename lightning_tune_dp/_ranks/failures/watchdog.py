"""Gets rank 0 out of a call in which another rank has failed.

It tries ever stronger means. Ending the other ranks frees gloo and the channel. Aborting the group frees NCCL, which
does not notice a dead peer by itself. An exception raised into the thread ends Python code that is merely busy. If all
that fails in a trial, the process ends, so that the search can go on.
"""

import ctypes
import os
import selectors
import socket
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress

import psutil

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks import pool
from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.failures import monitor
from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._ranks.transport import group
from lightning_tune_dp._ranks.transport.connections import Connection

_SECONDS_UNTIL_INTERRUPT = 1.0
_SECONDS_UNTIL_EXIT = 8.0


class Interrupted(BaseException):
    """Raised into rank 0. The caller gets the verdict instead."""


class Watchdog:
    def __init__(
        self,
        followers: monitor.Monitor,
        connections: Sequence[Connection],
        classes: Sequence[type],
        this_call: Call,
    ) -> None:
        self.verdict: BaseException | None = None
        self._followers, self._call, self._connections, self._classes = followers, this_call, connections, classes
        self._rank_thread = threading.get_ident()
        self._out = threading.Event()
        self._interrupting = threading.Lock()
        self._has_interrupted = False
        self._bell, self._bell_pull = socket.socketpair()
        followers.selector.register(self._bell, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._watch, name="lightning_tune_dp watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Rank 0 is out of the user's code. May be called again."""
        with self._interrupting:
            self._out.set()
        if self._has_interrupted:
            # It may not have been delivered yet. Withdrawing it would make Python 3.11 spin under a debugger.
            self._has_interrupted = False
            with suppress(Interrupted):
                _interrupt(self._rank_thread)
                while True:
                    time.sleep(0)
        if self._bell.fileno() >= 0:
            self._bell_pull.send(b"!")
            self._thread.join()
            self._followers.selector.unregister(self._bell)
            self._bell.close()
            self._bell_pull.close()

    def _watch(self) -> None:
        followers = self._followers
        while not self._out.is_set():
            followers.listen(0.25)
            followers.compare_counts(group.nccl_collectives())
            if followers.kept_waiting and ray_internals.waits_for_tune(self._rank_thread):
                followers.kept_waiting = False
            if (followers.has_failure or followers.kept_waiting) and not self._out.is_set():
                self.verdict = followers.verdict(
                    self._classes, None, monitor.Whereabouts.of(self._rank_thread, self._call.channel)
                )
                self._free_rank_0(self.verdict)
                return

    def send_others_away(self) -> None:
        """After a failure. A CUDA error may have spoilt a process for good, so ranks on cards are never kept."""
        for connection in self._connections:
            connection.hang_up()
        if not self._followers.all_leave() or any(process.uuid for process in self._followers.processes.values()):
            pool.dismiss()

    def _free_rank_0(self, verdict: BaseException) -> None:
        self.send_others_away()
        if self._stays_out(_SECONDS_UNTIL_INTERRUPT):
            return
        if "nccl" in self._call.backend:  # in a thread of its own, since it can block too
            threading.Thread(target=group.abort, daemon=True).start()
        with self._interrupting:
            if not self._out.is_set():
                self._has_interrupted = True
                _interrupt(self._rank_thread)
        _kill_children(psutil.STATUS_STOPPED)  # a loader waits for its worker in native code, or to join it
        if self._stays_out(_SECONDS_UNTIL_EXIT):
            return
        cause = "".join(traceback.format_exception_only(verdict))
        if not self._call.in_trial:
            log.error("Rank 0 is blocked and cannot be freed; end this process. The cause was %s", cause)
            return
        log.error("Rank 0 is blocked and cannot be freed, so the trial's process ends. The cause was %s", cause)
        _kill_children()  # forks hold its connection to Ray, which would take it to be alive
        os._exit(1)

    def _stays_out(self, seconds: float) -> bool:
        """Whether rank 0 gets out in time. Time spent in `tune.report` is Tune's and does not count."""
        while not self._out.wait(seconds):
            if not ray_internals.waits_for_tune(self._rank_thread):
                return False
        return True


def _kill_children(status: str | None = None) -> None:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if status in (None, child.status()):
                child.kill()


def _interrupt(thread: int) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Interrupted))
