"""Validation, test and prediction: each batch runs on one rank, and what the steps leave behind is put together.

Whether that can be done shows only in what the steps do. So the ranks look after their first batches and at the end of
each loader. If it cannot, they take everything back and try again with what they have learned: stand-ins for other
containers, tripwires on attributes, or a first batch that all ranks run. In the end every rank runs every batch,
and only the calls of layers are divided.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from lightning_tune_dp._lightning.data import loaders
from lightning_tune_dp._lightning.data.batch import Batch
from lightning_tune_dp._lightning.data.evaluation_loaders import ELSEWHERE, Loader
from lightning_tune_dp._lightning.effects import optimizer_settings
from lightning_tune_dp._lightning.effects.of_evaluation import OfEvaluation, OutOfSight
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.internals import data as lightning_data
from lightning_tune_dp._lightning.internals.evaluation import EvaluationLoop
from lightning_tune_dp._lightning.notices import listed
from lightning_tune_dp._lightning.step.evaluating import logger_use
from lightning_tune_dp._lightning.step.evaluating.by_calls import ByCalls
from lightning_tune_dp._lightning.step.evaluating.dividing import Dividing
from lightning_tune_dp._lightning.step.evaluating.in_pieces import InPieces, in_one_piece
from lightning_tune_dp._lightning.step.evaluating.outputs import Outputs
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._ranks.failures import memory
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._upstream import replaced

RunBatch = Callable[[Any, int, int, Any], None]
_ABOUT_OTHER_BATCHES = (AttributeError, LookupError, NameError, TypeError, StopIteration)
"""What a step raises if it counts on something that an earlier batch has set up, or to end the loop."""
_READ_A_GENERATOR = ("fork_rng", "isolate_rng", "get_rng_state", "initial_seed")
"""They use its state and leave no trace of that, so it must be rank 0's."""


@dataclass
class _Run:
    """One pass over one loader, or over several that are zipped."""

    index: int
    loaders: list[Loader]
    run_batch: RunBatch
    reach: Reach
    is_dealt: bool
    """Otherwise each rank has data of its own, and there is no other way to run it."""
    shared: float = 0
    """How many of the first batches every rank runs."""
    done: int = 0
    """How many of those have been run."""
    collected: OfEvaluation | None = None
    """From the first divided batch on."""
    ways_back: list[Callable[[], None]] = field(default_factory=list)
    settings: optimizer_settings.Bookmark | None = None
    """Before the first divided batch, if the batches are dealt out."""
    error: str | None = None
    numbers: RandomState | None = None
    """Before the first divided batch, if that can be undone."""
    has_drawn: bool = False
    """On one device a batch's random numbers follow from those of all earlier batches."""
    logger_uses: list[int] | None = None
    """The batches that have asked for a logger on another rank than 0. None if that is not watched."""
    calls: ByCalls | None = None
    largest_batch: int = 0
    """Of those that have been run undivided."""
    is_redone: bool = False
    watching: ExitStack = field(default_factory=ExitStack)


class Evaluation:
    """For one of Lightning's loops."""

    def __init__(self, parts: Parts, loop: EvaluationLoop) -> None:
        self._parts, self._loop, self._stage = parts, loop, loop.stage
        self._outputs, self._dividing = Outputs(parts, loop), Dividing(parts, loop.stage)
        self._run: _Run | None = None
        self._samples = 0
        self._has_looked = False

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
            with replaced(self._parts.logged, "is_alike", False):
                return run()
        except BaseException:
            if self._run is not None:
                self._loop.mark_as_in_a_batch()
            raise
        finally:
            if self._run is not None:
                self._run.watching.close()
            self._run, self._samples = None, 0

    def _start_loaders(self, start: Callable[[], None]) -> None:
        self._parts.boundary.meet()
        ours = [each for each in self._loaders() if isinstance(each, loaders.RankLoader)]
        self._dividing.look_ahead(ours)
        for loader, limit in zip(ours, self._loop.limits, strict=False):
            loader.prepare(limit, shared=self._dividing.batches_to_share)
        start()

    def _start_hooks(self, call_hooks: Callable[[], None]) -> None:
        call_hooks()
        self._parts.look_over(self._stage)
        self._parts.boundary.meet()

    # One loader

    def _begin(self, run_batch: RunBatch, index: int) -> _Run:
        parts, found = self._parts, self._loaders()
        found = found if self._loop.is_zipped else [found[index]]
        ours: list[Any] = [each for each in found if isinstance(each, loaders.RankLoader)]
        reach = parts.reach(self._stage)
        if parts.piece_size is not None and self._dividing.sets_up_the_training:
            run_batch = partial(in_one_piece, run_batch)
        elif parts.piece_size is not None:
            run_batch = InPieces(parts, reach, run_batch)
        are_alike = bool(ours) and all(each.dealt or each.repeated for each in ours)
        run = self._run = _Run(index, ours, run_batch, reach, are_alike)
        run.watching.callback(reach.close)
        if are_alike:
            wanted = math.inf if any(each.repeated for each in ours) else self._dividing.batches_to_share
            run.shared = wanted if all(each.shared >= wanted or each.repeated for each in ours) else 0
        if run.shared:
            parts.boundary.meet()
        return run

    def _divide(self, run: _Run) -> None:
        parts = self._parts
        if run.is_dealt and not (self._is_written_for_ddp or parts.hooks.gather_by_hand):
            run.numbers, run.error = RandomState.capture(parts.call.device), self._dividing.compare_ranks(run.reach)
            is_watched = parts.call.rank and logger_use.may_come(parts.trainer, parts.hooks.in_steps(self._stage))
            run.logger_uses = [] if is_watched else None
        parts.logged.is_alike = False
        if run.numbers is None or parts.hooks.in_steps(self._stage).names.isdisjoint(_READ_A_GENERATOR):
            parts.noise.diverge(self._stage, parts.trainer.current_epoch, parts.trainer.global_step)
        can_stop = run.is_dealt and not (parts.sharded or self._is_written_for_ddp)
        collected = OfEvaluation(
            run.reach, parts.hooks, parts.metrics, parts.channel, can_be_redone=run.is_dealt, can_stop=can_stop
        )
        run.collected = run.watching.enter_context(closing(collected))
        run.ways_back = [self._loop.bookmark(), *([] if self._loop.predicts else [parts.logged.bookmark()])]
        if run.is_dealt:
            run.settings = optimizer_settings.Bookmark(parts.trainer)
            run.ways_back.append(run.settings.go_back)

    @property
    def _is_written_for_ddp(self) -> bool:
        return self._parts.hooks.in_steps(self._stage).is_written_for_ddp

    def _take_batch(self, run_batch: RunBatch, batch: Any, position: int, index: int, iterator: Any) -> None:
        if self._run is not None and self._run.index != index:
            self._finish()
        run = self._run or self._begin(run_batch, index)
        if self._parts.boundary.got_sigterm:
            self._parts.loop.note_sigterm()
        if not run.is_redone:
            self._take(run, batch, position, iterator)
        if run.is_dealt and not self._loop.is_zipped and position + 1 == self._loop.limits[index]:
            self._finish()  # before the next loader starts, which draws a number

    def _take(self, run: _Run, batch: Any, position: int, iterator: Any) -> None:
        call = self._parts.call
        if run.collected is None and position >= run.shared:
            self._divide(run)
        is_anothers = run.collected is not None and run.is_dealt and position % call.world_size != call.rank
        if batch is ELSEWHERE or run.error or is_anothers:
            self._outputs.pass_over(position, run.index)
        elif run.collected is None:
            self._run_whole(run, batch, position)
        else:
            self._run_own(run, run.collected, batch, position, iterator)
        if run.is_dealt and position == run.shared + call.world_size - 1 and not self._has_looked:
            self._has_looked = True
            self._look(run)

    def _run_own(self, run: _Run, collected: OfEvaluation, batch: Any, position: int, iterator: Any) -> None:
        device, uses = self._parts.call.device, run.logger_uses
        before = run.numbers and RandomState.capture(device)

        def has_drawn() -> bool:
            return run.has_drawn or (before is not None and RandomState.capture(device) != before)

        def refuse_the_state() -> None:
            if collected.can_stop:
                raise OutOfSight("optimizer.state")

        try:
            with (
                optimizer_settings.state_guarded(self._parts.trainer, refuse_the_state),
                self._parts.collectives.in_evaluation_batch(alone=not self._is_written_for_ddp),
                self._outputs.of_batch(position),
                self._outputs.unwritten_if(has_drawn),
                collected.of_batch(position, Batch(batch).samples),
                nullcontext() if uses is None else logger_use.noted(self._parts.trainer, uses, position),
            ):
                run.run_batch(batch, position, run.index, iterator)
        except OutOfSight as error:
            run.error = f"they use `{error}`, whose changes cannot be seen"
        except Exception as error:  # a real fault comes again when all ranks run all batches
            is_ours = isinstance(error, _ABOUT_OTHER_BATCHES) or (collected.record.logs and not memory.ran_out(error))
            if not (is_ours and collected.can_stop):
                raise
            run.error = f"a batch fails when it runs apart from the others ({type(error).__name__}: {error})"
        run.has_drawn = has_drawn()

    def _run_whole(self, run: _Run, batch: Any, position: int) -> None:
        parts, run.done = self._parts, position + 1
        self._samples += (samples := Batch(batch).samples)
        if run.shared == math.inf and self._dividing.only_rank_0_counts:
            parts.logged.is_alike = True  # in the hooks that end the pass too
        if run.shared == math.inf and samples > run.largest_batch:
            run.largest_batch, run.calls = samples, run.calls or self._dividing.calls_for(run.reach, samples)
        with (
            run.calls.of_batch(samples) if run.calls else nullcontext(),
            parts.collectives.in_evaluation_batch(alone=not self._is_written_for_ddp),
            replaced(parts.logged, "muted", parts.call.rank > 0),
            self._outputs.unwritten_if(lambda: parts.call.rank > 0 and not self._is_written_for_ddp),
            run.reach.of_batch(position),
        ):
            run.run_batch(batch, position, run.index, None)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """For a step that this rank runs only because the others need its shards."""
        parts = self._parts
        with ExitStack() as stack:
            reach = self._run.reach if self._run else stack.enter_context(closing(parts.reach(self._stage)))
            stack.callback(reach.record_step(None, can_be_redone=False).undo)
            stack.enter_context(reach.of_batch(0))
            stack.enter_context(parts.collectives.in_evaluation_batch(alone=not self._is_written_for_ddp))
            stack.enter_context(replaced(parts.collectives, "standing_in", True))
            stack.enter_context(replaced(parts.logged, "muted", True))
            stack.callback(RandomState.capture(parts.call.device).restore, parts.call.device)
            yield

    def _look(self, run: _Run) -> list[str] | None:
        """Every rank calls this. Returns what cannot be merged, or None if the loader has been run again."""
        collected = run.collected
        assert collected is not None
        changed = collected.compare()
        if run.settings is not None and run.settings.is_outdated:
            run.error = run.error or "they change a setting of an optimizer or a scheduler"
        own = run.error, run.has_drawn, max(run.logger_uses or [0])
        errors, draws, logger_uses = zip(*self._parts.channel.gather(own, "looking for errors"), strict=True)
        error, run.has_drawn = next(filter(None, errors), None), any(draws)
        if run.numbers is not None and not error:
            error = self._dividing.look_for_a_guard(collected)
        if any(logger_uses):
            self._dividing.leave_to_rank_0s_logger(max(logger_uses))
        elif not (error or run.has_drawn or (changed and run.is_dealt and not collected.is_gathered_by_hand)):
            return changed
        elif not collected.learn(has_failed=bool(error) or run.has_drawn):
            self._dividing.give_up(changed, error)
        if lost := collected.undo():
            raise RuntimeError(
                f"The {self._stage} steps change {listed(lost)}, so their batches must run in order, but the changes "
                "that the first batches have made cannot be undone. Change it in a hook at the epoch's end, or use "
                "one device."
            )
        self._redo(run)
        return None

    def _redo(self, run: _Run) -> None:
        parts, self._has_looked = self._parts, False
        for go_back in run.ways_back:
            go_back()
        self._outputs.forget(run.index, done := run.done)
        run.collected, run.error, run.shared, run.is_redone = None, None, self._dividing.batches_to_share, False
        numbers, run.has_drawn = run.numbers if run.has_drawn else None, False
        parts.boundary.meet()
        for loader in self._loaders():
            loader.wants_shared = math.inf
        drawn = RandomState.capture(parts.call.device)
        was_read = all([loader.rewind() for loader in reversed(run.loaders)])
        was_read &= self._loop.is_zipped or not isinstance(run.loaders[0], loaders.IndexedLoader)  # that draws no more
        if self._loop.is_zipped:
            batches = (batch for batch, _, _ in loaders.drain(self._loop.restart()))
        else:
            batches = loaders.take(iter(run.loaders[0]), run.loaders[0].limit)  # type: ignore[assignment]
        for position, batch in zip(count(), batches):
            if position == done and numbers is not None:
                numbers.restore(parts.call.device)
                parts.boundary.meet()
            if position >= done:
                self._take(run, batch, position, None)
            if run.is_redone:  # once more, from within
                break
        parts.boundary.meet()
        if was_read and numbers is None:
            drawn.restore(parts.call.device)
        run.is_redone = True

    def _finish(self) -> None:
        if (run := self._run) is None:
            return
        unmerged = None
        while run.collected is not None and unmerged is None:
            unmerged = self._look(run)
        self._parts.notices.warn_of(
            unmerged or [],
            f"The {self._stage} steps change {{}}, but each rank sees only its own batches, and such changes cannot "
            "be merged. You get rank 0's value, which differs from one device's. Append to a list, or use a "
            "torchmetrics object.",
        )
        if run.collected is not None:
            self._samples += run.collected.samples
            run.collected.merge()
            self._outputs.end_loader(run.index, run.done)
        run.watching.close()
        if run.collected is None:
            self._parts.look_over(self._stage)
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
