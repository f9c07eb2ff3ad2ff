"""Write the run's log."""

import contextlib
import json
import os
import time
import traceback

import torch

PATH = os.environ["FAKE_GPUS_LOG"]
NOT_THE_CALLER = (
    *(os.path.join(folder, "") for folder in torch.__path__),
    os.path.dirname(__file__),
    contextlib.__file__,
)


def _caller():
    places = (f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None))
    return next((place for place in places if not place.startswith(NOT_THE_CALLER)), "?")


def _number(variable):
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def note(event, detail, gpu=None, **extra):
    entry = {"event": event, "gpu": gpu, "detail": detail, "where": _caller(), "time": time.time()}
    entry.update(pid=os.getpid(), ppid=os.getppid(), rank=_number("RANK"), local_rank=_number("LOCAL_RANK"))
    entry.update(extra)
    # A single O_APPEND write keeps the lines of concurrent processes whole.
    descriptor = os.open(PATH, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    try:
        os.write(descriptor, f"{json.dumps(entry)}\n".encode())
    finally:
        os.close(descriptor)


def fail(exception):
    """Raise, and leave a trace for tests in case the code under test catches it."""
    note("error", str(exception))
    try:
        raise exception from None
    finally:
        del exception  # or it and its traceback form a cycle, which keeps the caller's tensors allocated
