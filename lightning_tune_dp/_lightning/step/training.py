"""Training around the steps: which kind of step a batch gets, and where the ranks meet between the steps."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from lightning_tune_dp._lightning.data.batch import Batch
from lightning_tune_dp._lightning.data.loaders import RankLoader
from lightning_tune_dp._lightning.internals import data as lightning_data
from lightning_tune_dp._lightning.internals.training import Fetcher, FilteredFetcher
from lightning_tune_dp._lightning.step import telling
from lightning_tune_dp._lightning.step.calls.calls import Calls
from lightning_tune_dp._lightning.step.candidate import Candidate
from lightning_tune_dp._lightning.step.gradients import Gradients
from lightning_tune_dp._lightning.step.own_data.run import OwnRun
from lightning_tune_dp._lightning.step.own_data.step import OwnStep
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.rehearsal import across_ranks
from lightning_tune_dp._lightning.step.team import Team
from lightning_tune_dp._lightning.step.training_step import TrainingStep
from lightning_tune_dp._upstream import Seam


class Training:
    def __init__(self, parts: Parts) -> None:
        self.step: TrainingStep | OwnStep | None = None
        self.gradients = Gradients(
            parts.trainer, parts.channel, sharded=parts.sharded, is_alone=parts.call.world_size == 1
        )
        self._parts, self._trainer = parts, parts.trainer
        self._own_run: OwnRun | None = None
        self._shared_run: tuple[Candidate, Calls] | None = None
        self._samples_in_epoch = 0
        self._watching = ExitStack()

    @contextmanager
    def attached(self) -> Iterator[None]:
        loop = self._parts.loop
        with ExitStack() as stack:
            stack.callback(self.gradients.unwrap)
            stack.callback(self._watching.close)
            stack.callback(lambda: None if self._own_run is None else self._own_run.close())
            for seam, wrapper in (
                (loop.epoch, self._run_epoch),
                (loop.batch, self._run_step),
                (loop.closure, partial(self._in_step, "closure")),
                (loop.automatic_forward, partial(self._in_step, "forward")),
                (loop.after_batch_hooks, partial(self._in_step, "after_hooks")),
                (loop.time_to_validate, self._time_to_validate),
                (loop.validation, self._validate),
                (loop.epoch_end, self._end_epoch),
            ):
                stack.enter_context(seam.wrapped(wrapper))
            yield

    def attach_to_hooks(self, stack: ExitStack) -> None:
        module = self._trainer.lightning_module
        stack.enter_context(Seam(module, "on_train_batch_start").wrapped(partial(self._in_step, "start")))

    def _in_step(self, method: str, original: Callable[..., Any], *args: Any) -> Any:
        return own(original, *args) if (own := getattr(self.step, method, None)) else original(*args)

    def _run_epoch(self, run: Callable[[Fetcher], None], fetcher: Fetcher) -> None:
        self._samples_in_epoch = 0
        self._parts.boundary.meet()
        run(fetcher)
        self._end_run()
        self._watching.close()
        self._shared_run = None
        telling.of_a_missing_collective(self._parts)

    def _run_step(self, advance: Callable[[Fetcher], None], fetcher: Fetcher) -> None:
        parts, number = (
            self._parts,
            self._trainer.fit_loop.epoch_loop.total_batch_idx + 2,
        )  # from 1, and not yet fetched
        if not parts.split_batches:
            parts.noise.diverge(self._trainer.current_epoch, number)
        try:
            with ExitStack() as stack:
                if any(isinstance(each, RankLoader) for each in lightning_data.loaders_of(self._trainer.fit_loop)):
                    fetcher = FilteredFetcher(fetcher, partial(self._open, stack, number))
                else:  # the user's step reads the loader itself
                    self._open_own(stack, number, None)
                try:
                    advance(fetcher)
                except StopIteration:
                    if isinstance(self.step, OwnStep):
                        self.step.stop()
                    raise
        finally:
            step, self.step = self.step, None
        if step is None:
            return
        has_outgrown_ddp = step.has_outgrown_ddp
        vars(step).clear()  # its closure refers back to it, and would keep the batch on the card until a collection
        if has_outgrown_ddp:
            parts.look_over("train")  # DDP would overwrite any drift without a word
            self._trainer.strategy.configure_ddp()  # type: ignore[attr-defined]

    def _open(self, stack: ExitStack, number: int, fetched: Any) -> Any:
        """What Lightning is to take for the batch."""
        parts, batch = self._parts, Batch(fetched)
        is_for_one_device = getattr(self._trainer.strategy, "is_for_one_device", False)
        if batch.is_this_ranks_own and is_for_one_device and parts.call.world_size > 1:
            raise ValueError(
                "The script's training loader shards itself, so each further rank would add to its batch, and the "
                "score would not be that of one device. Give each trial one device, or let the search choose."
            )
        if batch.is_this_ranks_own or (parts.call.world_size > 1 and parts.hooks.train_as_under_ddp):
            return self._open_own(stack, number, batch)
        if self._shared_run is None:
            self.gradients.is_stale(thoroughly=True)
            reach = self._watching.enter_context(closing(parts.reach("train")))
            across_ranks.compare_tables(parts, reach)
            self._shared_run = Candidate(parts, reach), Calls(parts, reach, Team(parts.call, alone=False))
        step = self.step = TrainingStep(self.gradients, parts, *self._shared_run, batch, number)
        self._samples_in_epoch += step.samples
        return step.open(stack)

    def _open_own(self, stack: ExitStack, number: int, batch: Batch | None) -> Any:
        if self._own_run is None:
            self._own_run = OwnRun(self._parts, self.gradients)
        self._parts.noise.diverge(self._trainer.current_epoch, number)
        step = self.step = OwnStep(self._parts, self.gradients, self._own_run, number)
        return step.open(stack, batch)

    def _end_run(self) -> None:
        """The ranks become one device, if their steps have had data of their own."""
        run, self._own_run = self._own_run, None
        if run is not None:
            self._samples_in_epoch += run.collected.samples
            run.merge()
        elif self._shared_run is not None:
            self._parts.gathering.after_steps("train", None)
        self._parts.boundary.meet()

    def break_off(self) -> None:
        """Between two steps: the ranks become one device, down to the gradients that they have accumulated."""
        self._end_run()
        self.gradients.finish_accumulating()

    def _time_to_validate(self, decide: Callable[[Fetcher], bool], fetcher: Fetcher) -> bool:
        if not self._parts.loop.validates_by_the_clock:
            return decide(fetcher)
        return any(self._parts.channel.gather(decide(fetcher), "looking at the clock"))

    def _validate(self, run: Callable[[], Any]) -> Any:
        self._end_run()
        outputs = run()
        self._parts.boundary.meet()
        return outputs

    def pool_epoch(self) -> None:
        self._parts.logged.pool_epoch(self._samples_in_epoch, whole=self._parts.gathering.sees_the_whole("train"))

    def _end_epoch(self, end: Callable[[], None]) -> None:
        def pooled_after(hook: Callable[[], None]) -> None:
            hook()
            self.pool_epoch()  # EarlyStopping and ModelCheckpoint come next

        self._parts.look_over("train")
        self.pool_epoch()
        with Seam(self._trainer.lightning_module, "on_train_epoch_end").wrapped(pooled_after):
            end()
        self._parts.boundary.meet()
