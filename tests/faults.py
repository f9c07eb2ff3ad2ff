"""Ways for a rank to fail."""

import os
import signal
import threading
import time
from contextlib import suppress

import psutil

from tests.models import Regression
from tests.searches import note, notes

STAGES = ("unpickling", "setup", "step", "validation", "checkpoint")


class Faulty(Regression):
    """Notes the time in the file `marker` and calls `fault`, on one rank and at one of the stages."""

    def __init__(self, stage, rank, fault, marker):
        super().__init__()
        self.fault = (stage, rank, fault, marker)

    def strike(self, now, rank=None):
        stage, faulty_rank, fault, marker = self.fault
        if now == stage and faulty_rank == (self.global_rank if rank is None else rank):
            note(marker, {"time": time.time(), "children": [child.pid for child in psutil.Process().children()]})
            fault()

    def __setstate__(self, state):
        super().__setstate__(state)
        self.strike("unpickling", rank=1)

    def setup(self, stage):
        self.strike("setup")

    def training_step(self, batch, batch_idx):
        if batch_idx == 1:
            self.strike("step")
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.strike("validation")

    def on_save_checkpoint(self, checkpoint):
        self.strike("checkpoint")


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def die_unnoticed(marker):
    """A child keeps gloo's sockets open, so the other ranks stay in their collective, as they would in NCCL."""
    to_the_raylet = [each.fd for each in psutil.Process().net_connections("unix")]

    def fork():  # in a thread, since a fork of the main one dies with its rank
        if holder := os.fork():
            note(marker, {"holder": holder, "time": time.time()})
            kill_self()
        os.setsid()
        for descriptor in to_the_raylet:
            os.close(descriptor)
        time.sleep(120)
        os._exit(0)

    threading.Thread(target=fork).start()
    time.sleep(120)


def close_the_sockets(marker):
    """Frees the ranks that `die_unnoticed` has left waiting."""
    for entry in notes(marker):
        with suppress(ProcessLookupError):
            os.kill(entry["holder"], signal.SIGKILL)
