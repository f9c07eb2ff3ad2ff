"""Files that a fit has saved for later. A resumed trial runs its function from the top, which may undo them."""

import os
from typing import Any

from lightning_tune_dp._lightning.effects import unguarded_hooks
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.internals.sending import callbacks_of


def folders_with_a_best(trainer: Trainer) -> list[str]:
    """The local ones in which a `ModelCheckpoint` has saved its best model."""
    savers = (
        each for each in callbacks_of(trainer) if isinstance(each, namespace_of(trainer).callbacks.ModelCheckpoint)
    )
    return [
        os.path.dirname(each.best_model_path)
        for each in savers
        if each.monitor and os.path.isfile(each.best_model_path)
    ]


def at_risk(trainer: Trainer, note: dict[str, Any]) -> list[str]:
    """The fit would go on with its best score so far, and never save that model again."""
    folders = note.get("folders_with_a_best", ())
    found = [
        f"the checkpoints in {each}, which are gone"
        for each in folders
        if not (os.path.isdir(each) and os.listdir(each))
    ]
    if note["fit"] and "reports" in note and (hook := unguarded_hooks.first_that_writes(trainer)):
        found.append(f"the files that `{hook}` writes, which an earlier fit may have replaced")
    return found
