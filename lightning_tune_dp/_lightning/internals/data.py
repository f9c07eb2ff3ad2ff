"""Where Lightning's loops get their loaders, and keep them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._upstream import Seam, assign, replaced

Loop = Any
"""One of Lightning's loops, whose classes are private."""


def evaluation_loops(trainer: Trainer) -> tuple[Loop, ...]:
    return trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop


def loops_of(trainer: Trainer) -> tuple[Loop, ...]:
    return trainer.fit_loop, *evaluation_loops(trainer), trainer.predict_loop


def request_seam(loop: Loop) -> Seam:
    """Asks the user for the loop's loaders."""
    return Seam(loop._data_source, "dataloader")


def preparation_seam(trainer: Trainer) -> Seam:
    """Calls `prepare_data`, on some ranks only."""
    return Seam(trainer._data_connector, "prepare_data")


def shards_its_own_data(trainer: Trainer) -> bool:
    return not trainer._accelerator_connector.use_distributed_sampler


@contextmanager
def without_sampler_injection(trainer: Trainer) -> Iterator[bool]:
    """Yields the user's `use_distributed_sampler`. Injection would hide the user's own sampler from us."""
    connector = trainer._accelerator_connector
    wanted = connector.use_distributed_sampler
    with replaced(connector, "use_distributed_sampler", False):
        yield wanted


def loaders_of(loop: Loop) -> list[Any]:
    """Those that the loop iterates."""
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def setup_seam(loop: Loop) -> Seam:
    """Requests the loaders if it is time to, and for training starts them."""
    return Seam(loop, "setup_data")


def set_loaders(loop: Loop, shown: list[Any], iterated: list[Any]) -> None:
    """`shown` is what `trainer.train_dataloader` and its like give."""
    if loop._combined_loader is not None:
        loop._combined_loader.flattened = shown
        assign(loop._combined_loader, "_flattened", iterated)


def is_zipped(loaders: Any) -> bool:
    return type(loaders).__name__ == "CombinedLoader" and loaders._mode != "sequential"


def as_on_rank_0(worker_init_fn: Any) -> Any:
    """Under `seed_everything(workers=True)`, Lightning seeds each rank's workers apart."""
    if (
        isinstance(worker_init_fn, partial)
        and getattr(worker_init_fn.func, "__name__", "") == "pl_worker_init_function"
    ):
        return partial(worker_init_fn, rank=0)
    return worker_init_fn


def tell_prediction_writers(batch_sampler: Any, batches: list[Any]) -> None:
    if type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper":
        assign(batch_sampler, "seen_batch_indices", batches)
