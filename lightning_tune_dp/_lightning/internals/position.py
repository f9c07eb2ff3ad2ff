"""Where a fit stands in its epochs and in its data, and putting Lightning's loops there."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_tune_dp._lightning.internals import data
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.internals.training import Fetcher
from lightning_tune_dp._upstream import Seam, assign, replaced


@contextmanager
def at_global_step(trainer: Trainer, step: int) -> Iterator[None]:
    epoch = trainer.fit_loop.epoch_loop
    with (
        replaced(epoch.automatic_optimization.optim_progress.optimizer.step.total, "completed", step),
        replaced(epoch.manual_optimization.optim_step_progress.total, "completed", step),
    ):
        yield


class Position:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._fit: data.Loop = trainer.fit_loop
        self._epoch: data.Loop = trainer.fit_loop.epoch_loop
        self.loops = {"train": self._fit, "val": self._epoch.val_loop}
        self.loaders_start = Seam(self._fit, "_load_combined_loader_states")
        """New training loaders are iterated right after this."""
        self.training = Seam(self._fit, "run")
        self.epoch_start = Seam(self._fit, "on_advance_start")
        self.batches_reset = Seam(self._epoch, "reset")
        self.pass_start = Seam(self._epoch, "on_run_start")
        """Starts the loaders over, unless this is the first epoch."""
        self.batch = Seam(self._epoch, "advance")
        self.validation = Seam(self._epoch.val_loop, "run")

    @property
    def batches_done(self) -> int:
        """In this epoch."""
        return self._epoch.batch_progress.current.ready  # type: ignore[no-any-return]

    @property
    def batches_so_far(self) -> int:
        """Changes with each batch of training or validation."""
        return sum(loop.batch_progress.total.ready for loop in (self._epoch, self._epoch.val_loop))

    @property
    def is_at_its_limit(self) -> bool:
        trainer = self._trainer
        return trainer.current_epoch == trainer.max_epochs or trainer.global_step == trainer.max_steps

    @property
    def epochs_between_reloads(self) -> int:
        return self._trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined, no-any-return]

    @property
    def is_accumulating(self) -> bool:
        return bool(self._epoch._should_accumulate())

    @property
    def has_validated(self) -> bool:
        return self._epoch.val_loop._data_fetcher is not None

    @contextmanager
    def in_epoch(self, epoch: int) -> Iterator[None]:
        progress = self._fit.epoch_progress.current
        with replaced(progress, "processed", epoch), replaced(progress, "completed", epoch):
            yield

    @contextmanager
    def at_step(self, global_step: int, callback_metrics: dict[str, Any]) -> Iterator[None]:
        with (
            at_global_step(self._trainer, global_step),
            replaced(self._trainer._logger_connector, "_callback_metrics", dict(callback_metrics)),
        ):
            yield

    @contextmanager
    def before_the_epochs_batches(self) -> Iterator[None]:
        total = self._epoch.batch_progress.total
        with replaced(total, "ready", total.ready - self.batches_done):
            yield

    def stop_restarting(self) -> None:
        """Lightning guesses from its counters where a checkpoint was written, and then skips or repeats some work."""
        assign(self._fit, "_restarting", False)
        self._epoch.restarting = False
        for loop in (self._fit, self._epoch):
            getattr(loop, "reset_restart_stage", lambda: None)()  # since Lightning 2.5

    @contextmanager
    def training_no_further(self) -> Iterator[None]:
        """The hooks at the start and the end of training, which Lightning leaves out if no step is left."""
        self._fit.on_run_start()
        yield
        self._fit.on_run_end()
        self.stop_restarting()  # for the next fit of this Trainer
        getattr(self._fit, "on_iteration_done", lambda: None)()  # since Lightning 2.5

    def forget_train_loaders(self) -> None:
        """Lightning then asks for them again."""
        assign(self._fit, "_combined_loader", None)

    def set_up_validation(self) -> None:
        self._trainer.validating = True
        self._epoch.val_loop.setup_data()
        self._trainer.training = True

    def note_request(self, name: str, epoch: int) -> None:
        """`reload_dataloaders_every_n_epochs` counts from there."""
        assign(
            self.loops[name], {"train": "_last_train_dl_reload_epoch", "val": "_last_val_dl_reload_epoch"}[name], epoch
        )

    def tell_samplers_the_epoch(self) -> None:
        for loader in data.loaders_of(self._fit):
            namespace_of(self._trainer).loops.fit_loop._set_sampler_epoch(loader, self._trainer.current_epoch)

    @staticmethod
    def iterator_of(fetcher: Fetcher) -> Any:
        """Another object after each start."""
        return fetcher.iterator._iterator
