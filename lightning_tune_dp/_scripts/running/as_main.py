"""Runs a script as `python script.py` would, from its first line to its `atexit` functions."""

import asyncio
import atexit
import importlib
import os
import runpy
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from lightning_tune_dp._scripts.running.own_code import OwnCode
from lightning_tune_dp._scripts.sweep.command import Script
from lightning_tune_dp._upstream import set_for_a_while


def run(script: Script, arguments: Sequence[str], code: OwnCode) -> None:
    """In a new thread, since torch keeps settings such as the default device and `no_grad` for each thread."""
    sys.argv = [script.file, *arguments]
    sys.path.insert(0, os.getcwd() if script.module else os.path.dirname(os.path.realpath(script.file)))
    importlib.invalidate_caches()
    with open(os.devnull) as sys.stdin, ThreadPoolExecutor(1, "script") as thread:
        thread.submit(_run, script, code).result()


def _run(script: Script, code: OwnCode) -> None:
    threading.current_thread().name = "MainThread"
    with signals_ignored(), closing(asyncio.new_event_loop()) as loop, _exit_functions_run(code):
        asyncio.set_event_loop(loop)  # only the real main thread gets one by asking
        try:
            if script.module:
                runpy.run_module(script.module, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(script.file, run_name="__main__")
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise
        while any(not each.daemon for each in threads_in(code)):
            time.sleep(0.05)


def threads_in(code: OwnCode) -> list[threading.Thread]:
    """The other threads that are running the script's code."""
    frames, files = sys._current_frames(), code.files()
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.current_thread() and thread.ident in frames
        if any(frame.f_code.co_filename in files for frame, _ in traceback.walk_stack(frames[thread.ident]))
    ]


@contextmanager
def signals_ignored() -> Iterator[None]:
    """Only the main thread may set a handler, and that is Ray's. Signals go to the command, and not to its trials."""
    real = signal.signal

    def set_handler(number: int, handler: Any) -> Any:
        is_main = threading.current_thread() is threading.main_thread()  # as in a loader's worker
        return real(number, handler) if is_main else signal.getsignal(number)

    with set_for_a_while(signal, "signal", set_handler):
        yield


@contextmanager
def _exit_functions_run(code: OwnCode) -> Iterator[None]:
    real, own = atexit.register, []

    def register(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        if sys._getframe(1).f_code.co_filename not in code.files():
            return real(function, *args, **kwargs)
        own.append(partial(function, *args, **kwargs))
        return function

    try:
        with set_for_a_while(atexit, "register", register):
            yield
    finally:
        for function in reversed(own):
            try:
                function()
            except Exception:
                traceback.print_exc()
