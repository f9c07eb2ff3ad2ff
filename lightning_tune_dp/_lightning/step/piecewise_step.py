"""A training step whose slice runs in pieces. To `Step`, and so to the other ranks, they are one forward pass.

1. The gradients are cleared, if it is time to.
2. Each piece but the last runs forward and backward, and its gradients stay on this rank.
3. The last piece runs forward. Its loss, with those of the others added, is the slice's, and `Step` goes on with it.

Under "auto" the ranks learn of a lack of memory where they meet after the forward pass, and meet once more after the
backward pass. Then all take the step back, and run it again in smaller pieces.
"""

from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any

import torch

from lightning_tune_dp._lightning.data.piece_size import WHOLE
from lightning_tune_dp._lightning.data.pieces import Piece
from lightning_tune_dp._lightning.effects.record import Record
from lightning_tune_dp._lightning.internals.training import Closure, ClosureResult
from lightning_tune_dp._lightning.step import shortage, sync_batchnorm
from lightning_tune_dp._lightning.step.piece_runs import PieceRuns
from lightning_tune_dp._lightning.step.running_statistics import RunningStatistics
from lightning_tune_dp._lightning.step.step import FORWARD, Step
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._upstream import replaced


class _AgainError(Exception):
    """Raised on all ranks at the same point, with the size to go on with."""


class PiecewiseStep(Step):
    def __init__(self, statistics: RunningStatistics | None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._statistics = statistics
        self._is_auto = self._parts.piece_size is not None and self._parts.piece_size.is_automatic
        self._record: Record | None = None
        self._ways_back: list[Callable[[], None]] = []
        self._has_met = False
        self._can_go_back = True
        """Not in the middle of a meeting, nor once the ranks have agreed that the step stands."""

    def _open(self, fetched: Any) -> Any:
        self._runs = PieceRuns(self._parts, self._collected.reach, fetched, (0, 0))
        self._weigh_pieces()
        return self._changes.enter_context(self._runs.in_lightnings_hands())

    def _weigh_pieces(self) -> None:
        parts, runs = self._parts, self._runs
        self._weigh(runs.cut.slices)
        share = runs.weights.share
        self.loss_factor = 1.0 if share is None or not self.weight else share * parts.call.world_size / self.weight
        if parts.piece_size is not None:
            parts.piece_size.largest = max(parts.piece_size.largest, runs.cut.largest)

    def closure(self, make: Callable[..., Any], kwargs: dict[str, Any], optimizer: Any, batch_idx: int) -> Any:
        """Lightning's closure, with all of its work moved into its first part."""
        self._runs.keeps_batches = isinstance(optimizer, torch.optim.LBFGS)
        closure = Closure(make(kwargs, optimizer, batch_idx))
        return closure.doing(partial(self._run_until_it_fits, closure, optimizer))

    def _run_until_it_fits(self, closure: Closure, optimizer: Any) -> ClosureResult:
        parts, size = self._parts, WHOLE
        self._backward_alone = None if closure.backward is None else partial(self._backward_of_a_piece, optimizer)
        self._adds_to_earlier_batches = closure.zero_grad is None and closure.backward is not None
        trained = self._gradients.trained_so_far() if self._is_auto else set()
        if closure.zero_grad is not None:
            closure.zero_grad()
        elif parts.hooks.clear_gradients_in_the_step:
            self._warn_of_own_passes()
        if self._statistics is not None:
            self._statistics.note()
        self._ways_back = [self._gradients.bookmark()] if self._is_auto else []
        self._runs.start_over()
        while True:
            self._record = (
                self._runs.reach.record_step(trained) if self._is_auto and not self._has_collectives else None
            )
            with closing(self._record) if self._record else nullcontext():
                if not isinstance(result := self._try(closure), _AgainError):
                    break
                self._start_over(result.args[0])
                size = min(size, result.args[0])
        if self._statistics is not None:
            self._statistics.merge(counts=self.weight > 0)
        if size != WHOLE:
            shortage.tell(parts, "training", size)
        self._record, self._ways_back = None, []
        return result

    def _try(self, closure: Closure) -> ClosureResult | _AgainError:
        self._has_met, self._can_go_back = False, True
        try:
            return self._pass(closure)
        except _AgainError as again:
            return _AgainError(*again.args)
        except Exception as error:
            if not self._can_go_back:
                raise
            record = None if self._has_collectives else self._record
            self.smaller_size = shortage.smaller_size(error, self._parts, self._runs, record, training=True)
        shortage.free_memory(self._parts)
        try:
            if self._has_met:
                self._gradients.abandon_pass(self._parts.call.device)
                self._agree()
            self._meet(FORWARD)
            self._after_meeting()
        except _AgainError as again:
            return _AgainError(*again.args)
        raise AssertionError("this rank has asked for smaller pieces")

    def _pass(self, closure: Closure) -> ClosureResult:
        result = closure.forward()
        self._has_met = self._can_go_back = True
        if result.closure_loss is not None and closure.backward is not None:
            closure.backward(result.closure_loss)
        return result

    @property
    def _has_collectives(self) -> bool:
        parts = self._parts
        code = parts.hooks.in_steps("train")
        gathers = code.calls_torch_collective or "all_gather" in code.names or parts.collectives.has_combined_slices
        return parts.call.world_size > 1 and (self._needs_every_rank or gathers)

    def _check(self, sizes: list[int | None]) -> None:
        if wanted := [size for size in sizes if size is not None]:
            raise _AgainError(min(wanted))

    def _after_meeting(self) -> None:
        self._check([report.smaller_size for report in self._reports])

    def _agree(self) -> None:
        """After the backward pass, and before any hook or optimizer sees its gradients."""
        if self._is_auto:
            self._check(self._parts.channel.gather(self.smaller_size, "the end of a backward pass"))
        self._can_go_back = False

    def _start_over(self, size: int) -> None:
        parts = self._parts
        assert self._record is not None
        self._finish_pooling()
        for go_back in reversed(self._ways_back):
            go_back()
        del self._ways_back[1:]
        if self._has_met and parts.call.world_size > 1:  # DDP may still wait for the end of a pass that was cut short
            self._gradients.unwrap()
            parts.trainer.strategy.configure_ddp()  # type: ignore[attr-defined]
            self.has_outgrown_ddp = False
        self.smaller_size = None
        shortage.take_back(parts, self._runs, self._record, size, training=True)
        self._standing_in.close()
        self._weigh_pieces()

    # The pieces

    def forward(self, run: Callable[..., ClosureResult], *args: Any) -> ClosureResult:
        return super().forward(partial(self._run_pieces, run), *args)

    def _run_pieces(self, run: Callable[..., ClosureResult], kwargs: dict[str, Any]) -> ClosureResult:
        parts, runs = self._parts, self._runs
        count, earlier, losses = len(runs.cut.pieces), [], []
        with ExitStack() as stack:
            stack.enter_context(replaced(parts.collectives, "pieces", runs.cut.most))
            if runs.cut.most > 1:
                stack.enter_context(replaced(parts.metrics, "on_compute", self._warn_of_compute))
            for _ in range(runs.cut.most - count if self._needs_every_rank else 0):
                self._stand_in(run, kwargs, runs.cut.pieces[0])
            for index in range(count):
                loss = self._run_piece(run, kwargs, index)
                losses.append(loss is not None)
                if index < count - 1 and loss is not None:
                    if self._backward_alone is not None and (loss.requires_grad or runs.weights.coefficients[index]):
                        self._backward_alone(loss * (self.weight * self.loss_factor), runs.running)
                    earlier.append(loss.detach())
                    del loss
        if self._is_auto:
            self._ways_back.append(parts.logged.bookmark())
        runs.finish(self.loss_factor)
        self._has_loss = any(losses)
        if self._has_loss and not all(losses):
            self._warn_of_missing_losses()
        raw = [turn.loss * turn.coefficient for turn in runs.taken if turn.loss is not None and turn.coefficient]
        self._own_loss = sum(raw[1:], raw[0]) if raw else runs.taken[0].loss
        last = self._nothing() if loss is None else loss
        result = parts.loop.result_of(sum(earlier, last), is_normalized=True)
        self._can_go_back = False
        return result

    def _run_piece(self, run: Callable[..., ClosureResult], kwargs: dict[str, Any], index: int) -> Any:
        """Its part of the slice's loss, or None."""
        parts, runs = self._parts, self._runs
        watches = index == 0 and runs.cut.most > 1 and parts.call.world_size > 1 and not self._needs_every_rank
        collectives = torch_internals.collectives_so_far() if watches else None
        with (
            self._gradients.set_aside(self._warn_of_own_passes),
            runs.take(index, parts.metrics.share, self.loss_factor) as turn,
        ):
            result = run(kwargs | {"batch": turn.batch})
            turn.loss = self._own_loss
            if "train" in parts.piece_hooks.read_the_outputs:
                turn.output = result.extra
        if watches and collectives != torch_internals.collectives_so_far():
            raise parts.collectives.refusal("a collective of `torch.distributed`")
        if not self._all_have_a_loss():
            return None
        if turn.coefficient:
            return result.closure_loss if turn.coefficient == 1 else result.closure_loss * turn.coefficient
        return result.closure_loss.nan_to_num() * 0 if self._needs_every_rank else self._nothing()

    def _all_have_a_loss(self) -> bool:
        """Or, if the others do not need this rank's backward pass, whether this one has."""
        if not self._needs_every_rank or self._runs.cut.most == 1:
            return self._has_loss
        answers = self._parts.channel.gather(self._has_loss, "a piece's forward pass")
        if any(answers) and not all(answers):
            self._warn_of_missing_losses()
        return all(answers)

    def _stand_in(self, run: Callable[..., ClosureResult], kwargs: dict[str, Any], piece: Piece) -> None:
        """Others have more pieces, and need this rank's shards for each."""
        parts, runs = self._parts, self._runs
        record = runs.reach.record_step(None, can_be_redone=False)
        with (
            runs.noise("stand-in", piece),
            replaced(parts.logged, "muted", True),
            replaced(runs, "keeps_batches", True),
            sync_batchnorm.standing_in(parts.trainer.lightning_module),
        ):
            result = run(kwargs | {"batch": runs.on_the_device(piece)})
        if self._all_have_a_loss() and self._backward_alone is not None:
            self._backward_alone(result.closure_loss * 0, piece)
        record.undo()

    def _backward_of_a_piece(self, optimizer: Any, loss: torch.Tensor, piece: Piece) -> None:
        plugin = self._parts.trainer.precision_plugin
        scaled = loss if (scaler := getattr(plugin, "scaler", None)) is None else scaler.scale(loss)
        with self._runs.noise("backward", piece):
            plugin.backward(scaled, self._parts.trainer.lightning_module, optimizer)

    def backward(self, run: Callable[[torch.Tensor], None], loss: torch.Tensor) -> None:
        def with_its_noise(loss: torch.Tensor) -> None:
            with self._runs.noise("backward", self._runs.running):
                run(loss)

        super().backward(with_its_noise, loss)

    def _warn_of_own_passes(self) -> None:
        if not self._adds_to_earlier_batches:
            return
        self._parts.notices.warn(
            "own backward passes",
            "The training step calls `zero_grad` or `backward`. In pieces that has no effect on the gradients of "
            "earlier batches, but on one device it has, under `accumulate_grad_batches`. Use `torch.autograd.grad`.",
        )

    def _warn_of_compute(self) -> None:
        self._parts.notices.warn(
            "compute in a piece",
            "A training step calls a metric's `compute()`, which has counted only the pieces that this rank has run so "
            "far. Log the metric object with `on_epoch=True`, or call `compute()` in `on_train_batch_end`.",
        )
