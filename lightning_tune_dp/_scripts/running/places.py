"""Gives a trial's logs and checkpoints a place in its own folder.

What a Trainer would write to `logs/` goes to `trial_3/logs/`. A script that then looks in `logs/` is noticed, and must
run again with everything in its place. Its checkpoints are moved once it has ended, or the next trial would find them.
"""

import os
import re
import shutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from lightning_tune_dp._lightning.internals import folders
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._ranks.process.ownership import library_of
from lightning_tune_dp._scripts.running.own_code import OwnCode
from lightning_tune_dp._scripts.sweep.folder import OWN_FILES

_EVENTS = frozenset({"open", "os.listdir", "os.scandir"})
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/null", f"{sys.prefix}/lib/")
_DARTS_MODEL = "_model.pth.tar"
"""It lies beside the folder of a model's checkpoints, and darts needs it to load them."""


class Missed(BaseException):
    """Ends a script that looks for a file which has gone elsewhere."""


class Places:
    def __init__(self, folder: Path, code: OwnCode, *, stays_in_place: bool) -> None:
        self.missed, self.best_checkpoint = "", ""
        self.has_led_away = False
        self._folder, self._home, self._code = os.path.realpath(folder), os.getcwd(), code
        self._stays_in_place = stays_in_place
        self._checkpoints: set[str] = set()
        self._shadowed: dict[str, str] = {}
        """Lightning has written `best-v1.ckpt`, since `best.ckpt` was there."""

    @contextmanager
    def watched(self) -> Iterator[None]:
        _listeners().append(self)
        try:
            yield
        finally:
            _listeners().remove(self)

    def lead_away(self, trainer: Trainer) -> None:
        # darts finds its checkpoints by the model's name.
        if self._stays_in_place or any(
            library_of(f.f_code.co_filename) == "darts" for f, _ in traceback.walk_stack(None)
        ):
            return
        folders.move_logs(trainer, self._own)
        # Nothing is heard of `os.path.exists`, so a script that spells out a checkpoint's name is not led astray.
        names_one = any(text.endswith(".ckpt") for text in self._code.words().texts)
        for callback in _checkpoint_callbacks(trainer):
            if callback.dirpath is not None and not names_one:
                callback.dirpath = self._own(callback.dirpath)

    def note_checkpoints(self, trainer: Trainer) -> None:
        for callback in reversed(_checkpoint_callbacks(trainer)):
            self._checkpoints |= {*callback.best_k_models, callback.best_model_path, callback.last_model_path} - {""}
            if trainer.state.fn == "fit":
                self.best_checkpoint = callback.best_model_path or callback.last_model_path or self.best_checkpoint
        older = {re.sub(r"-v\d+(\.\w+)$", r"\1", path): path for path in self._checkpoints}
        self._shadowed = {name: path for name, path in older.items() if name not in self._checkpoints}
        self.has_led_away = not self._stays_in_place and any(name not in OWN_FILES for name in os.listdir(self._folder))

    def collect(self) -> None:
        """By a copy, since reading a file shows whether a neighbour has written it too."""
        beside = {os.path.join(Path(path).parents[1], _DARTS_MODEL) for path in self._checkpoints if path[:1] == "/"}
        for path in sorted(self._checkpoints | beside):
            if (own := self._own(path)) != path and os.path.isfile(path):
                os.makedirs(os.path.dirname(own), exist_ok=True)
                shutil.copyfile(path, own)
        for path in self._checkpoints:
            if self._own(path) != path and os.path.isfile(path):
                os.remove(path)
        self.best_checkpoint = self.best_checkpoint and self._own(self.best_checkpoint)

    def _own(self, path: Any) -> str:
        if "://" in str(path) or Path(full := os.path.realpath(path)).is_relative_to(self._folder):
            return str(path)
        start = self._home if Path(full).is_relative_to(self._home) else "/"
        return os.path.normpath(os.path.join(self._folder, os.path.relpath(full, start)))

    def hear(self, event: str, path: Any, flags: int = 0) -> None:
        if not isinstance(path, str | os.PathLike) or str(path).startswith(_OF_THE_SYSTEM):
            return
        if (own := self._own(path)) == str(path):
            return
        full, is_read = os.path.realpath(path), not flags & (os.O_WRONLY | os.O_TRUNC)
        if is_read and full in self._shadowed:
            raise FileExistsError(
                f"The script reads {full}, which was there before this trial, so Lightning has saved the trial's own "
                f"model as {self._shadowed[full]}. Move the old file away, or read `best_model_path`."
            )
        if self._stays_in_place or own == self._folder or os.path.relpath(own, self._folder) in OWN_FILES:
            return
        needs_the_folder = not os.path.isdir(os.path.dirname(full)) and os.path.isdir(os.path.dirname(own))
        if ((is_read and os.path.exists(own)) or needs_the_folder) and not _is_importing():
            self.missed = full
            raise Missed


def _checkpoint_callbacks(trainer: Trainer) -> list[Any]:
    return [each for each in callbacks_of(trainer) if isinstance(each, namespace_of(trainer).callbacks.ModelCheckpoint)]


def _is_importing() -> bool:
    return sys._getframe(3).f_code.co_filename.startswith("<frozen importlib")


@cache
def _listeners() -> list[Places]:
    """An audit hook cannot be taken away."""
    listeners: list[Places] = []
    events, pid = _EVENTS, os.getpid()

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events and listeners and os.getpid() == pid:
            listeners[-1].hear(event, arguments[0], *arguments[2:])

    sys.addaudithook(hook)
    return listeners
