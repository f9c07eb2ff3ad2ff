"""Sends a job's output to the caller. Ray would put a prefix on each line, merge some, and lose the last ones."""

import io
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from lightning_tune_dp._scripts.hydra import desk
from lightning_tune_dp._scripts.running import tidying
from lightning_tune_dp._upstream import set_for_a_while


class _Lines(io.TextIOBase):
    """Sends whole lines, so that those of two jobs do not mix. Of a progress bar that is the last state."""

    encoding = "utf-8"

    def __init__(self, name: str) -> None:
        self.is_on, self.real = False, getattr(sys, name)
        self._name, self._pid, self._begun = name, os.getpid(), ""

    def write(self, text: str) -> int:
        if not self.is_on or os.getpid() != self._pid or threading.current_thread() is threading.main_thread():
            self.real.write(text)
            return len(text)
        *lines, begun = (self._begun + text).split("\n")
        self._begun = _last_state(begun)
        if lines:
            desk.ask("show", self._name, "".join(_last_state(line).strip("\r") + "\n" for line in lines))
        return len(text)

    def flush(self) -> None:
        self.real.flush()

    def fileno(self) -> int:
        return int(self.real.fileno())

    def end(self) -> None:
        try:
            self.write("\n" if self._begun else "")
        finally:
            self.is_on, self._begun = False, ""


def _last_state(line: str) -> str:
    return line[max(line.rstrip("\r").rfind("\r"), 0) :]


_lines_for = cache(_Lines)  # a library keeps the one that it has found for its logger


@contextmanager
def shown_by_the_caller() -> Iterator[None]:
    with ExitStack() as stack:
        for name in ("stdout", "stderr"):
            stack.enter_context(set_for_a_while(sys, name, lines := _lines_for(name)))
            stack.callback(lines.end)
            lines.is_on = True
            for handler in (each for logger in tidying.loggers() for each in logger.handlers):
                if type(handler) is logging.StreamHandler and handler.stream is lines.real:
                    handler.setStream(lines)
        yield
