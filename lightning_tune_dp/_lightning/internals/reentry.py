"""Leaving Lightning's fit before a step, and entering it there again with no hook called twice."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from lightning_tune_dp._lightning.internals import data, sending
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._upstream import Seam, assign, replaced


def stage_seam(trainer: Trainer) -> Seam:
    """Runs the fit itself. A finder of the learning rate or the batch size runs the same loop from a hook."""
    return Seam(trainer, "_run_stage")


def _loops(trainer: Trainer) -> tuple[data.Loop, data.Loop]:
    return trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop


class LoopState:
    """What leaving the loops loses. Its pickle belongs with that of the Trainer."""

    def __init__(self, trainer: Any) -> None:
        fit, validation = _loops(trainer)
        self._trainer = trainer
        self._loaders = [fit._combined_loader, validation._combined_loader]
        self._has_validated = validation._data_fetcher is not None
        fetcher, module, strategy = fit._data_fetcher, trainer.lightning_module, trainer.strategy
        self._fetching = {name: getattr(fetcher, name) for name in ("fetched", "length", "done")}
        self._left_behind = [
            (fit, "_restarting", fit._restarting),
            (validation, "_data_fetcher", validation._data_fetcher),
            *((loop._data_source, "instance", loop._data_source.instance) for loop in (fit, validation)),
            (trainer._data_connector, "_datahook_selector", trainer._data_connector._datahook_selector),
            (module, "trainer", trainer),
            (strategy, "model", module),
            (strategy, "optimizers", strategy.optimizers),
            (strategy, "_lightning_optimizers", strategy._lightning_optimizers),  # the user may have kept them
            (strategy, "lr_scheduler_configs", strategy.lr_scheduler_configs),
        ]

    def leave(self) -> None:
        """Once the loops have the user's own loaders back."""
        for loop in _loops(self._trainer):
            if loop._data_fetcher is not None:
                loop._data_fetcher.teardown()
                assign(loop._data_fetcher, "_combined_loader", None)  # or a second teardown would fail
            if loop._combined_loader is not None:
                loop._combined_loader.reset()  # stops its workers
            assign(loop, "_combined_loader", None)

    @contextmanager
    def travelling(self) -> Iterator[None]:
        """What only rank 0 uses stays here."""
        trainer = self._trainer
        with (
            ExitStack() as stack,
            sending.travelling_light(trainer, new_datamodule=False),
            replaced(trainer, "profiler", namespace_of(trainer).profilers.PassThroughProfiler()),
            replaced(trainer.strategy, "_checkpoint_io", None),
            replaced(trainer._accelerator_connector, "checkpoint_io", None),
            replaced(trainer._signal_connector, "_original_handlers", {}),
        ):
            for each in trainer.strategy._lightning_optimizers:  # its own pickle cannot be loaded
                reduction = namespace_of(trainer).core.optimizer.LightningOptimizer, (each.optimizer,)
                stack.enter_context(replaced(each, "__reduce_ex__", lambda _, reduction=reduction: reduction))
            yield

    def arrive(self, rank: int) -> None:
        trainer = self._trainer
        for owner, name, value in self._left_behind:
            setattr(owner, name, value)
        for each in trainer.strategy._lightning_optimizers:
            assign(each, "_strategy", weakref.proxy(trainer.strategy))
        trainer._callback_connector._attach_model_logging_functions()
        if rank and (bar := trainer.progress_bar_callback) is not None:
            bar.disable()
            if hasattr(bar, "init_train_tqdm"):
                bar.train_progress_bar = bar.init_train_tqdm()

    def set_up_loaders(self, request: Callable[[data.Loop, Callable[[], Any]], Any]) -> list[Any]:
        """The same as before, without asking the user. Returns those whose workers had been started for validation."""
        trainer = self._trainer
        fit, validation = _loops(trainer)
        kept = [(fit, "_last_train_dl_reload_epoch"), (fit, "max_batches"), (trainer, "val_check_batch")]
        kept += [(validation, "_last_val_dl_reload_epoch"), (validation, "_seen_batches_per_dataloader")]
        kept += [(trainer, "_last_val_time")] if hasattr(trainer, "_last_val_time") else []
        kept += [(self._loaders[0], "_limits")]
        with ExitStack() as stack:
            for owner, name in kept:
                stack.enter_context(replaced(owner, name, getattr(owner, name)))
            stack.enter_context(replaced(fit, "_load_combined_loader_states", lambda: None))
            for loop, loaders in zip((fit, validation), self._loaders, strict=True):
                if loaders is not None:
                    trainer.training, trainer.validating = loop is fit, loop is validation
                    with replaced(loop._data_source, "dataloader", lambda: request(loop, lambda: loaders)):  # noqa: B023
                        loop.setup_data()
            trainer.training = True
        vars(fit._data_fetcher).update(self._fetching)
        assign(fit._data_fetcher, "_start_profiler", fit.epoch_loop._on_before_fetch)
        assign(fit._data_fetcher, "_stop_profiler", fit.epoch_loop._on_after_fetch)
        started = data.loaders_of(validation) if self._has_validated else []
        return [loader for loader in started if getattr(loader, "persistent_workers", False)]

    def train_on(self) -> None:
        trainer = self._trainer
        fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        with ExitStack() as stack:
            for name in ("reset", "on_run_start", "on_advance_start"):
                _skip_once(Seam(fit, name), stack.enter_context(ExitStack()))
            for name in ("reset", "on_run_start"):
                _skip_once(Seam(epoch, name), stack.enter_context(ExitStack()))
            with torch.autograd.set_detect_anomaly(trainer._detect_anomaly):
                fit.run()

    def end_fit(self) -> None:
        """As `Trainer.fit` does after its loop."""
        trainer, inside = self._trainer, namespace_of(self._trainer).trainer
        trainer._teardown()
        inside.call._call_callback_hooks(trainer, "on_fit_end")
        inside.call._call_lightning_module_hook(trainer, "on_fit_end")
        inside.call._call_teardown_hook(trainer)
        trainer.state.status, trainer.state.stage = inside.states.TrainerStatus.FINISHED, None


def _skip_once(seam: Seam, once: ExitStack) -> None:
    once.enter_context(seam.wrapped(lambda *_: once.close()))
