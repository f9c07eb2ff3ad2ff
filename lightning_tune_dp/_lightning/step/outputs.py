"""What a divided evaluation hands to Lightning: predictions, values for the loggers, and the progress bar's count.

Rank 0 gets them all, in one device's order.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_tune_dp._lightning.effects import user_code
from lightning_tune_dp._lightning.internals.evaluation import EvaluationLoop
from lightning_tune_dp._lightning.internals.namespaces import namespace_of
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._upstream import Seam, replaced

_OWN_RANK = {"global_rank", "local_rank", "get_rank"}


class Outputs:
    def __init__(self, parts: Parts, loop: EvaluationLoop) -> None:
        self._parts, self._loop = parts, loop
        self._positions: list[int] = []
        self._for_loggers: list[tuple[int, int, Any, int | None]] = []
        self._divided: dict[int, tuple[int, list[int]]] = {}
        """For each loader of a prediction: how many batches all ranks have run, and the positions of this rank's."""

    @contextmanager
    def of_batch(self, position: int) -> Iterator[None]:
        def hold_back(number: int, _: Any, metrics: Any, step: int | None = None) -> None:
            self._for_loggers.append((position, number, metrics, step))

        self._positions.append(position)
        with ExitStack() as stack:
            for number, logger in enumerate(self._parts.trainer.loggers):
                stack.enter_context(Seam(logger, "log_metrics").wrapped(partial(hold_back, number)))
            yield

    def pass_over(self, position: int, index: int) -> None:
        """For a batch that another rank runs."""
        self._loop.pass_over_batch(index)
        trainer, name = self._parts.trainer, f"on_{self._loop.stage}_batch_end"
        bar = trainer.progress_bar_callback
        if trainer.is_global_zero and bar is not None and self._positions and not user_code.own_hook(bar, name):
            getattr(bar, name)(trainer, trainer.lightning_module, None, None, position, index)

    def forget(self, index: int, shared: int) -> None:
        self._positions, self._for_loggers = [], []
        if self._loop.predicts:
            del self._loop.predictions[index][shared:], self._loop.prediction_indices[index][shared:]

    def end_loader(self, index: int, shared: int) -> None:
        """Every rank calls this."""
        if self._loop.predicts:
            self._divided[index] = shared, self._positions
        elif self._parts.trainer.loggers:
            everyone = self._parts.channel.collect(self._for_loggers, "logging an evaluation's steps")
            entries = sorted((entry for theirs in everyone for entry in theirs), key=lambda entry: entry[0])
            for _, number, metrics, step in entries if self._parts.call.rank == 0 else ():
                self._parts.trainer.loggers[number].log_metrics(metrics, step)
        self._positions, self._for_loggers = [], []

    def end_prediction(self, call_hooks: Callable[[], Any]) -> Any:
        """A writer gets all predictions, on rank 0. One that asks for its rank gets each rank's own, as under DDP."""
        kind = namespace_of(self._parts.trainer).callbacks.BasePredictionWriter
        writers = [
            (owner, code)
            for owner, name, code in self._parts.hooks.between_steps
            if isinstance(owner, kind) and name == "write_on_epoch_end"
        ]
        if any(code.names & _OWN_RANK or code.gathers for _, code in writers):
            predictions = call_hooks()
            self._collect_predictions()
            return predictions
        self._collect_predictions()
        with ExitStack() as stack:
            for writer, _ in writers if self._parts.call.rank else ():
                stack.enter_context(replaced(writer, "write_on_epoch_end", lambda *args: None))
            return call_hooks()

    def _collect_predictions(self) -> None:
        while self._divided:
            index, (shared, positions) = self._divided.popitem()
            lists = self._loop.predictions[index], self._loop.prediction_indices[index]
            everyone = self._parts.channel.collect(
                (positions, [each[shared:] for each in lists]), "collecting predictions"
            )
            for which, own in enumerate(lists):
                entries = [entry for places, theirs in everyone for entry in zip(places, theirs[which], strict=False)]
                own[shared:] = [value for _, value in sorted(entries, key=lambda entry: entry[0])]
