"""While `compare_devices` runs the user's function, it decides on the ranks and watches each call."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple

from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._ranks.process.layout import Layout


class Probe(NamedTuple):
    layout: Callable[[bool], Layout]
    """From whether the Trainer has chosen GPUs."""
    watching: Callable[[Trainer], AbstractContextManager[None]]


current: ContextVar[Probe | None] = ContextVar("probe", default=None)
