"""Training around the steps: where a run of them begins, and where the ranks become one device again."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from lightning_tune_dp._lightning.data.loaders import RankLoader
from lightning_tune_dp._lightning.effects.of_training import OfTraining
from lightning_tune_dp._lightning.internals import data as lightning_data
from lightning_tune_dp._lightning.internals.training import Fetcher
from lightning_tune_dp._lightning.step.buffers import Buffers
from lightning_tune_dp._lightning.step.gradients import Gradients
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.piecewise_step import PiecewiseStep
from lightning_tune_dp._lightning.step.running_statistics import RunningStatistics
from lightning_tune_dp._lightning.step.step import Step
from lightning_tune_dp._upstream import Seam


@dataclass
class _Run:
    """The steps between two validations, or up to the end of an epoch."""

    collected: OfTraining
    buffers: Buffers
    lazy: list[nn.Parameter]
    """Parameters that get their shape and their random values in a step."""
    needs_every_rank: bool
    has_slices: bool
    make_step: Callable[..., Step]


class Training:
    def __init__(self, parts: Parts) -> None:
        self.step: Step | None = None
        self.gradients = Gradients(
            parts.trainer, parts.channel, sharded=parts.sharded, is_alone=parts.call.world_size == 1
        )
        self._parts, self._trainer = parts, parts.trainer
        self._run: _Run | None = None
        self._samples_in_epoch = 0
        self._watching = ExitStack()

    @contextmanager
    def attached(self) -> Iterator[None]:
        loop = self._parts.loop
        with ExitStack() as stack:
            stack.callback(self.gradients.unwrap)
            stack.callback(self._watching.close)
            for seam, wrapper in (
                (loop.epoch, self._run_epoch),
                (loop.batch, self._run_step),
                (loop.automatic_forward, partial(self._in_step, "forward")),
                (loop.after_batch_hooks, partial(self._in_step, "after_hooks")),
                (loop.time_to_validate, self._time_to_validate),
                (loop.validation, self._validate),
                (loop.epoch_end, self._end_epoch),
            ):
                stack.enter_context(seam.wrapped(wrapper))
            if self._parts.runs_pieces:
                stack.enter_context(loop.closure.wrapped(partial(self._in_step, "closure")))
            yield

    def attach_to_hooks(self, stack: ExitStack) -> None:
        parts, module = self._parts, self._trainer.lightning_module
        if parts.hooks.can_end_the_epoch or self._has_collectives_in_its_passes():
            stack.enter_context(Seam(module, "on_train_batch_start").wrapped(partial(self._in_step, "start")))
        if parts.sharded and not module.automatic_optimization and "backward" in parts.hooks.in_steps("train").names:
            parts.notices.warn(
                "plain backward",
                "`training_step` calls `backward`, which under sharding gives slices of unequal size the same weight. "
                "Call `self.manual_backward(loss)` instead.",
            )

    def _has_collectives_in_its_passes(self) -> bool:
        layers = self._trainer.lightning_module.modules()
        has_some = self._parts.sharded or any(isinstance(layer, nn.SyncBatchNorm) for layer in layers)
        return has_some and self._parts.call.world_size > 1

    def _in_step(self, method: str, original: Callable[..., Any], *args: Any) -> Any:
        return original(*args) if self.step is None else getattr(self.step, method)(original, *args)

    def _run_epoch(self, run: Callable[[Fetcher], None], fetcher: Fetcher) -> None:
        self._samples_in_epoch = 0
        self._parts.boundary.meet()
        run(fetcher)
        self._end_run()

    def _run_step(self, advance: Callable[[Fetcher], None], fetcher: Fetcher) -> None:
        parts, run = self._parts, self._run or self._begin_run()
        run.lazy = list(filter(nn.parameter.is_lazy, run.lazy))
        parts.noise.diverge(self._trainer.current_epoch, self._trainer.fit_loop.epoch_loop.total_batch_idx)
        step = self.step = run.make_step(
            parts, self.gradients, run.buffers, run.collected, needs_every_rank=run.needs_every_rank
        )
        on_open = parts.boundary.meet if run.lazy else lambda: None  # so that all ranks give them the same values
        try:
            step.run(advance, fetcher, on_open if run.has_slices else None)
        finally:
            self.step = None
        if step.has_outgrown_ddp:
            parts.look_over("train")  # DDP would overwrite any drift without a word
            self._trainer.strategy.configure_ddp()  # type: ignore[attr-defined]

    def _begin_run(self) -> _Run:
        parts, module = self._parts, self._trainer.lightning_module
        parts.collectives.ranks_are_alike = False
        self.gradients.is_stale(thoroughly=True)
        reach, has_others = self._watching.enter_context(closing(parts.reach("train"))), parts.call.world_size > 1
        collected = OfTraining(reach, parts.hooks, parts.metrics, parts.channel)
        make_step: Callable[..., Step] = Step
        if parts.runs_pieces:
            statistics = RunningStatistics(module) if has_others and parts.piece_size else None
            make_step = partial(PiecewiseStep, statistics)
        self._run = _Run(
            collected,
            Buffers(module, shared=has_others and self._trainer.strategy.broadcasts_buffers and not parts.sharded),  # type: ignore[attr-defined]
            list(module.parameters()),
            self._has_collectives_in_its_passes(),
            any(isinstance(each, RankLoader) for each in lightning_data.loaders_of(self._trainer.fit_loop)),
            make_step,
        )
        return self._run

    def _end_run(self) -> None:
        parts, run, self._run = self._parts, self._run, None
        if run is not None:
            self._samples_in_epoch += run.collected.samples
            buffers = parts.channel.gather(run.buffers.differing(), "comparing buffers")
            parts.notices.warn_of(
                sorted(set(run.collected.compare()).union(*buffers)),
                "The training steps change {}, but each rank sees only its own samples, and such changes cannot be put "
                "together. You get rank 0's value, which differs from one device's. Append to a list, use a "
                "torchmetrics object, or update from `self.all_gather` of the samples.",
            )
            run.collected.merge()
            self._watching.close()
            parts.notices.warn_of(
                run.collected.by_slice,
                "{} holds an entry for each rank's slice, where one device would have one for the batch. Nothing says "
                "whether such entries add up or are means. Append the loss, or values with a row for each sample.",
            )
            parts.gathering.after_steps("train", run.collected)
        parts.boundary.meet()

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
