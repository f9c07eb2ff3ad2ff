"""A process's imports. Those of torch and Lightning are most of what a cold trial costs."""

import gc
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import lightning_tune_dp

_OURS = str(Path(lightning_tune_dp.__file__).parent)
_INSTALLED = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen")


def is_installed(filename: str) -> bool:
    """As against the user's own code."""
    return filename.startswith((_OURS, *_INSTALLED)) or "site-packages" in filename


@contextmanager
def quickly() -> Iterator[None]:
    """Imports make a million objects that live for ever. Walking them again and again takes a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


_is_receiving: ContextVar[bool] = ContextVar("is receiving", default=False)


@contextmanager
def of_what_was_sent() -> Iterator[None]:
    token = _is_receiving.set(True)
    try:
        yield
    finally:
        _is_receiving.reset(token)


def refuse_to_start_others() -> None:
    """Each new process would import the same module, and start the next."""
    if _is_receiving.get():
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
        name = next((frame.f_globals["__name__"] for frame in frames), "A module")
        raise RuntimeError(
            f"`{name}` trains as it is imported, and each process that lightning_tune_dp starts has to import it. Put "
            'the code that trains into a function, or under `if __name__ == "__main__":`.'
        )


def ahead_of_need(imports: Iterable[str]) -> None:
    """Each is a module, or "module:name" for `from module import name`. One that fails will fail again in time."""
    for entry in imports:
        module, _, name = entry.partition(":")
        with suppress(Exception):
            __import__(module, fromlist=[name] if name else [])
