"""Every private name of Lightning that the package uses.

A `Seam` is a method of one object, which we wrap for the length of a call. No class is ever changed.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

BARRIER_BEFORE_SETUP = "pre_setup"
_MISSING = object()
_STEPS = ("forward", "training_step", "validation_step", "test_step", "predict_step")


def namespace_of(obj: object) -> Any:
    """`lightning.pytorch` or `pytorch_lightning`, whichever the object's class comes from."""
    legacy = any(cls.__module__.startswith("pytorch_lightning.") for cls in type(obj).__mro__)
    return importlib.import_module("pytorch_lightning" if legacy else "lightning.pytorch")


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = vars(owner).get(name, _MISSING)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if before is _MISSING:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = before


def tell_prediction_writers(batch_sampler: Any, batches: list[Any]) -> None:
    if type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper":
        batch_sampler.seen_batch_indices = batches


@dataclass(frozen=True)
class Seam:
    owner: Any
    name: str

    def wrapped(self, wrapper: Callable[..., Any]) -> Any:
        """A context in which calls go to `wrapper(original, *arguments)`."""
        return replaced(self.owner, self.name, functools.partial(wrapper, getattr(self.owner, self.name)))


class Construction:
    """A Trainer's accelerator connector, at the moment when it gives the strategy its accelerator.

    A strategy is never handed the connector, so it is taken from the calling frame.
    """

    def __init__(self, frame: FrameType) -> None:
        assert frame.f_back is not None
        self._connector = frame.f_locals["self"]
        self.namespace = namespace_of(self._connector)
        self.devices: list[torch.device] = self._connector._parallel_devices
        self.num_nodes: int = self._connector._num_nodes_flag
        # The connector has by now overwritten its own record of what the user typed.
        self.typed = {name: frame.f_back.f_locals[name] for name in ("accelerator", "devices")}

    @staticmethod
    def is_at(frame: FrameType) -> bool:
        return frame.f_code.co_name == "_lazy_init_strategy"

    def go_on_with(self, strategy: Any, devices: list[torch.device], num_nodes: int) -> None:
        connector = self._connector
        if devices[0].type != self.devices[0].type:
            connector._accelerator_flag, connector.accelerator = "cpu", self.namespace.accelerators.CPUAccelerator()
            connector.precision_plugin = connector._check_and_init_precision()
        connector.strategy, connector._num_nodes_flag = strategy, num_nodes
        strategy._accelerator, strategy.parallel_devices = connector.accelerator, devices


class StrategyHooks:
    """The private methods that our strategies override, under public names."""

    _launcher: Any
    _layer_sync: Any
    _timeout: Any

    def make_launcher(self) -> Any:
        raise NotImplementedError

    def _configure_launcher(self) -> None:
        self._launcher = self.make_launcher()

    def wrap_model(self, model: torch.nn.Module) -> torch.nn.Module:
        return super()._setup_model(model)  # type: ignore[misc, no-any-return]

    def _setup_model(self, model: torch.nn.Module) -> Any:
        return self.wrap_model(model)

    def apply_sync_batchnorm(self, model: torch.nn.Module) -> None:
        if self._layer_sync is not None:
            self._layer_sync.apply(model)

    @property
    def timeout(self) -> Any:
        return self._timeout


class Inside:
    """The inside of one Trainer."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._namespace = namespace_of(trainer)
        fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.evaluation_loops = (epoch.val_loop, trainer.validate_loop, trainer.test_loop)
        self.data_loops = (fit, *self.evaluation_loops, trainer.predict_loop)
        self.results = [loop._results for loop in (epoch, *self.evaluation_loops)]
        self.epoch = Seam(epoch, "run")
        self.epoch_end = Seam(fit, "on_advance_end")
        self.epoch_completed = Seam(fit.epoch_progress, "increment_completed")
        self.training_batch = Seam(epoch, "advance")
        self.automatic_step = Seam(epoch.automatic_optimization, "run")
        self.manual_step = Seam(epoch.manual_optimization, "run")
        self.time_to_validate = Seam(epoch, "_should_check_val_fx")
        self.validation_in_fit = Seam(epoch.val_loop, "run")
        self.epoch_values_taken = Seam(trainer._logger_connector, "on_epoch_end")
        self.checkpoint_choice = Seam(trainer._checkpoint_connector, "_select_ckpt_path")
        self.prediction_batch = Seam(trainer.predict_loop, "_predict_step")
        self.prediction_end = Seam(trainer.predict_loop, "_on_predict_epoch_end")

    @staticmethod
    def evaluation_seams(loop: Any) -> tuple[Seam, Seam, Seam]:
        """One batch, the end of one loader, and the hooks at the end of all."""
        return (
            Seam(loop, "_evaluation_step"),
            Seam(loop, "_store_dataloader_outputs"),
            Seam(loop, "_on_evaluation_epoch_end"),
        )

    @staticmethod
    def loader_seams(loop: Any) -> tuple[Seam, Seam]:
        """The request for the user's loaders, and the set-up around it."""
        return Seam(loop._data_source, "dataloader"), Seam(loop, "setup_data")

    # Sending a Trainer, and calling it on other ranks

    @property
    def tuner_exit(self) -> type[Exception]:
        """`lr_find` raises this out of `fit` when it has succeeded."""
        return self._namespace.utilities.exceptions._TunerExitException  # type: ignore[no-any-return]

    @property
    def only_finds_learning_rate(self) -> bool:
        return any(getattr(callback, "_early_exit", False) for callback in self.trainer.callbacks)

    def finish_after_tuner_exit(self) -> None:
        self._namespace.trainer.call._call_teardown_hook(self.trainer)
        self.trainer._teardown()

    def finish_after(self, error: BaseException) -> None:
        """What Lightning does around `launch`, and so only on rank 0."""
        self._namespace.trainer.call._interrupt(self.trainer, error)
        self.trainer._teardown()

    @contextmanager
    def travelling_light(self, *, new_datamodule: bool) -> Iterator[None]:
        """A used Trainer still holds the data and the optimizers of its last call. Other ranks need neither."""
        trainer, module = self.trainer, self.trainer.lightning_module
        left_out: list[tuple[Any, str, Any]] = [(trainer._data_connector, "_datahook_selector", None)]
        for loop in self.data_loops:
            left_out += [(loop, "_combined_loader", None), (loop, "_data_fetcher", None)]
            left_out += [(loop._data_source, "instance", None)]
        left_out += [(trainer.predict_loop, "_predictions", []), (trainer.strategy, "_model", None)]
        left_out += [(trainer.strategy, "_optimizers", []), (trainer.strategy, "lr_scheduler_configs", [])]
        left_out += [(trainer.profiler, "_lightning_module", None)]
        left_out += [(callback, name, None) for callback in trainer.callbacks for name in ("log", "log_dict")]
        if new_datamodule:
            left_out += [(trainer, "datamodule", None)]
        if module._compiler_ctx is not None:
            left_out += [(module, name, module._compiler_ctx[f"original_{name}"]) for name in _STEPS]
        with ExitStack() as stack:
            for owner, name, value in left_out:
                stack.enter_context(replaced(owner, name, value))
            yield

    def compile_again(self) -> None:
        module = self.trainer.lightning_module
        if module._compiler_ctx is not None:
            for name in _STEPS:
                setattr(module, name, module._compiler_ctx["dynamo_ctx"](getattr(module, name)))

    @contextmanager
    def without_sampler_injection(self) -> Iterator[bool]:
        """Yields the user's `use_distributed_sampler`. Injection would hide the user's own sampler from us."""
        connector = self.trainer._accelerator_connector
        wanted = connector.use_distributed_sampler
        with replaced(connector, "use_distributed_sampler", False):
            yield wanted

    @contextmanager
    def without_sigterm_broadcast(self) -> Iterator[None]:
        """Lightning broadcasts a flag in each step and swallows any error from it. Ours rides with `should_stop`."""
        signals = self.trainer._signal_connector
        with ExitStack() as stack:
            stack.enter_context(replaced(self.epoch.owner, "_broadcast_sigterm_tensor", lambda: None))
            stack.enter_context(replaced(signals, "_sigterm_notifier_fn", lambda *_: self.note_sigterm()))
            if self.trainer.global_rank:
                stack.enter_context(replaced(signals, "register_signal_handlers", lambda: None))
            yield

    def note_sigterm(self) -> None:
        self.trainer._signal_connector.received_sigterm = True

    def silence_learning_rate_bar(self) -> None:
        for callback in self.trainer.callbacks:
            if type(callback).__name__ == "_LRCallback":
                callback.progress_bar_refresh_rate = 0

    # Loaders

    @staticmethod
    def loaders_of(loop: Any) -> list[Any]:
        return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)

    @staticmethod
    def set_loaders(loop: Any, shown: list[Any], iterated: list[Any]) -> None:
        if loop._combined_loader is not None:
            loop._combined_loader.flattened = shown
            loop._combined_loader._flattened = iterated

    @staticmethod
    def is_zipped(loaders: Any) -> bool:
        return bool(getattr(loaders, "_mode", "sequential") != "sequential")

    def pass_over_batch(self, loop: Any, dataloader_idx: int) -> None:
        """Keep an evaluation loop's books for a batch that another rank runs."""
        for stage in ("ready", "started", "processed", "completed"):
            getattr(loop.batch_progress, f"increment_{stage}")()
        if loop._results is not None:
            loop._results.dataloader_idx = dataloader_idx if loop._is_sequential and loop.num_dataloaders > 1 else None
            loop._has_run |= not self.trainer.sanity_checking

    def back_to_epoch_end(self) -> None:
        self.trainer._logger_connector.epoch_end_reached()
        self.trainer._logger_connector._evaluation_epoch_end()

    def in_hook(self, name: str) -> Any:
        """A context in which `self.log` is allowed as in that hook."""
        return replaced(self.trainer.lightning_module, "_current_fx_name", name)

    @property
    def predictions_by_loader(self) -> list[list[Any]]:
        return self.trainer.predict_loop._predictions  # type: ignore[no-any-return]

    # Logged values

    @property
    def active_results(self) -> Any:
        return self.trainer._results

    @staticmethod
    def key_of(results: Any, hook: str, name: str, add_dataloader_idx: bool) -> str:
        suffix = f".{results.dataloader_idx}" if add_dataloader_idx and results.dataloader_idx is not None else ""
        return f"{hook}.{name}{suffix}"

    @staticmethod
    def step_value(entry: Any) -> Any:
        return entry._forward_cache

    @staticmethod
    def set_step_value(entry: Any, value: torch.Tensor) -> None:
        entry._forward_cache = value

    @staticmethod
    def has_epoch_value(entry: Any) -> bool:
        return entry._computed is not None

    @staticmethod
    def set_epoch_value(entry: Any, value: torch.Tensor | None) -> None:
        entry._computed = value

    # Resuming

    @property
    def epoch_is_ending(self) -> bool:
        return bool(self.epoch.owner._num_ready_batches_reached())

    def preload_checkpoint(self, path: str) -> dict[str, Any]:
        """Lightning restores from what is loaded here, unless a `ckpt_path` replaces it."""
        connector = self.trainer._checkpoint_connector
        has_option = "weights_only" in inspect.signature(connector.resume_start).parameters
        connector.resume_start(path, **({"weights_only": False} if has_option else {}))
        return connector._loaded_checkpoint  # type: ignore[no-any-return]

    def resume_at_epoch_start(self) -> None:
        """With `max_steps` Lightning takes every checkpoint to be from mid-epoch, and would run an empty epoch."""
        self.trainer.fit_loop._restarting = False
        self.epoch.owner.restarting = False
        getattr(self.epoch.owner, "reset_restart_stage", lambda: None)()
        if hasattr(self.trainer.fit_loop, "is_resuming"):  # before that existed, the epoch restarted them itself
            self.restart_loaders()

    def resume_in_mid_epoch(self) -> None:
        """Lightning counts the batches that are done, but would read the loader from its start."""
        fetcher, done = self.restart_loaders(), self.epoch.owner.batch_progress.current.processed
        if not any(hasattr(loader, "load_state_dict") for loader in self.loaders_of(self.trainer.fit_loop)):
            fetcher.fetched -= sum(1 for _ in zip(range(done), fetcher, strict=False))
        self.trainer.fit_loop._restarting = False  # or the plateau scheduler would skip this epoch
        validation = self.validation_in_fit.owner
        if not hasattr(self.epoch.owner, "_skip_next_val") and validation.batch_progress.is_last_batch:
            # Older releases would repeat the validation that wrote the checkpoint, and so its report.
            once = ExitStack()
            once.enter_context(replaced(validation, "run", once.close))

    def restart_loaders(self) -> Any:
        fit = self.trainer.fit_loop
        for loader in self.loaders_of(fit):
            self._namespace.loops.fit_loop._set_sampler_epoch(loader, fit.epoch_progress.current.processed)
        return iter(fit._data_fetcher)
