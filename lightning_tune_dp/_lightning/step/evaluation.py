"""Validation, test and prediction: each batch runs on one rank, and what the steps leave behind is put together.

Whether that can be done shows only in what the steps do. So the ranks look after their first batches and at the end of
each loader. If it cannot, they take everything back, and from then on every rank runs every batch.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from torch.nn.parameter import is_lazy

from lightning_tune_dp._lightning.data import loaders
from lightning_tune_dp._lightning.data.batch_pieces import samples_in
from lightning_tune_dp._lightning.data.evaluation_loaders import ELSEWHERE, Loader
from lightning_tune_dp._lightning.effects.bookmark import Holders
from lightning_tune_dp._lightning.effects.collected import Collected
from lightning_tune_dp._lightning.effects.inventory import name_of
from lightning_tune_dp._lightning.internals import data as lightning_data
from lightning_tune_dp._lightning.internals.evaluation import EvaluationLoop
from lightning_tune_dp._lightning.notices import listed
from lightning_tune_dp._lightning.step import piecewise_evaluation
from lightning_tune_dp._lightning.step.outputs import Outputs
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._upstream import replaced

RunBatch = Callable[[Any, int, int, Any], None]
_TO_DIVIDE = " To divide them, let the steps only call `self.log`, update torchmetrics objects and append to lists."
_MISSING_AN_EARLIER_BATCH = (AttributeError, LookupError, NameError, TypeError)
"""What a step raises if it counts on something that an earlier batch has set up."""


@dataclass
class _Run:
    """One pass over one loader, or over several that are zipped."""

    index: int
    loaders: list[Loader]
    run_batch: RunBatch
    collected: Collected | None = None
    """None if every rank runs every batch."""
    is_dealt: bool = False
    """Otherwise each rank has data of its own, and there is no other way to run it."""
    ways_back: list[Callable[[], None]] = field(default_factory=list)
    error: str | None = None
    is_redone: bool = False


class Evaluation:
    """For one of Lightning's loops."""

    def __init__(self, parts: Parts, loop: EvaluationLoop) -> None:
        self._parts, self._loop, self._stage = parts, loop, loop.stage
        self._outputs = Outputs(parts, loop)
        self._run: _Run | None = None
        self._samples = 0
        self._has_looked = self._is_undivided = False
        self._cannot_divide = parts.call.world_size == 1
        self._holders: Holders | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        loop = self._loop
        with ExitStack() as stack:
            for seam, wrapper in (
                (loop.run, self._run_pass),
                (loop.start_loaders, self._start_loaders),
                (loop.start_hooks, self._start_hooks),
                (loop.batch, self._take_batch),
                (loop.loader_end, self._end_loader),
                (loop.end, self._end_pass),
            ):
                if seam is not None:
                    stack.enter_context(seam.wrapped(wrapper))
            stack.enter_context(replaced(loop.loop, "inference_mode", False))  # gloo cannot write to such tensors
            yield

    def _loaders(self) -> list[Any]:
        return lightning_data.loaders_of(self._loop.loop)

    def _run_pass(self, run: Callable[[], Any]) -> Any:
        try:
            return run()
        except BaseException:
            if self._run is not None:
                self._loop.mark_as_in_a_batch()
            raise
        finally:
            self._run, self._samples = None, 0

    def _start_loaders(self, start: Callable[[], None]) -> None:
        self._parts.boundary.meet()
        ours = [each for each in self._loaders() if isinstance(each, loaders.RankLoader)]
        code = self._parts.hooks.in_steps(self._stage)
        if code.names & {"backward", "manual_backward"}:
            self._stop_dividing("they compute gradients, which add up from batch to batch")
        elif code.assigned:
            self._stop_dividing(f"they assign to {listed(sorted(code.assigned))}", _TO_DIVIDE)
        elif code.makes_metrics_that_sync:
            self._stop_dividing(
                "they make a torchmetrics object, whose `compute` waits for all ranks",
                " A sum or a count in that object is too large, though. Pass it `sync_on_compute=False`.",
            )
        elif any(isinstance(each.original, Iterator) for each in ours) and not self._parts.hooks.gather_by_hand:
            self._stop_dividing("the loader is an iterator, which could not be read again if that were needed")
        self._is_undivided = self._cannot_divide or any(map(is_lazy, self._parts.trainer.lightning_module.parameters()))
        for loader, limit in zip(ours, self._loop.limits, strict=False):
            loader.prepare(limit, wants_all=self._is_undivided)
        start()

    def _start_hooks(self, call_hooks: Callable[[], None]) -> None:
        call_hooks()
        parts, inventory = self._parts, self._parts.look_over(self._stage)
        if parts.piece_size is not None:
            self._holders = Holders(inventory, parts.hooks.in_steps(self._stage).names)
        parts.boundary.meet()

    def _stop_dividing(self, reason: str, cure: str = "") -> None:
        self._cannot_divide = self._is_undivided = True
        if self._parts.call.world_size == 1:
            return
        self._parts.notices.warn(
            f"undivided {self._stage}",
            f"Every rank runs every batch of the {self._stage} steps, because {reason}. The result is right, but no "
            f"faster than on one device.{cure}",
        )

    # One loader

    def _begin(self, run_batch: RunBatch, index: int) -> _Run:
        parts, found = self._parts, self._loaders()
        found = found if self._loop.is_zipped else [found[index]]
        if self._holders is not None:
            run_batch = partial(piecewise_evaluation.run_batch, parts, self._stage, self._holders, run_batch)
        run = self._run = _Run(index, [each for each in found if isinstance(each, loaders.RankLoader)], run_batch)  # type: ignore[misc]
        are_alike = bool(run.loaders) and all(each.dealt or each.repeated for each in run.loaders)
        is_repeated = any(each.repeated for each in run.loaders)
        if are_alike and (is_repeated or (self._is_undivided and all(each.has_all for each in run.loaders))):
            parts.boundary.meet()
            return run
        parts.noise.diverge(self._stage, parts.trainer.current_epoch, parts.trainer.global_step)
        run.collected = Collected(self._stage, parts.hooks, parts.metrics, parts.channel, can_be_redone=are_alike)
        run.is_dealt = are_alike
        run.ways_back = [run.collected.before.restore, parts.metrics.go_back(), self._loop.bookmark()]
        return run

    def _take_batch(self, run_batch: RunBatch, batch: Any, position: int, index: int, iterator: Any) -> None:
        call = self._parts.call
        if self._run is not None and self._run.index != index:
            self._finish()
        run = self._run or self._begin(run_batch, index)
        if self._parts.boundary.got_sigterm:
            self._parts.loop.note_sigterm()
        if run.is_redone:
            return
        if batch is ELSEWHERE or run.error or (run.is_dealt and position % call.world_size != call.rank):
            self._outputs.pass_over(position, index)
        elif run.collected is None:
            self._run_whole(run, batch, position)
        else:
            self._run_own(run, run.collected, batch, position, iterator)
        if run.is_dealt and position == call.world_size - 1 and not self._has_looked:
            self._has_looked = True
            self._look(run)

    def _run_own(self, run: _Run, collected: Collected, batch: Any, position: int, iterator: Any) -> None:
        parts, samples = self._parts, samples_in(batch)
        needs_others = parts.hooks.in_steps(self._stage).is_written_for_ddp
        may_hold_errors = run.is_dealt and position and not (needs_others or parts.sharded)
        try:
            with parts.collectives.in_evaluation_batch(alone=not needs_others), self._outputs.of_batch(position):
                run.run_batch(batch, position, run.index, iterator)
        except _MISSING_AN_EARLIER_BATCH as error:  # a real fault comes again when all ranks run all batches
            if not may_hold_errors:
                raise
            run.error = f"{type(error).__name__}: {error}"
        collected.end_batch(position, samples)

    def _run_whole(self, run: _Run, batch: Any, position: int) -> None:
        parts = self._parts
        self._samples += samples_in(batch)
        alone = not parts.hooks.in_steps(self._stage).is_written_for_ddp
        with parts.collectives.in_evaluation_batch(alone=alone), replaced(parts.logged, "muted", parts.call.rank > 0):
            run.run_batch(batch, position, run.index, None)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """For a step that this rank runs only because the others need its shards."""
        parts, collected = self._parts, self._run and self._run.collected
        with (
            parts.collectives.in_evaluation_batch(alone=not parts.hooks.in_steps(self._stage).is_written_for_ddp),
            replaced(parts.collectives, "standing_in", True),
            replaced(parts.logged, "muted", True),
            collected.standing_in() if collected else nullcontext(),
            parts.noise.of("stand-in", generators=self._holders.generators if self._holders else ()),
        ):
            yield

    def _look(self, run: _Run) -> list[str]:
        """Every rank calls this. Returns what cannot be merged, if running the loader again would not help."""
        assert run.collected is not None
        changed = list(map(name_of, run.collected.compare()))
        error = next(filter(None, self._parts.channel.gather(run.error, "looking for errors")), None)
        if not (error or (changed and run.is_dealt and not run.collected.is_gathered_by_hand)):
            return changed
        self._redo(run, run.collected)
        self._stop_dividing(
            f"they change or read {listed(changed)}" if changed else f"a batch fails without those before it ({error})",
            _TO_DIVIDE,
        )
        return []

    def _redo(self, run: _Run, collected: Collected) -> None:
        parts = self._parts
        parts.notices.warn_of(
            list(map(name_of, collected.before.beyond_restoring())),
            "No copy of {} was kept, so what the first batches have done to it stays when they run again. "
            "That is harmless if they assign to it, and wrong if they add to it.",
        )
        for go_back in run.ways_back:
            go_back()
        self._outputs.forget(run.index)
        run.collected, run.is_dealt, run.error = None, False, None
        parts.boundary.meet()
        for loader in self._loaders():
            loader.wants_all = True
        drawn = RandomState.capture()
        was_read = all([loader.rewind() for loader in reversed(run.loaders)])
        if self._loop.is_zipped:
            batches = (batch for batch, _, _ in loaders.drain(self._loop.restart()))
        else:
            batches = loaders.take(iter(run.loaders[0]), run.loaders[0].limit)  # type: ignore[assignment]
        for position, batch in zip(count(), batches):
            self._run_whole(run, batch, position)
        if was_read:
            drawn.restore()
        run.is_redone = True

    def _finish(self) -> None:
        if (run := self._run) is None:
            return
        unmerged = self._look(run) if run.collected is not None else []
        self._parts.notices.warn_of(
            unmerged,
            f"The {self._stage} steps change {{}}, but each rank sees only its own batches, and such changes cannot be "
            "put together. You get rank 0's value, which differs from one device's. Append to a list, or use a "
            "torchmetrics object.",
        )
        if run.collected is None:
            self._parts.look_over(self._stage)
        else:
            self._samples += run.collected.samples
            run.collected.merge()
            self._outputs.end_loader(run.index)
        self._parts.gathering.after_steps(self._stage, run.collected)
        self._run = None

    def _end_loader(self, close_books: Callable[[], None]) -> None:
        self._finish()
        self._pool_and(close_books)

    def pool_epoch(self) -> None:
        self._parts.logged.pool_epoch(self._samples, whole=self._parts.gathering.sees_the_whole(self._stage))

    def _pool_and(self, then: Callable[[], None]) -> None:
        self.pool_epoch()
        then()

    def _end_pass(self, call_hooks: Callable[[], Any]) -> Any:
        self._finish()
        self._parts.boundary.meet()
        if self._loop.predicts:
            return self._outputs.end_prediction(call_hooks)
        with self._loop.epoch_values_taken.wrapped(self._pool_and):
            return call_hooks()
