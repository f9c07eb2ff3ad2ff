"""Where a trial's output goes, and what of it the terminal shows."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from lightning_tune_dp._log import log
from lightning_tune_dp._optuna import stand_ins
from lightning_tune_dp._ranks import pool
from lightning_tune_dp._scripts import remarks


@contextmanager
def written_to(file: Path) -> Iterator[None]:
    """That of all ranks, and of native code too."""
    with ExitStack() as stack:
        for descriptor in (1, 2):
            stack.callback(os.close, before := os.dup(descriptor))
            stack.callback(os.dup2, before, descriptor)
        stack.callback(_flush)
        _write_to(file)
        pool.tell_each(partial(_write_to, file))
        log.addHandler(handler := _Warnings(logging.WARNING))
        stack.callback(log.removeHandler, handler)
        yield


def _write_to(file: Path) -> None:
    _flush()
    with file.open("ab") as opened:
        os.dup2(opened.fileno(), 1)
        os.dup2(opened.fileno(), 2)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(ValueError):  # the script has closed it
            stream.flush()


def say_once(message: str, level: int = logging.INFO) -> None:
    """In the terminal, once for all trials."""
    stand_ins.in_the_caller(remarks.say_once, message, level)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(RuntimeError):  # in a loader's worker
            say_once(record.getMessage(), record.levelno)
