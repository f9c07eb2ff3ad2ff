"""Evaluation batches that write to a logger's own interface, as for a picture. Only rank 0 has a working logger."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from lightning_tune_dp._lightning.effects import tripwires
from lightning_tune_dp._lightning.effects.user_code import Reading, is_frameworks_module
from lightning_tune_dp._lightning.internals import sending
from lightning_tune_dp._lightning.internals.namespaces import Trainer

_PROPERTIES = ("logger", "loggers")


def may_come(trainer: Trainer, code: Reading) -> bool:
    """What goes through `log_metrics` is handed to rank 0."""
    ways = {name for logger in trainer.loggers for name in dir(type(logger)) if name.startswith(("log_", "experiment"))}
    return not (code.is_written_for_ddp or code.names.isdisjoint(ways - {"log_metrics", "log_dir"}))


@contextmanager
def noted(trainer: Trainer, uses: list[int], position: int) -> Iterator[None]:
    """Adds the batch's position to `uses` if other code than Lightning's asks for a logger."""

    def note() -> None:
        frames = islice(traceback.walk_stack(inspect.currentframe()), 2, None)  # without the tripwire's own
        asker = next(frame for frame, _ in frames if frame.f_code.co_name not in _PROPERTIES)
        if not is_frameworks_module(asker.f_globals.get("__name__")):
            uses.append(position)

    with tripwires.laid(vars(trainer), {sending.LOGGERS: note}):
        yield
