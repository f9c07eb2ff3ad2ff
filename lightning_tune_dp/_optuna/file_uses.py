"""Hears which files an objective is about to read, write or remove, by Python's audit events."""

import functools
import os
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from lightning_tune_dp._optuna.clashes import Clash, Use
from lightning_tune_dp._ranks.process import auditing, importing
from lightning_tune_dp._ranks.process.ownership import is_installed
from lightning_tune_dp._ranks.process.paths import located
from lightning_tune_dp._upstream import set_for_a_while

OWN_NOTES = ".lightning_tune_dp"
"""The suffix of a file that outlasts a stopped attempt."""
_EVENTS = frozenset({"open", "os.rename", "os.remove", "os.mkdir", "tempfile.mkstemp", "tempfile.mkdtemp"})
_NEW_PROCESS = frozenset({"os.fork", "os.system", "subprocess.Popen"})
_MEASURES = (os.path, "getsize"), (Path, "stat")
"""A model's size on disk can be a score. These have no audit event."""
_CACHE_VARIABLES = ("HF_HOME", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "MPLCONFIGDIR")
_CACHES = ("~/.cache/huggingface/", "~/.cache/torch/", "~/.cache/matplotlib/", "~/.triton/")
"""Libraries fill these in ways that several processes can share."""
_OF_A_DISTRIBUTION = (".dist-info", ".egg-info")
"""Each new Trainer looks for a file in hundreds of such folders, and telling of a missing one is a round trip."""
_SECONDS_OF_A_TICK = 0.02
"""The clock that stamps files lags by up to this."""


class FileUses:
    def __init__(self, tell: Callable[[Use, str], None], since: float, *, others_may_read: bool) -> None:
        """`tell` may raise, and so prevent the use. Reading a file that is as it was at `since` is not told.

        `others_may_read` what a trial has written, as the study's callbacks do in the caller's process.
        """
        self.created: set[str] = set()
        """The files and folders that the last objective has made."""
        self._tell_or_stop, self._since, self._pid = tell, since, os.getpid()
        self._objectives_thread: threading.Thread | None = None
        self._began: float | None = None
        self._read: set[str] = set()
        self._changed: dict[str, Use] = {}
        self._private: set[str] = set()
        self._appended: set[str] = set()
        self._origins: dict[str, str] = {}
        """Of what is older than the study and has been moved."""
        self._others_always_may_read = self._others_may_read = others_may_read
        self._shared_safely: tuple[str, ...] = ()
        self._thread = threading.local()
        importing.once_imported("torch", self._hear_torch)

    def _hear_torch(self) -> None:
        from lightning_tune_dp._ranks.internals import saving_internals

        saving_internals.on_saving_to_a_path(lambda path: self._hear("torch.save", path))

    @contextmanager
    def heard(self) -> Iterator[None]:
        self.created, self._read, self._changed, self._private = set(), set(), {}, set()
        self._appended, self._origins, self._others_may_read = set(), {}, self._others_always_may_read
        folders = [*map(os.path.expanduser, _CACHES), *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
        self._shared_safely = (
            *(os.path.join(os.path.realpath(each), "") for each in folders),
            *("/proc/", "/sys/", os.path.join(tempfile.gettempdir(), "torchinductor_")),
        )
        self._began, self._objectives_thread = time.time() - _SECONDS_OF_A_TICK, threading.current_thread()
        try:
            with ExitStack() as stack:
                listeners = {event: functools.partial(self._hear, event) for event in _EVENTS | _NEW_PROCESS}
                stack.enter_context(auditing.heard(listeners))
                for owner, name in _MEASURES:
                    stack.enter_context(set_for_a_while(owner, name, self._as_a_read(getattr(owner, name))))
                yield
        finally:
            self._began = None

    def _as_a_read(self, measure: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(measure)
        def heard(*args: Any, **kwargs: Any) -> Any:
            if args and not is_installed(sys._getframe(1).f_code.co_filename):
                self._hear("open", args[0], "r", os.O_RDONLY)
            return measure(*args, **kwargs)

        return heard

    @contextmanager
    def unheard(self) -> Iterator[None]:
        """In this thread."""
        before, self._thread.is_deaf = getattr(self._thread, "is_deaf", False), True
        try:
            yield
        finally:
            self._thread.is_deaf = before

    def _tell(self, use: Use, path: str) -> None:
        """Another thread goes on, or the objective might wait for it for ever, as for TensorBoard's writer."""
        with nullcontext() if threading.current_thread() is self._objectives_thread else suppress(Clash):
            self._tell_or_stop(use, path)

    def _hear(self, event: str, *arguments: Any) -> None:
        began = self._began
        if began is None or getattr(self._thread, "is_deaf", False) or os.getpid() != self._pid:
            return
        if (
            isinstance(path := arguments[0] if arguments else "", int)
            or threading.current_thread() is threading.main_thread()
        ):
            return  # that thread carries the caller's answers
        with self.unheard():
            if event in _NEW_PROCESS:
                self._others_may_read = True
                for written in list(self._changed):
                    self._presume_a_read(written)
            elif event == "open":
                self._open(os.fsdecode(path), arguments[2], began)
            elif event == "os.remove":
                self._change(located(path, arguments[1]), Use.REMOVAL)
            elif event == "os.rename":
                self._rename(located(path, arguments[2]), located(arguments[1], arguments[3]))
            elif event == "torch.save":
                with suppress(Clash):  # it has emptied the file already. The next use stops the trial
                    self._change(os.path.realpath(os.fsdecode(path)), Use.WRITE)
            elif event != "os.mkdir":
                self._private.add(located(path))
            elif not os.path.lexists(path := located(path, arguments[2])):
                self.created.add(path)

    def _open(self, path: str, flags: int, began: float) -> None:
        if os.path.dirname(path).endswith(_OF_A_DISTRIBUTION):
            return
        changed_at = None
        with suppress(OSError, ValueError):
            if not stat.S_ISREG((found := os.stat(path)).st_mode):
                return
            changed_at = found.st_ctime
        access = flags & os.O_ACCMODE
        is_read = access != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_EXCL)
        if is_read and (changed_at is None or changed_at >= self._since):
            real = os.path.realpath(path)
            if real not in self._read and self._matters(real):
                is_unknown = (changed_at or 0) >= began and real not in self._changed
                self._tell(Use.READ_OF_UNKNOWN_ORIGIN if is_unknown else Use.READ, real)
                self._read.add(real)
        if flags & os.O_APPEND:
            self._appended.add(os.path.realpath(path))
        if access != os.O_RDONLY:
            self._change(real := os.path.realpath(path), Use.WRITE)
            if access == os.O_RDWR and real in self._changed:  # as a memmap, which is read without being opened again
                self._note_read(real)

    def _rename(self, old: str, new: str) -> None:
        inner = [os.path.join(folder, name)[len(old) :] for folder, _, names in os.walk(old) for name in names]
        is_older = self._matters(old) and old not in self.created and os.path.lexists(old)
        origin = self._origins.pop(old, old if is_older and os.lstat(old).st_mtime < self._since else None)
        for rest in inner if os.path.isdir(old) else [""]:
            self._change(old + rest, Use.REMOVAL)
            self._change(new + rest, Use.WRITE)
        if origin == new:  # it is back in its place
            self.created.discard(new)
        elif origin is not None:
            self._origins[new] = origin
            self._tell(Use.BACKUP, new)

    def _change(self, path: str, use: Use) -> None:
        if self._changed.get(path) is not use and self._matters(path):
            self._tell(use, path)
            self._changed[path] = use
            if not os.path.lexists(path) or os.path.dirname(path) in self.created:
                self.created.add(path)
            self._presume_a_read(path)

    def _presume_a_read(self, path: str) -> None:
        """Nothing is heard of another process, such as a loader's worker. It may read what the trial has written."""
        if self._others_may_read and self._changed[path] is Use.WRITE:
            self._note_read(path)

    def _note_read(self, path: str) -> None:
        if path not in self._read and path not in self._appended:
            self._tell(Use.READ, path)
            self._read.add(path)

    def _matters(self, path: str) -> bool:
        if path.startswith(self._shared_safely) or path.endswith((".lock", OWN_NOTES)) or "/__pycache__/" in path:
            return False
        while path not in self._private and path != "/":
            path = os.path.dirname(path)
        return path == "/"
