"""Files that a fit has saved for later. A resumed trial runs its function from the top, which may undo them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from lightning_tune_dp._lightning.effects import unguarded_hooks
from lightning_tune_dp._lightning.effects.hooks import Hooks
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._ranks.internals import saving_internals

_MOST_FILES = 100
_SAVE_A_MODEL = {"save_checkpoint", "save_pretrained", "save_file", "save_model", "joblib"}
_SECONDS_OF_A_TICK = 0.02
"""The clock that stamps files lags by up to this."""
_listening: list[dict[str, None]] = []


@contextmanager
def noting_saves(paths: dict[str, None]) -> Iterator[None]:
    """Those of `torch.save` to a path, which Lightning never gives it."""
    _hear_torch()
    _listening.append(paths)
    try:
        yield
    finally:
        _listening[:] = [each for each in _listening if each is not paths]


@cache
def _hear_torch() -> None:
    def note(path: Any) -> None:
        for paths in _listening:
            paths[os.path.abspath(os.fsdecode(path))] = None

    saving_internals.on_saving_to_a_path(note)


def kept(trainer: Trainer, saved: Iterable[str]) -> dict[str, float]:
    """The last of the `saved` files, and each `ModelCheckpoint`'s local best, with the times of their last changes."""
    kind = namespace_of(trainer).callbacks.ModelCheckpoint
    best = (each.best_model_path for each in callbacks_of(trainer) if isinstance(each, kind) and each.monitor)
    paths = list(filter(os.path.isfile, dict.fromkeys([*saved, *best])))
    return {path: os.lstat(path).st_mtime for path in paths[-_MOST_FILES:]}


def at_risk(trainer: Trainer, note: dict[str, Any], since: float) -> list[str]:
    """`since` the trial has started again. The fit would keep its best score, and never save that model again."""
    undone = (path for path, changed_at in note.get("kept_files", {}).items() if _is_undone(path, changed_at, since))
    found = [f"the file {path}, which has been removed or replaced" for path in undone]
    if note["fit"] and "reports" in note and (hook := _first_that_saves_unheard(trainer)):
        found.append(f"the files that `{hook}` writes, which an earlier fit may have replaced")
    return found


def _is_undone(path: str, changed_at: float, since: float) -> bool:
    """The fit itself may have gone on after its checkpoint, and saved a better model in that one's place."""
    file = Path(path)
    times = [each.lstat().st_mtime for each in ([file] if file.is_file() else file.parent.glob(f"*{file.suffix}"))]
    return not any(each == changed_at or changed_at < each < since - _SECONDS_OF_A_TICK for each in times)


def _first_that_saves_unheard(trainer: Trainer) -> str:
    for owner, name, code in unguarded_hooks.during_a_fit(trainer, Hooks(trainer)):
        saves = code.names & _SAVE_A_MODEL or code.names >= {"open", "wb"}
        if saves and name not in ("on_train_end", "on_fit_end", "teardown"):
            return f"{type(owner).__name__}.{name}"
    return ""
