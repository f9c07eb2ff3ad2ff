"""What one search says, and what its trials have found out. All of this runs in the caller's process."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import optuna

from lightning_tune_dp._log import log

_said: set[str] = set()
_lessons: set[str] = set()


def start_over() -> None:
    _said.clear()
    _lessons.clear()


def say_once(message: str, level: int) -> None:
    if message not in _said:
        _said.add(message)
        log.log(level, "%s", message)


def learn(lesson: str) -> None:
    _lessons.add(lesson)


def lessons() -> set[str]:
    return _lessons


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """The user has not asked for a study, and gets other lines on each trial."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(level)
