"""A script may go on from the checkpoints of an earlier run, which lie where its own were before they were led away.

The trial takes copies into its folder, so that every trial finds them, and the originals stay as they are.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_tune_dp._lightning.internals import checkpoints
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._ranks import call
from lightning_tune_dp._upstream import replaced

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")


@contextmanager
def within_reach(trainer: Trainer, origins: Mapping[Any, str]) -> Iterator[None]:
    """For one call. `origins` has the folder that each ModelCheckpoint would have outside a sweep."""

    def choose(as_usual: Callable[..., Any], function: Any, given: Any, **options: Any) -> Any:
        with ExitStack() as stack:
            for each, origin in origins.items() if given == "last" else ():
                own = each.dirpath or os.path.join(trainer.log_dir or "", "checkpoints")
                if not (os.path.isdir(own) and os.listdir(own)):
                    stack.enter_context(replaced(each, "dirpath", origin))
            return as_usual(function, given, **options)

    with ExitStack() as stack:
        stack.enter_context(checkpoints.choice_seam(trainer).wrapped(choose))
        for each, origin in origins.items() if trainer.state.fn == "fit" else ():  # a seam would not reach other ranks
            stack.enter_context(replaced(each, "load_state_dict", partial(_load_state, each, origin)))
        yield


def _load_state(callback: Any, origin: str, state: dict[str, Any]) -> None:
    """Lightning would forget the best checkpoints so far, since they are in another folder."""

    def brought_along(path: str) -> str:
        own, this_call = path and os.path.join(callback.dirpath, os.path.relpath(path, folder)), call.current()
        if not (this_call and this_call.rank) and os.path.isfile(path) and not os.path.exists(own):
            os.makedirs(os.path.dirname(own), exist_ok=True)
            shutil.copy2(path, own)
        return own

    if (folder := state.get("dirpath")) and folder != callback.dirpath and os.path.realpath(folder) == origin:
        best = {brought_along(path): score for path, score in state.get("best_k_models", {}).items()}
        paths = {name: brought_along(state[name]) for name in _PATHS if name in state}
        state = state | paths | {"dirpath": callback.dirpath, "best_k_models": best}
    type(callback).load_state_dict(callback, state)
