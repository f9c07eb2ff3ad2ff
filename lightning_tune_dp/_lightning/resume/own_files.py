"""Files that a fit has saved for later. A resumed trial runs its function from the top, which may undo them."""

import os
from pathlib import Path
from typing import Any

from lightning_tune_dp._lightning.effects import unguarded_hooks
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.internals.sending import callbacks_of


def best_files(trainer: Trainer) -> list[str]:
    """The local ones in which a `ModelCheckpoint` has saved its best model."""
    kind = namespace_of(trainer).callbacks.ModelCheckpoint
    paths = (each.best_model_path for each in callbacks_of(trainer) if isinstance(each, kind) and each.monitor)
    return list(filter(os.path.isfile, paths))


def at_risk(trainer: Trainer, note: dict[str, Any], since: float) -> list[str]:
    """`since` the trial has started again. The fit would keep its best score, and never save that model again."""
    undone = (path for path in note.get("best_files", ()) if _is_undone(path, since))
    found = [f"the file {path}, which has been removed or replaced" for path in undone]
    if note["fit"] and "reports" in note and (hook := unguarded_hooks.first_that_writes(trainer)):
        found.append(f"the files that `{hook}` writes, which an earlier fit may have replaced")
    return found


def _is_undone(path: str, since: float) -> bool:
    """The fit itself may have gone on after its checkpoint, and saved a better model in that one's place."""
    best = Path(path)
    candidates = [best] if best.is_file() else best.parent.glob(f"*{best.suffix}")
    return not any(each.lstat().st_mtime <= since for each in candidates)
