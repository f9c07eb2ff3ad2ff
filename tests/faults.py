"""Ways for a rank to die."""

import os
import signal
import threading
import time
from contextlib import suppress

import psutil

from tests.searches import note, notes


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
