"""The points of Lightning's training loop at which the package steps in."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._upstream import Seam, assign

Fetcher = Any
ClosureResult = Any
"""What Lightning makes of `training_step`'s output. Its `loss` goes to the optimizer and to `on_train_batch_end`."""


class TrainingLoop:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._epoch = epoch
        self.epoch = Seam(epoch, "run")
        self.batch = Seam(epoch, "advance")
        self.automatic_forward = Seam(epoch.automatic_optimization, "_training_step")
        self.closure = Seam(epoch.automatic_optimization, "_make_closure")
        self.after_batch_hooks = Seam(trainer._logger_connector, "on_batch_end")
        self.time_to_validate = Seam(epoch, "_should_check_val_fx")
        self.validation = Seam(epoch.val_loop, "run")
        self.step_end = Seam(epoch, "on_advance_end")
        """With the validation that follows the step, if one is due."""
        self.epoch_end = Seam(fit, "on_advance_end")
        self.epoch_completed = Seam(fit.epoch_progress, "increment_completed")

    @property
    def validates_by_the_clock(self) -> bool:
        return getattr(self._trainer, "_val_check_time_interval", None) is not None  # since Lightning 2.6

    @property
    def epoch_is_ending(self) -> bool:
        return bool(self._epoch._num_ready_batches_reached())

    @property
    def epoch_is_cut_short(self) -> bool:
        """After a step, by `max_steps` or `should_stop`."""
        return bool(self._epoch.done)

    @property
    def batch_progress(self) -> dict[str, Any]:
        return self._epoch.batch_progress.state_dict()

    @batch_progress.setter
    def batch_progress(self, state: dict[str, Any]) -> None:
        self._epoch.batch_progress.load_state_dict(state)

    def result_of(self, output: Any, *, is_normalized: bool = False) -> ClosureResult:
        """For an output of None too, which Lightning itself refuses on several ranks."""
        kind = self._epoch.automatic_optimization.output_result_cls
        return kind.from_training_step_output(output, 1 if is_normalized else self._trainer.accumulate_grad_batches)

    @contextmanager
    def sigterm_only_calling(self, action: Callable[[], None]) -> Iterator[None]:
        """Lightning would broadcast a flag in each step, read it on the host, and swallow any error from that."""
        signals = self._trainer._signal_connector
        with ExitStack() as stack:
            if hasattr(self._epoch, "_broadcast_sigterm_tensor"):  # since Lightning 2.5
                stack.enter_context(Seam(self._epoch, "_broadcast_sigterm_tensor").wrapped(lambda _: None))
            stack.enter_context(Seam(signals, "_sigterm_notifier_fn").wrapped(lambda *_: action()))
            if self._trainer.global_rank:
                stack.enter_context(Seam(signals, "register_signal_handlers").wrapped(lambda _: None))
            yield

    def note_sigterm(self) -> None:
        assign(self._trainer._signal_connector, "received_sigterm", True)

    def silence_learning_rate_bar(self) -> None:
        for callback in callbacks_of(self._trainer):
            if type(callback).__name__ == "_LRCallback":
                assign(callback, "progress_bar_refresh_rate", 0)


class Closure:
    """The parts of what Lightning gives an optimizer. The last two are None when it is not their time."""

    def __init__(self, closure: Any) -> None:
        self._closure = closure
        self.forward: Callable[[], ClosureResult] = closure._step_fn
        self.zero_grad: Callable[[], None] | None = closure._zero_grad_fn
        self.backward: Callable[[Any], None] | None = closure._backward_fn

    def doing(self, everything: Callable[[], ClosureResult]) -> Any:
        self._closure._step_fn, self._closure._zero_grad_fn, self._closure._backward_fn = everything, None, None
        return self._closure


class FilteredFetcher:
    """A fetcher whose batches pass through a function as the loop takes them, which may be after it has read them."""

    def __init__(self, fetcher: Fetcher, function: Callable[[Any], Any]) -> None:
        self._fetcher, self._function = fetcher, function

    def __next__(self) -> tuple[Any, int, int]:
        batch, batch_idx, dataloader_idx = next(self._fetcher)
        return self._function(batch), batch_idx, dataloader_idx

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)
