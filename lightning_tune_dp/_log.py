"""The package's logger. It prints at INFO unless the program has set up logging of its own."""

import logging
import sys


class _UnlessConfigured(logging.Handler):
    """Stands back when the root logger has a handler, which would print the record a second time."""

    def emit(self, record: logging.LogRecord) -> None:
        if not (log.propagate and logging.getLogger().handlers):
            print(self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("lightning_tune_dp")
log.addHandler(_UnlessConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def count(number: float, noun: str) -> str:
    """`count(2, "GPU")` is "2 GPUs"."""
    return f"{number:g} {noun}{'' if number == 1 else 's'}"
