"""One rank's part in one call of a Trainer: everything that is attached to it for that time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_tune_dp._lightning.effects import unguarded_hooks
from lightning_tune_dp._lightning.internals import checkpoints, pruning
from lightning_tune_dp._lightning.internals import data as lightning_data
from lightning_tune_dp._lightning.internals.evaluation import EvaluationLoop
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.step import batch_norm, preparing, shortage
from lightning_tune_dp._lightning.step.evaluating.evaluation import Evaluation
from lightning_tune_dp._lightning.step.loading import Loading
from lightning_tune_dp._lightning.step.new_metrics import NewMetrics
from lightning_tune_dp._lightning.step.own_data.step import OwnStep
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.training import Training
from lightning_tune_dp._ranks.failures import errors
from lightning_tune_dp._ranks.internals import cudnn_dropout, torch_internals
from lightning_tune_dp._ranks.internals.autograd_internals import layers_in
from lightning_tune_dp._ranks.process import randomness

_STAGES = {"fit": "train", "validate": "validation", "test": "test", "predict": "predict"}


def of(trainer: Trainer) -> "RankRun | None":
    """None between calls, and under another package's strategy."""
    return getattr(trainer.strategy, "rank_run", None)


class RankRun:
    def __init__(self, parts: Parts) -> None:
        self.parts, self.call, self._trainer = parts, parts.call, parts.trainer
        self.loading, self.training = Loading(parts), Training(parts)
        loops = (*lightning_data.evaluation_loops(parts.trainer), parts.trainer.predict_loop)
        self._evaluations = {
            name: Evaluation(parts, EvaluationLoop(parts.trainer, loop))
            for name, loop in zip(_STAGES, loops, strict=True)
        }
        self._new_metrics = NewMetrics(parts, lambda: isinstance(self.training.step, OwnStep))
        self.changes = ExitStack()
        """To the Trainer, the model and the callbacks. They end with the call."""
        self._unsent = ""
        self.is_left_unfinished = False
        """For other ranks to go on with."""

    @property
    def _function(self) -> str:
        assert self._trainer.state.fn is not None
        return self._trainer.state.fn.value

    @property
    def evaluation(self) -> Evaluation:
        return self._evaluations[self._function]

    @contextmanager
    def attached(self) -> Iterator[None]:
        parts = self.parts
        with self.changes as stack:
            stack.enter_context(parts.logged.attached())
            stack.enter_context(self.loading.attached())
            preparation = lightning_data.preparation_seam(self._trainer)
            stack.enter_context(preparation.wrapped(partial(preparing.in_turn, self._trainer)))
            if parts.divides:
                stack.callback(parts.metrics.release)
                stack.enter_context(
                    parts.loop.sigterm_only_calling(lambda: setattr(parts.boundary, "got_sigterm", True))
                )
                stack.enter_context(checkpoints.choice_seam(self._trainer).wrapped(self._choose_checkpoint))
                stack.enter_context(preparation.wrapped(self._prepare_data))
                for evaluation in self._evaluations.values():
                    stack.enter_context(evaluation.attached())
                stack.enter_context(self.training.attached())
            stack.enter_context(parts.loop.epoch_end.wrapped(parts.logged.end_epoch))
            try:
                yield
            except Exception as error:
                shortage.explain(error, parts)
                if self._unsent:
                    errors.append(error, self._unsent)
                if self.call.world_size > 1:
                    unguarded_hooks.explain(error, self._trainer)
                raise
        if parts.boundary.any_has_drawn and not self.is_left_unfinished:
            parts.noise.move_on()
        if self.call.rank and self.call.builds_its_own_model:  # the function goes on as it began
            randomness.diverge(self.call.rank)

    def _choose_checkpoint(self, choose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """ "last" means looking at the disk, which other nodes may not share."""
        return self.call.channel.broadcast(None if self.call.rank else choose(*args, **kwargs), "choosing a checkpoint")

    def _prepare_data(self, prepare: Callable[[], None]) -> None:
        self._unsent = preparing.prepare_data(self.parts, prepare)
        self.parts.boundary.meet()  # `setup` comes next, where `random_split` must draw alike on every rank

    def look_at_hooks(self) -> None:
        """Before the first of them runs."""
        if self.call.world_size > 1:
            self._new_metrics.attach(self.changes)
            own = None if self.call.rank else self._trainer.log_dir
            self.parts.collectives.log_dir = self.call.channel.broadcast(own, "naming the folder of the logs")

    def look_at_model(self) -> None:
        """Every rank calls this, once the model is on its device."""
        parts = self.parts
        pruning.pass_for_one_device(self._trainer, self.changes)
        cudnn_dropout.follow(layers := layers_in(self._trainer.lightning_module))
        if self.call.device.type == "cuda" and (parts.divides or parts.sharded):
            self.changes.enter_context(torch_internals.flattened_only_once(layers, are_sharded=parts.sharded))
        if self.call.device.type == "cpu" and self.call.world_size == 1:  # a SyncBatchNorm would ask for a card
            self.changes.enter_context(batch_norm.taking(layers, None))
        if not parts.divides:
            return
        parts.look_over(_STAGES[self._function], quietly=True)
        if self.call.world_size > 1:
            self._new_metrics.attach_to_the_rest(self.changes)
            parts.gathering.attach(parts.hooks, self.changes, sharded=parts.sharded)
        if self._function == "fit":
            self.training.attach_to_hooks(self.changes)

    def pool_logged_values(self) -> None:
        """For a callback that reads what was logged at the end of an epoch before Lightning does."""
        if self.parts.divides and not self._trainer.predicting:
            (self.training if self._trainer.training else self.evaluation).pool_epoch()
