"""The three calls with which Lightning's loops prepare a batch for its step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_tune_dp._lightning.internals.evaluation import in_hook
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._upstream import replaced


@contextmanager
def skipped(trainer: Trainer) -> Iterator[None]:
    """For the next batch only."""

    def unchanged(batch: Any, *args: Any, **kwargs: Any) -> Any:
        return batch

    def last(batch: Any, *args: Any, **kwargs: Any) -> Any:
        stack.close()
        return batch

    with ExitStack() as stack:
        stack.enter_context(replaced(trainer.precision_plugin, "convert_input", unchanged))
        stack.enter_context(replaced(trainer.lightning_module, "_on_before_batch_transfer", unchanged))
        stack.enter_context(replaced(trainer.strategy, "batch_to_device", last))
        yield


def run(trainer: Trainer, batch: Any, dataloader_idx: int) -> Any:
    """Inside a step, whose autocast has not begun yet."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    with in_hook(trainer, "batch_to_device"):
        return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)
