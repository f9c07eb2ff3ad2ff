"""What training adds to a `Step`: the backward pass, and the ranks' meetings.

In the first way each piece's loss is weighted so that DDP's mean of the ranks' gradients is the batch's gradient. Such
a step has one round trip, and reads no tensor on a card. In the second way every rank has the whole gradient by
itself, and DDP has no part.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from lightning_tune_dp._lightning.data.pieces import Piece
from lightning_tune_dp._lightning.effects import optimizer_settings
from lightning_tune_dp._lightning.internals.evaluation import in_hook
from lightning_tune_dp._lightning.internals.training import Closure, ClosureResult
from lightning_tune_dp._lightning.step import batch_norm, telling
from lightning_tune_dp._lightning.step.candidate import Outcome
from lightning_tune_dp._lightning.step.gradients import Aside, Gradients
from lightning_tune_dp._lightning.step.joining import Joining
from lightning_tune_dp._lightning.step.rehearsal import across_ranks
from lightning_tune_dp._lightning.step.rehearsal.rules import SUM
from lightning_tune_dp._lightning.step.running_statistics import RunningStatistics
from lightning_tune_dp._lightning.step.step import Step, Trouble, as_one_device
from lightning_tune_dp._upstream import replaced


class TrainingStep(Step):
    def __init__(self, gradients: Gradients, *args: Any) -> None:
        super().__init__(*args)
        self.samples = sum(
            map(len, self._parts.spans(self._batch.samples, self._team.size, training=True)[self._team.rank])
        )
        self.has_outgrown_ddp = False
        self._gradients, self._trainer = gradients, self._parts.trainer
        self._is_automatic = self._trainer.lightning_module.automatic_optimization
        self._has_met = self._is_in_backward = self._is_running = False
        self._zero_grad: Callable[[], None] | None = None
        self._joined: dict[str, Any] | None = None
        """In the first way, from the meeting until the step stands."""

    # What Lightning's loop calls

    def open(self, stack: ExitStack) -> Any:
        stack.enter_context(as_one_device(self._parts))
        return super().open(stack)

    def _obstacle(self) -> str:
        if not self._is_automatic:
            return "the optimization is manual"
        return "a parameter has a gradient hook" if self._gradients.has_hooks() else super()._obstacle()

    def start(self, hook: Callable[..., int | None], *args: Any) -> int | None:
        """Around the model's `on_train_batch_start`, where -1 ends the epoch."""
        if not self._parts.hooks.can_end_the_epoch:
            return hook(*args)
        return -1 if any(self._gather(hook(*args) == -1)) else None

    def closure(self, make: Callable[..., Any], kwargs: dict[str, Any], optimizer: Any, batch_idx: int) -> Any:
        """Lightning's closure, with all of its work moved into its first part. LBFGS calls it several times."""

        def run(batch: Any) -> Any:
            with in_hook(self._trainer, "training_step"):
                return self._trainer.strategy.training_step(*(kwargs | {"batch": batch}).values())

        def run_closure() -> ClosureResult:
            self._zero_grad = self._closure.zero_grad
            return self._run_once()

        self._closure, self._optimizer = Closure(make(kwargs, optimizer, batch_idx)), optimizer
        self.take(run, kwargs["batch"], 0, self._number)
        return self._closure.doing(run_closure)

    def training_step(self, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        if self._is_running:
            return step(batch, *args)
        self.take(lambda whole: step(whole, *args), batch, 0, self._number)
        return self._run_once()

    def _run_once(self) -> Any:
        if self._gradients.is_stale():  # DDP holds on to each parameter's old shape, which the graph must not get
            self._gradients.unwrap()
        with replaced(self, "_is_running", True):
            return self.run()

    def backward(self, run: Callable[[torch.Tensor], None], loss: torch.Tensor) -> None:
        if self._joined is not None:
            self._is_in_backward = True
            self._gradients.backward(run, loss, self._agree, has_collectives=self._has_collectives)
            return
        if not self._is_automatic:
            self._meet()
        run(loss)
        self._agree()

    def pooled(self, closure: Callable[[], Any]) -> Any:
        """Under manual optimization, as an optimizer steps."""
        loss = closure()
        if self._is_auto and self._can_go_back:
            self._meet()
        self._can_go_back = False
        return loss

    def after_hooks(self, close_books: Callable[[], None]) -> None:
        if self._parts.hooks.follow_the_forward_pass or not self._has_met:
            self._parts.logged.share_step_values(self._gather)
        close_books()

    def _gather(self, own: Any) -> list[Any]:
        boundary, self._has_met = self._parts.boundary, True
        is_stale = not self.has_outgrown_ddp and self._gradients.is_stale()
        everyone = self._team.gather((own, boundary.requests(), is_stale), "a training step")
        boundary.grant([requests for _, requests, _ in everyone])
        if any(is_stale for *_, is_stale in everyone):
            self.has_outgrown_ddp = True
            self._gradients.unwrap()
        return [theirs for theirs, *_ in everyone]

    def _clear_gradients(self) -> None:
        """Once in each try, if it is time to, since what its hooks do is taken back with the rest."""
        if (zero_grad := self._zero_grad) is not None:
            self._zero_grad = None
            self._ways_back.append(lambda: setattr(self, "_zero_grad", zero_grad))
            zero_grad()

    def _agree(self) -> None:
        """After a backward pass, and before any hook or optimizer sees its gradients."""
        if self._is_auto or (self._joined is not None and self._pools_batch_norm):
            self._meet()
        if self._is_automatic:
            self._stand()

    def _stand(self) -> None:
        self._can_go_back = self._is_in_backward = False
        if (joined := self._joined) is not None:
            with in_hook(self._trainer, "training_step"):
                self._candidate.take_effect(joined)

    # The first way

    def _in_pieces(self) -> Any:
        self._earlier: Aside | None = None
        try:
            with self._gradients.in_forward():
                return super()._in_pieces()
        finally:
            self._joined = None

    def _guard(self, pieces: list[Piece]) -> list[Piece]:
        most = max(map(len, self._cutting.spans))
        if self._parts.needs_every_rank:  # the others need this rank's shards for each of their pieces
            pieces[:0] = [self._cutting.load()[0]._replace(samples=0) for _ in range(most - len(pieces))]  # type: ignore[index]
        super()._guard(pieces)
        self._has_collectives = self._parts.needs_every_rank or self._pools_batch_norm
        self._running_statistics = None
        if self._layers and self._cutting.sharers.size > 1 and not self._pools_batch_norm:
            self._running_statistics = RunningStatistics(self._layers)
        if self._is_auto and self._zero_grad is None:
            self._ways_back.append(self._gradients.bookmark())
        elif self._is_auto:
            self._ways_back.append(self._gradients.clear)
        if (size := self._parts.piece_size) is not None:
            size.largest = max(size.largest, self._cutting.largest)
        return pieces

    def _statistics(self, pieces: list[Piece]) -> batch_norm.Statistics | None:
        self._pools_batch_norm = bool(self._layers) and self._cutting.size is None and self._team.size > 1
        return batch_norm.of_all_ranks(self._team, counts=pieces[0].samples > 0) if self._pools_batch_norm else None

    def _run_piece(self, joining: Joining, piece: Piece) -> Outcome:
        if piece.samples or self._pools_batch_norm:
            return super()._run_piece(joining, piece)
        go_back, outcome = batch_norm.bookmark(self._layers), super()._run_piece(joining, piece)
        go_back()
        return outcome

    def _weighted(self, joining: Joining, outcome: Outcome, divisor: Any) -> torch.Tensor:
        assert outcome.loss is not None
        factor: Any = (
            self._cutting.sharers.size / self._trainer.accumulate_grad_batches * (outcome.values["samples"] > 0)
        )
        if joining.rule_of_the_loss != SUM:
            own = joining.divisor()
            factor = (own.double() if isinstance(own, torch.Tensor) else own) / divisor * factor
        return outcome.loss * (factor.to(outcome.loss.dtype) if isinstance(factor, torch.Tensor) else factor)

    def _estimate(self, joining: Joining) -> float:
        """Of the batch's divisor, which is known only when all pieces have run."""
        return joining.findings["divisor_for_a_sample"] * self._batch.samples

    def _after_piece(self, joining: Joining, outcome: Outcome) -> None:
        if self._parts.needs_every_rank:
            self._meet()
        if self._closure.backward is None:  # as in the last epoch of weight averaging, which is for BatchNorm
            return
        if self._earlier is None:
            self._clear_gradients()
            self._earlier = self._gradients.set_aside()
            self._ways_back.append(self._earlier.put_back)
        plugin, loss = self._trainer.precision_plugin, self._weighted(joining, outcome, self._estimate(joining))
        scaled = loss if (scaler := getattr(plugin, "scaler", None)) is None else scaler.scale(loss)
        plugin.backward(scaled, self._trainer.lightning_module, self._optimizer)

    def _finish(self, joining: Joining, last: Outcome, joined: dict[str, Any], divisor: Any) -> ClosureResult:
        telling.of_the_step(self._parts, self._plan, self._batch, self._cutting.spans)
        if self._running_statistics is not None:
            self._running_statistics.merge(self._team)
        self._clear_gradients()
        if self._earlier is not None:
            self._ways_back.remove(self._earlier.put_back)
            factor = 1.0 if divisor is None else self._estimate(joining) / divisor
            # On a card nobody has looked whether all targets are ignored. The gradients are then zero, and stay so.
            self._earlier.add_back(factor.nan_to_num(posinf=0.0) if isinstance(factor, torch.Tensor) else factor)
        assert last.loss is not None
        self._has_collectives |= joining.checkpoints  # DDP would take the first go for the whole gradient
        result = self._parts.loop.result_of({"loss": joined["loss"].reshape(last.loss.shape), **joined["output"]})
        result.closure_loss, self._joined = self._weighted(joining, last, divisor), joined
        if self._closure.backward is None:
            self._stand()
        else:
            self._closure.backward(result.closure_loss)
        return result

    def _has_begun_backward(self) -> bool:
        return self._is_in_backward

    def _report(self, trouble: Trouble) -> None:
        if self._is_in_backward and not self._has_collectives:
            self._gradients.abandon_pass(self._team.device)
        super()._report(trouble)

    def _learn_from(self, troubles: list[Trouble], lost: list[str], *, was_divided: bool) -> None:
        if self._is_in_backward and self._team.size > 1:  # DDP may still wait for the end of a pass that was cut short
            self._gradients.unwrap()
            self._trainer.strategy.configure_ddp()  # type: ignore[attr-defined]
            self.has_outgrown_ddp = False
        self._is_in_backward = False
        super()._learn_from(troubles, lost, was_divided=was_divided)

    # The second way

    def _trained(self) -> set[int]:
        return self._gradients.trained_so_far()

    def _keep_a_way_back(self, batch: Any) -> None:
        super()._keep_a_way_back(batch)
        self._ways_back.append(optimizer_settings.Bookmark(self._trainer).go_back)

    def _run_whole(self, batch: Any) -> Any:
        self._parts.logged.muted |= self._plan.ranks_differ and self._team.rank > 0
        with replaced(self._gradients, "accumulating", False):
            self._gradients.finish_accumulating()
        sameness = self._parts.sameness
        batch = sameness.ensure(batch, self._meet, looks_at_the_batch=self._calls.is_due)
        if self._is_auto:
            is_cleared = self._is_automatic and self._zero_grad is not None
            self._ways_back.append(self._gradients.clear if is_cleared else self._gradients.bookmark())
        if (size := self._parts.piece_size) is not None:
            size.largest = max(size.largest, self._running)
        result = output = self._task.run(batch)
        are_none, have_drawn = zip(*self._meet((output is None, sameness.has_drawn_its_own())), strict=True)
        was_in_doubt, sameness.has_run_whole = sameness.is_in_doubt("train"), True
        if any(have_drawn) and not self._plan.ranks_differ:
            across_ranks.leave_the_drawing_to_rank_0(self._parts, self._plan)
        if len(set(are_none)) > 1 and self._is_automatic:
            self._parts.notices.warn(
                "no loss", "`training_step` has returned None on some ranks only, so all skip that step."
            )
            output = None
        if self._is_automatic:
            result = self._parts.loop.result_of(output)
            self._clear_gradients()
            if self._closure.backward is not None and result.closure_loss is not None:
                self._closure.backward(result.closure_loss)
        self._on_the_device, self._lightning_has_it = batch, True  # for a closure that runs again
        cause = self._batch.why_it_cannot_be_cut or self._plan.cause
        if not (self._can_go_back or was_in_doubt):  # a step that trains nothing says nothing
            telling.of_the_calls(self._parts, self._calls, cause, self._cutting.spans)
        return result
