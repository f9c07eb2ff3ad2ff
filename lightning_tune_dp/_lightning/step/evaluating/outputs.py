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
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._upstream import Seam, replaced

_Kept = tuple[list[Any], list[Any]]
"""The predictions of one loader, and their samples' indices."""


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

    @contextmanager
    def unwritten_if(self, is_run_again: Callable[[], bool]) -> Iterator[None]:
        """A prediction writer must get each batch once."""

        def unless_again(write: Callable[..., None], *args: Any) -> None:
            if not is_run_again():
                write(*args)

        with ExitStack() as stack:
            for writer in self._writers() if self._loop.predicts else ():
                stack.enter_context(Seam(writer, "write_on_batch_end").wrapped(unless_again))
            yield

    def _writers(self) -> list[Any]:
        trainer = self._parts.trainer
        kind = namespace_of(trainer).callbacks.BasePredictionWriter
        return [each for each in callbacks_of(trainer) if isinstance(each, kind)]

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
        codes = (code for _, name, code in self._parts.hooks.between_steps if name == "write_on_epoch_end")
        # Lightning drops them when the hooks have ended.
        kept = list(zip(self._loop.predictions, self._loop.prediction_indices, strict=True))
        if any(code.asks_for_its_rank or code.gathers for code in codes):
            self._deal_out_what_all_have(kept)
            if (predictions := call_hooks()) is not None:
                self._collect(kept)
            return predictions
        self._collect(kept)
        with ExitStack() as stack:
            for writer in self._writers() if self._parts.call.rank else ():
                stack.enter_context(replaced(writer, "write_on_epoch_end", lambda *args: None))
            return call_hooks()

    def _deal_out_what_all_have(self, kept: list[_Kept]) -> None:
        call = self._parts.call
        for index, lists in enumerate(kept):
            shared, positions = self._divided.get(index, (len(lists[0]), []))
            for own in lists:
                own[:shared] = own[call.rank : shared : call.world_size]
            self._divided[index] = 0, [*range(call.rank, shared, call.world_size), *positions]

    def _collect(self, kept: list[_Kept]) -> None:
        for index, (shared, positions) in self._divided.items():
            sent = positions, [each[shared:] for each in kept[index]]
            everyone = self._parts.channel.collect(sent, "collecting predictions")
            for which, own in enumerate(kept[index]):
                entries = [entry for places, theirs in everyone for entry in zip(places, theirs[which], strict=False)]
                own[shared:] = [value for _, value in sorted(entries, key=lambda entry: entry[0])]
