"""Runs each batch of a validation, test or prediction on one rank, and puts the results together."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_tune_dp._lightning.data import dealing, streams
from lightning_tune_dp._lightning.data.evaluation_loaders import ELSEWHERE
from lightning_tune_dp._lightning.internals.lightning_internals import Inside, Seam, replaced
from lightning_tune_dp._lightning.loops.collectives import Collectives
from lightning_tune_dp._lightning.metrics.logged_values import LoggedValues
from lightning_tune_dp._ranks.call import Call


class Evaluation:
    def __init__(self, inside: Inside, call: Call, logged: LoggedValues, collectives: Collectives) -> None:
        self.samples = 0
        self._inside, self._trainer, self._call = inside, inside.trainer, call
        self._logged, self._collectives = logged, collectives
        self._last_batches: dict[int, tuple[Any, ...]] = {}
        """For each loader, the arguments of this rank's last step."""

    @contextmanager
    def attached(self) -> Iterator[None]:
        inside = self._inside
        with ExitStack() as stack:
            for loop in inside.evaluation_loops:
                batch, loader_end, end = inside.evaluation_seams(loop)
                stack.enter_context(end.wrapped(partial(self._end, getattr(loop, batch.name))))
                stack.enter_context(batch.wrapped(partial(self._run_batch, loop)))
                stack.enter_context(loader_end.wrapped(self._pool_and))
            stack.enter_context(inside.prediction_batch.wrapped(partial(self._run_batch, self._trainer.predict_loop)))
            stack.enter_context(inside.prediction_end.wrapped(self._collect_predictions))
            yield

    def _run_batch(
        self, loop: Any, run: Callable[..., None], batch: Any, batch_idx: int, dataloader_idx: int, iterator: Any
    ) -> None:
        seat = self._call.seat
        is_dealt = getattr(self._inside.loaders_of(loop)[dataloader_idx], "dealt", False)
        if batch is ELSEWHERE or (is_dealt and batch_idx % seat.world_size != seat.rank):
            self._inside.pass_over_batch(loop, dataloader_idx)
            return
        self.samples += streams.size_of(batch) or 1
        self._last_batches[dataloader_idx] = (batch, batch_idx, dataloader_idx, iterator)
        with replaced(self._collectives, "in_evaluation_batch", True):
            run(batch, batch_idx, dataloader_idx, iterator)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        collectives = self._collectives
        with (
            self._logged.muted(),
            replaced(collectives, "in_evaluation_batch", True),
            replaced(collectives, "standing_in", True),
        ):
            yield

    def _pool_and(self, then: Callable[[], None]) -> None:
        self._logged.pool_epoch(self.samples)
        then()

    def _end(self, run_batch: Callable[..., None], call_hooks: Callable[[], None]) -> None:
        """A hook that works on the outputs it has collected, as in `torch.stack(outputs)`, fails where there are none.

        Only then does that rank run a batch of another's, and the hook again. What it logs there does not count.
        """
        spares = self._borrow_batches()

        def retry(hook: Callable[..., None], *args: Any) -> None:
            try:
                hook(*args)
            except Exception:
                if not spares:
                    raise
                with self.standing_in():
                    while spares:
                        run_batch(*spares.pop(0))
                self._inside.back_to_epoch_end()
                self._collectives.standing_in = not self.samples
                hook(*args)

        name = "on_test_epoch_end" if self._trainer.testing else "on_validation_epoch_end"
        with ExitStack() as stack:
            stack.enter_context(replaced(self._collectives, "standing_in", False))
            stack.enter_context(self._inside.epoch_values_taken.wrapped(self._pool_and))
            for owner in [*self._trainer.callbacks, self._trainer.lightning_module] if spares else []:
                stack.enter_context(Seam(owner, name).wrapped(retry))
            call_hooks()
        self.samples = 0
        self._last_batches.clear()

    def _borrow_batches(self) -> list[tuple[Any, ...]]:
        """A batch of each loader from which this rank has had none."""
        channel, spares = self._call.channel, []
        had = channel.gather(set(self._last_batches))
        for loader in sorted(set.union(*had) - set.intersection(*had)):
            donor = next(rank for rank, theirs in enumerate(had) if loader in theirs)
            spare = channel.gather(self._last_batches[loader] if channel.rank == donor else None)[donor]
            if spare is not None and loader not in self._last_batches:
                spares.append(spare)
        return spares

    def _collect_predictions(self, call_hooks: Callable[[], Any]) -> Any:
        loop, channel = self._trainer.predict_loop, self._call.channel
        channel.barrier()
        call_hooks()
        if not loop.return_predictions:
            return None
        own = self._inside.predictions_by_loader
        repeated = [getattr(loader, "repeated", False) for loader in self._inside.loaders_of(loop)]
        everyone = channel.collect([[] if same else batches for same, batches in zip(repeated, own, strict=True)])
        for index, same in enumerate(repeated):
            if not same:
                own[index] = dealing.interleave([theirs[index] for theirs in everyone])
        return loop.predictions
