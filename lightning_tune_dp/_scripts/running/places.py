"""Gives a trial's logs and checkpoints a place in its own folder.

What a Trainer would write to `logs/` goes to `trial_3/logs/`. A script that then looks in `logs/` is noticed, and must
run again with everything in its place. Its checkpoints are moved once it has ended, or the next trial would find them.
"""

import functools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import lightning.pytorch
import pytorch_lightning

from lightning_tune_dp._lightning.internals import folders
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._ranks.process import auditing
from lightning_tune_dp._ranks.process.ownership import library_of
from lightning_tune_dp._ranks.process.paths import located
from lightning_tune_dp._scripts.running import earlier_runs
from lightning_tune_dp._scripts.sweep import checkpoint_files
from lightning_tune_dp._scripts.sweep.folder import OWN_FILES
from lightning_tune_dp._upstream import set_for_a_while

_EVENTS = frozenset({"open", "os.listdir", "os.scandir"})
_QUESTIONS = {os.path: ("exists", "isfile", "isdir"), Path: ("exists", "is_file", "is_dir")}
"""These have no audit event, and are given the next."""
_NOT_FOUND = "lightning_tune_dp.not_found"
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/null", f"{sys.prefix}/lib/")
_DARTS_MODEL = "_model.pth.tar"
"""It lies beside the folder of a model's checkpoints, and darts needs it to load them."""


class Missed(BaseException):
    """Ends a script that looks for a file which has gone elsewhere."""


class Places:
    def __init__(self, folder: Path, *, stays_in_place: bool) -> None:
        self.missed, self.best_checkpoint = "", ""
        self.has_led_away = False
        self._folder, self._home, self._stays_in_place = folder.resolve(), os.getcwd(), stays_in_place
        self._origins: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._elsewhere: set[str] = set()
        self._shadowed: dict[str, str] = {}
        """Lightning has written `best-v1.ckpt`, since `best.ckpt` was there."""

    @contextmanager
    def watched(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(checkpoint_files.collect, self._folder)
            for owner, names in _QUESTIONS.items():
                for name in names:
                    stack.enter_context(set_for_a_while(owner, name, _heard(getattr(owner, name))))
            for owner in (lightning.pytorch.Trainer, pytorch_lightning.Trainer):
                stack.enter_context(set_for_a_while(owner, "save_checkpoint", self._noting(owner.save_checkpoint)))
            asking = {_NOT_FOUND: functools.partial(self.hear, only_asks=True)}
            stack.enter_context(auditing.heard({**dict.fromkeys(_EVENTS, self.hear), **asking}))
            yield

    def lead_away(self, trainer: Trainer) -> None:
        callers = (library_of(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
        if self._stays_in_place or "darts" in callers:  # it finds its checkpoints by the model's name
            return
        by_default = folders.same_for_every_run(trainer)
        folders.move_logs(trainer, self._own)
        for callback in _checkpoint_callbacks(trainer):
            if (origin := callback.dirpath or by_default) and "://" not in str(origin):
                self._origins.setdefault(callback, os.path.realpath(origin))
            if callback.dirpath is not None:
                callback.dirpath = self._own(callback.dirpath)

    def _noting(self, save: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(save)
        def save_checkpoint(trainer: Trainer, filepath: Any, *args: Any, **kwargs: Any) -> None:
            self._note(filepath)
            save(trainer, filepath, *args, **kwargs)

        return save_checkpoint

    def _note(self, given: Any) -> None:
        if self._own(given) == str(given) or (path := located(given)) in self._elsewhere:
            return
        self._elsewhere.add(path)
        self._shadowed.pop(path, None)
        checkpoint_files.note(self._folder, path, self._own(path))
        if (older := re.sub(r"-v\d+(\.\w+)$", r"\1", path)) not in self._elsewhere:
            self._shadowed[older] = path
        if os.path.lexists(model := str(Path(path).parent.parent / _DARTS_MODEL)):
            checkpoint_files.note(self._folder, model, self._own(model), is_needed_there=True)

    @contextmanager
    def around_a_call(self, trainer: Trainer) -> Iterator[None]:
        origins = {each: self._origins[each] for each in _checkpoint_callbacks(trainer) if each in self._origins}
        try:
            with earlier_runs.within_reach(trainer, origins):
                yield
        finally:
            self._after_a_call(trainer)

    def _after_a_call(self, trainer: Trainer) -> None:
        for callback in reversed(_checkpoint_callbacks(trainer)):
            if os.path.islink(last := callback.last_model_path) and os.path.realpath(last) in self._elsewhere:
                self._note(last)
            if trainer.state.fn == "fit" and (best := callback.best_model_path or last):
                # One that the fit has resumed from is not this trial's to move.
                self.best_checkpoint = self._own(best) if located(best) in self._elsewhere else best
        self.has_led_away = not self._stays_in_place and any(name not in OWN_FILES for name in os.listdir(self._folder))

    def _own(self, path: Any) -> str:
        if "://" in str(path) or Path(full := located(path)).is_relative_to(self._folder):
            return str(path)
        start = self._home if Path(full).is_relative_to(self._home) else "/"
        return os.path.normpath(self._folder / os.path.relpath(full, start))

    def hear(self, path: Any, mode: object = None, flags: int = 0, *, only_asks: bool = False) -> None:
        if not isinstance(path, str | os.PathLike) or str(path).startswith(_OF_THE_SYSTEM):
            return
        if (own := self._own(path)) == str(path):
            return
        full, is_read = located(path), not flags & (os.O_WRONLY | os.O_TRUNC)
        if is_read and not only_asks and full in self._shadowed:
            raise FileExistsError(
                f"The script reads {full}, which was there before this trial, so Lightning has saved the trial's own "
                f"model as {self._shadowed[full]}. Move the old file away, or read `best_model_path`."
            )
        if self._stays_in_place or os.path.relpath(own, self._folder) in (".", *OWN_FILES):
            return
        lacks_its_folder = not os.path.lexists(os.path.dirname(full)) and os.path.lexists(os.path.dirname(own))
        if (os.path.lexists(own) if is_read else lacks_its_folder) and not _is_importing():
            self.missed = full
            raise Missed


def _checkpoint_callbacks(trainer: Trainer) -> list[Any]:
    return [each for each in callbacks_of(trainer) if isinstance(each, namespace_of(trainer).callbacks.ModelCheckpoint)]


def _is_importing() -> bool:
    return sys._getframe(3).f_code.co_filename.startswith("<frozen importlib")


def _heard(ask: Callable[..., bool]) -> Callable[..., bool]:
    """It is tied to no trial, since a library that is imported meanwhile may keep it."""

    @functools.wraps(ask)
    def heard(*args: Any, **kwargs: Any) -> bool:
        if not (answer := ask(*args, **kwargs)) and args:
            sys.audit(_NOT_FOUND, args[0])
        return answer

    return heard
