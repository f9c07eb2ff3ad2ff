"""A training step in which each rank has samples of its own. Lightning's loop drives it, in this order:

1. `open`: each rank takes its samples, and their weight. A rank without samples runs the step on a stand-in.
2. `training_step`, then `forward`: the ranks meet. They learn who has a loss, what was logged, and who wants to stop.
   On cards, the loss and the logged values set out there, to be pooled while the backward pass runs.
3. `backward`: the loss is weighted, so that the mean of the ranks' gradients is the gradient of the whole batch.
4. The optimizer steps, alike on all ranks.
5. `after_hooks`: the ranks meet again only if the user has hooks that could have logged or stopped since.

So an ordinary step has one round trip, and never reads a tensor on a card, which would make the host wait for it.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from lightning_tune_dp._lightning.data import dealing
from lightning_tune_dp._lightning.data.batch import Batch
from lightning_tune_dp._lightning.data.batches import Slice
from lightning_tune_dp._lightning.data.uncut import Uncut
from lightning_tune_dp._lightning.effects import user_code
from lightning_tune_dp._lightning.internals.training import ClosureResult
from lightning_tune_dp._lightning.step import loss_weight
from lightning_tune_dp._lightning.step.boundary import Requests
from lightning_tune_dp._lightning.step.gradients import Gradients
from lightning_tune_dp._lightning.step.logged import pooling
from lightning_tune_dp._lightning.step.logged.logged_values import Keys
from lightning_tune_dp._lightning.step.logged.pooling import DevicePool, HostPool
from lightning_tune_dp._lightning.step.own_data import sync_batchnorm
from lightning_tune_dp._lightning.step.own_data.run import OwnRun
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._upstream import Seam, replaced

_START, _FORWARD, _BACKWARD, _END = "the start", "the end of the forward pass", "a backward pass", "the end"
_LOSS = ""
"""Its key among the logged values."""


class StepReport(NamedTuple):
    """What each rank tells the others when they meet."""

    point: str
    answer: bool
    """At the start, whether it ends the epoch. After the forward pass, whether it has a loss."""
    weight: float
    logged: Keys
    numbers: dict[str, float] | None
    """The loss and the logged values, on CPU ranks. Reading them costs nothing there, and another collective would."""
    requests: Requests
    is_stale: bool
    buffer_sizes: list[int]
    stopped_at: dict[str, Any] | None
    """Lightning's count of batches, on a rank that has raised StopIteration."""


class OwnStep:
    def __init__(self, parts: Parts, gradients: Gradients, run: OwnRun, number: int) -> None:
        self.samples = 1
        self.weight = 1.0
        """The factor for this rank's mean loss. Its mean over the ranks is 1, and it is 0 for a stand-in."""
        self.loss_factor = 1.0
        """Beside the weight, for a loss that is no mean over samples."""
        self.has_outgrown_ddp = False
        self._parts, self._gradients, self._buffers, self._collected = parts, gradients, run.buffers, run.collected
        self._run, self._number, self._needs_every_rank = run, number, run.needs_every_rank
        self._is_automatic = parts.trainer.lightning_module.automatic_optimization
        self._own_loss: torch.Tensor | None = None
        self._reports: list[StepReport] = []
        self._pooling: Callable[[], None] | None = None
        self._has_loss = False

    def open(self, stack: ExitStack, fetched: Batch | None) -> Any:
        """The batch for the user's step. With None that reads the loader itself, and all ranks weigh the same."""
        parts, run, found = self._parts, self._run, []

        def batch_of(each: Any) -> Any:
            found.append(each if isinstance(each, Slice) else self._slice_of(each))
            return found[-1].batch

        batch = fetched and fetched.with_each(batch_of)
        stack.callback(self._close)
        self._weigh(stack, found or [Slice((), 1, parts.call.world_size)])
        if parts.loss_weight is not None and batch is not None:
            self._weigh_the_loss(parts.loss_weight, batch)
        stack.enter_context(self._collected.reach.of_batch(self._number))
        if parts.piece_size is not None:
            stack.enter_context(
                run.calls.divided(max(self.samples, 1), parts.piece_size.size(training=True), self._number)
            )
        run.lazy = list(filter(torch.nn.parameter.is_lazy, run.lazy))
        if run.lazy and fetched is not None:  # so that all ranks give them the same values
            parts.boundary.meet()
        return batch

    def _slice_of(self, shared: Any) -> Slice:
        """Of a batch that all ranks have. One that cannot be cut counts on rank 0."""
        parts, rank = self._parts, self._parts.call.rank
        if isinstance(shared, Uncut) and shared.can_be_cut:
            spans = parts.dealer(parts.call.world_size).pieces(shared.samples, None)
            batch = shared.pieces(dealing.own_or_stand_in(spans, rank))[0].batch
            if shared.is_certain or all(parts.channel.gather(batch is not None, "loading a training batch")):
                return Slice(batch, sum(map(len, spans[rank])), shared.samples)
        samples, whole = shared.samples, shared.whole() if isinstance(shared, Uncut) else shared.batch
        return Slice(whole, 0 if rank else samples, samples)

    def _weigh_the_loss(self, function: loss_weight.LossWeight, batch: Any) -> None:
        """A function that does not look at the batch stands for a sum."""
        own = loss_weight.of(function, batch) if self.weight else 0.0
        total = sum(self._parts.channel.gather(own, "weighing a batch"))
        if self.weight and total:
            share = own / total if user_code.reads_argument(function, 0) else 1.0
            self.loss_factor = share * self._parts.call.world_size / self.weight

    def stop(self) -> None:
        """On a rank that has raised StopIteration."""
        if not any(report.stopped_at for report in self._reports):
            self._meet(_END, stopped_at=self._parts.loop.batch_progress)

    def _close(self) -> None:
        if self.weight:
            coefficient = self.weight * self.loss_factor / self._parts.call.world_size
            self._collected.end_batch(self._number, self.samples, self._own_loss, coefficient)

    def _weigh(self, stack: ExitStack, found: list[Slice]) -> None:
        parts = self._parts
        shares = [own.share for own in found if own.total] or [1 / parts.call.world_size]
        if max(shares) - min(shares) > 1e-12:
            parts.notices.warn(
                "several loaders",
                "The training loaders' batches do not divide among the ranks in the same proportions, but a step has "
                "only one loss to weigh, so the result differs from one device's. Use batch sizes that are multiples "
                f"of {parts.call.world_size}, with `drop_last=True`.",
            )
        share = sum(shares) / len(shares)
        self.weight = share * parts.call.world_size
        self.samples = next((own.samples for own in found if own.samples), int(share > 0))
        parts.metrics.share = share
        stack.enter_context(replaced(parts.logged, "slice", (self.samples, share)))
        if not self.weight:
            stack.enter_context(replaced(parts.logged, "muted", True))
            stack.enter_context(replaced(parts.collectives, "standing_in", True))
            stack.enter_context(self._collected.standing_in())
            stack.enter_context(sync_batchnorm.standing_in(parts.trainer.lightning_module))

    def start(self, hook: Callable[..., int | None], *args: Any) -> int | None:
        """Around the model's `on_train_batch_start`, where -1 ends the epoch."""
        if not (self._parts.hooks.can_end_the_epoch or self._needs_every_rank):
            return hook(*args)
        self._meet(_START, answer=hook(*args) == -1)
        self._finish_pooling()
        return -1 if any(report.answer and report.weight for report in self._reports) else None

    def training_step(self, run: Callable[..., Any], *args: Any) -> Any:
        module, logged = self._parts.trainer.lightning_module, []
        with ExitStack() as stack:
            stack.enter_context(self._gradients.in_forward())
            stack.enter_context(self._gradients.averaging_plain_passes(self.weight))
            if self.loss_factor != 1:  # which value is the loss shows only at the end
                stack.enter_context(
                    Seam(module, "log").wrapped(lambda *call, **options: logged.append((call, options)))
                )
            stack.enter_context(self._run.counting_collectives())
            output = run(*args)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        for (log, *call), options in logged:
            weighted: Any = loss if loss is None else loss * self.loss_factor
            log(*(weighted if each is loss else each for each in call), **options)
        self._own_loss = loss.detach() if isinstance(loss, torch.Tensor) and loss.numel() == 1 else None
        self._has_loss = output is not None
        if output is None and self._is_automatic:  # other ranks may have a loss, and wait in the backward pass
            return self._nothing()
        return output

    def _nothing(self) -> torch.Tensor:
        return torch.zeros((), device=self._parts.call.device, requires_grad=True)

    def forward(self, run: Callable[..., ClosureResult], *args: Any) -> ClosureResult:
        """Under automatic optimization. An optimizer such as LBFGS comes here several times."""
        self._has_loss = True
        result = run(*args)
        self._meet(_FORWARD, answer=self._has_loss, result=result)
        answers = {report.answer for report in self._reports if report.weight or self._needs_every_rank}
        if len(answers) > 1 and self._parts.split_batches:
            self._warn_of_missing_losses()
        if all(answers) if self._needs_every_rank else any(answers):
            return result
        self._finish_pooling()
        self._gradients.finish_accumulating()
        return self._parts.loop.result_of(None)

    def _warn_of_missing_losses(self) -> None:
        self._parts.notices.warn(
            "no loss",
            "`training_step` has returned None for some slices of a batch only. "
            + (
                "The slices that the other ranks ran at the same time are skipped too"
                if self._needs_every_rank
                else "Those slices add no gradient, and the other slices still count"
            )
            + ", which may not be what one device does. Make the same decision on every rank: base it on "
            "`batch_idx`, or on values from `self.all_gather`.",
        )

    def backward(self, run: Callable[[torch.Tensor], None], loss: torch.Tensor) -> None:
        if not self._is_automatic:
            self._meet(_BACKWARD)
        factor = self.weight * self.loss_factor
        self._gradients.backward(
            run, loss if factor == 1 else loss * factor, lambda: None, has_collectives=self._needs_every_rank
        )
        self._finish_pooling()

    def pooled(self, closure: Callable[[], Any]) -> Any:
        """Under manual optimization. An optimizer that looks at the loss must see the same one on every rank."""
        loss = closure()
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            return loss
        pool = DevicePool([loss if self.weight else None], self.weight, self._parts.call.device)
        return pool.results(["mean"])[0].to(loss).reshape(loss.shape)

    def after_hooks(self, close_books: Callable[[], None]) -> None:
        has_met = bool(self._reports) and self._reports[0].point == _FORWARD
        if self._parts.hooks.follow_the_forward_pass or not has_met:
            self._meet(_END)
        self._finish_pooling()
        if self._reports[0].buffer_sizes and all(
            report.buffer_sizes == self._reports[0].buffer_sizes for report in self._reports
        ):
            self._buffers.follow_rank_0()
        close_books()

    def _meet(
        self,
        point: str,
        *,
        answer: bool = False,
        result: ClosureResult = None,
        stopped_at: dict[str, Any] | None = None,
    ) -> None:
        parts = self._parts
        self._finish_pooling()
        keys, values = parts.logged.take_step_values()
        if result is not None and answer and self.weight and result.loss.numel() == 1:
            values[_LOSS] = result.loss if self.loss_factor == 1 else result.loss * self.loss_factor
        own = StepReport(
            point,
            answer,
            self.weight,
            keys,
            pooling.as_numbers(values) if parts.call.device.type == "cpu" else None,
            parts.boundary.requests(),
            not self.has_outgrown_ddp and self._gradients.is_stale(),
            self._buffers.sizes(),
            stopped_at,
        )
        reports = self._reports = parts.channel.gather(own, "a training step")
        parts.boundary.grant([report.requests for report in reports])
        reductions = parts.logged.agree_on([report.logged for report in reports])
        if (progress := next((report.stopped_at for report in reports if report.stopped_at), None)) is not None:
            parts.loop.batch_progress = progress
            if stopped_at is None:
                raise StopIteration
            return
        if len({report.point for report in reports}) > 1:
            where = ", ".join(f"rank {rank} at {report.point}" for rank, report in enumerate(reports))
            raise RuntimeError(
                f"The ranks have taken different paths through a training step: {where}. Under manual optimization "
                "every rank must make the same backward passes. Base such decisions on `batch_idx`, or on values "
                "from `self.all_gather`."
            )
        if any(report.is_stale for report in reports):
            self.has_outgrown_ddp = True
            self._gradients.unwrap()
        if result is not None and any(report.answer and report.weight for report in reports):
            reductions[_LOSS] = "mean"
        if reductions and parts.call.world_size > 1:
            self._start_pooling(reductions, values, result)

    def _start_pooling(
        self, reductions: dict[str, str], values: dict[str, torch.Tensor], result: ClosureResult
    ) -> None:
        pool: DevicePool | HostPool
        if self._reports[0].numbers is None:
            pool = DevicePool(list(map(values.get, reductions)), self.weight, self._parts.call.device)
        else:
            pool = HostPool(list(reductions), [(report.numbers or {}, report.weight) for report in self._reports])

        def finish() -> None:
            for key, value in zip(reductions, pool.results(list(reductions.values())), strict=True):
                if key != _LOSS:
                    self._parts.logged.set_step_value(key, value)
                elif result.loss.numel() == 1:
                    result.loss = value.to(result.loss).reshape(result.loss.shape)

        self._pooling = finish

    def _finish_pooling(self) -> None:
        if (finish := self._pooling) is not None:
            self._pooling = None
            finish()
