"""Puts back what a script sets for its whole process, so that the next trial finds it as a new one would be."""

import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from lightning_tune_dp._ranks import pool
from lightning_tune_dp._ranks.internals import hydra_internals
from lightning_tune_dp._ranks.process import environment, importing
from lightning_tune_dp._ranks.process.ownership import is_users
from lightning_tune_dp._ranks.process.process_state import ProcessState
from lightning_tune_dp._scripts.running import libraries, own_code
from lightning_tune_dp._upstream import set_for_a_while

_OF_SYS = ("stdin", "stdout", "stderr", "excepthook", "argv", "dont_write_bytecode")


@contextmanager
def afterwards(code: own_code.OwnCode) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(importing.collect_garbage)  # which also closes the files that it has left open
        stack.callback(_forget, code)
        stack.enter_context(process_put_back())
        yield


@contextmanager
def process_put_back() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(ProcessState.capture().adopt_settings)
        stack.enter_context(environment.put_back())
        stack.callback(os.chdir, os.getcwd())
        stack.callback(sys.path.__setitem__, slice(None), sys.path[:])
        stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        if (torch := sys.modules.get("torch")) is not None:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
        for name in _OF_SYS:
            stack.enter_context(set_for_a_while(sys, name, getattr(sys, name)))
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(_logging_put_back())
        stack.callback(_finish_the_run_of_wandb)
        stack.callback(_close_the_figures_of_pyplot)
        yield


def _forget(code: own_code.OwnCode) -> None:
    names = list(code.new_modules())
    _forget_safe_globals({"__main__", *names})
    own_code.forget(names)
    hydra_internals.reset(libraries.hydra_as_imported)
    pool.have_each(partial(_forget_on_another_rank, names))


def _forget_safe_globals(modules: set[str]) -> None:
    """`torch.load` finds them by name, and might take the class of an earlier trial."""
    serialization = sys.modules["torch"].serialization
    allowed = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    serialization.add_safe_globals(
        [each for each in allowed if getattr(each[0] if type(each) is tuple else each, "__module__", "") not in modules]
    )


def _forget_on_another_rank(names: list[str]) -> None:
    own_code.forget(names)
    hydra_internals.reset()


def _finish_the_run_of_wandb() -> None:
    """Or the next trial would log into it."""
    if getattr(wandb := sys.modules.get("wandb"), "run", None) is not None and wandb is not None:
        wandb.finish()


def _close_the_figures_of_pyplot() -> None:
    """Or the next trial would draw into them."""
    if (pyplot := sys.modules.get("matplotlib.pyplot")) is not None:
        pyplot.close("all")


def loggers() -> list[logging.Logger]:
    known = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(each for each in known if isinstance(each, logging.Logger))]


@contextmanager
def _logging_put_back() -> Iterator[None]:
    """A library that was imported meanwhile keeps the handlers that it has given its logger, unless they are files."""
    before = {
        each: (each.level, each.handlers[:], each.filters[:], each.propagate, each.disabled) for each in loggers()
    }
    disabled_up_to = logging.root.manager.disable
    try:
        yield
    finally:
        for logger in loggers():
            kept = [each for each in logger.handlers if not isinstance(each, logging.FileHandler)]
            is_a_librarys = logger.name in sys.modules and not is_users(sys.modules[logger.name])
            new = (logger.level, kept, logger.filters, logger.propagate, False)
            level, logger.handlers, logger.filters, logger.propagate, logger.disabled = before.get(
                logger, new if is_a_librarys else (logging.NOTSET, [], [], True, False)
            )
            logger.level = level
        logging.disable(disabled_up_to)  # this also clears what the loggers remember of their levels
