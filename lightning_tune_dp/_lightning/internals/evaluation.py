"""The points of Lightning's validation, test and prediction loops at which the package steps in."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from lightning_tune_dp._lightning.internals import data
from lightning_tune_dp._lightning.internals.data import Loop
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._upstream import Seam, assign, replaced


class EvaluationLoop:
    def __init__(self, trainer: Trainer, loop: Loop) -> None:
        self.loop = loop
        self.predicts = loop is trainer.predict_loop
        self.stage = "predict" if self.predicts else "test" if loop is trainer.test_loop else "validation"
        self._trainer = trainer
        self.run, self.start_loaders = Seam(loop, "run"), Seam(loop, "reset")
        self.start_hooks = Seam(loop, "on_run_start")
        self.batch = Seam(loop, "_predict_step" if self.predicts else "_evaluation_step")
        self.loader_end = None if self.predicts else Seam(loop, "_store_dataloader_outputs")
        self.end = Seam(loop, "on_run_end")
        self.epoch_values_taken = Seam(trainer._logger_connector, "on_epoch_end")

    @property
    def limits(self) -> list[float]:
        """For each loader, how many of its batches this pass takes."""
        return list(self.loop.max_batches)

    @property
    def is_zipped(self) -> bool:
        return data.is_zipped(self.loop._combined_loader)

    def pass_over_batch(self, dataloader_idx: int) -> None:
        """Keep the loop's books for a batch that another rank runs."""
        loop = self.loop
        loop.batch_progress.increment_ready()
        loop.batch_progress.increment_started()
        loop.batch_progress.increment_processed()
        loop.batch_progress.increment_completed()
        if not self.predicts:
            loop._results.dataloader_idx = dataloader_idx if loop._is_sequential and loop.num_dataloaders > 1 else None
            if not self._trainer.sanity_checking:
                assign(loop, "_has_run", True)
                loop._seen_batches_per_dataloader[dataloader_idx] += 1

    def mark_as_in_a_batch(self) -> None:
        """A checkpoint written now then says that the pass must be run again, as after an error in a step."""
        progress = self.loop.batch_progress
        if progress.total.started == progress.total.completed:
            progress.increment_ready()
            progress.increment_started()

    def bookmark(self) -> Callable[[], None]:
        """Returns a function that takes the loop's books back to where they are now."""
        loop, connector = self.loop, self._trainer._logger_connector
        progress = loop.batch_progress.state_dict()
        if self.predicts:
            return lambda: loop.batch_progress.load_state_dict(progress)
        seen = copy.copy(loop._seen_batches_per_dataloader)
        first_batch = {name: getattr(connector, name) for name in ("_first_loop_iter", "_current_fx")}

        def go_back() -> None:
            loop.batch_progress.load_state_dict(progress)
            assign(loop, "_seen_batches_per_dataloader", seen)
            vars(connector).update(first_batch)  # which decides whether logged values start anew

        return go_back

    def restart(self) -> Iterator[tuple[Any, int, int]]:
        """The loop's own batches, from the first."""
        return iter(self.loop._data_fetcher)  # type: ignore[no-any-return]

    @property
    def predictions(self) -> list[list[Any]]:
        """For each loader."""
        return self.loop._predictions  # type: ignore[no-any-return]

    @property
    def prediction_indices(self) -> list[list[Any]]:
        return self.loop.epoch_batch_indices  # type: ignore[no-any-return]


def in_hook(trainer: Trainer, name: str) -> AbstractContextManager[None]:
    """A context in which `self.log` is allowed as in that hook."""
    return replaced(trainer.lightning_module, "_current_fx_name", name)
