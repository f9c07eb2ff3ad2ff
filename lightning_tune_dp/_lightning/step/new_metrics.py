"""Keeps a torchmetrics object that a hook has only just made from syncing, which would count each sample on every rank.

`MetricObjects` sees to those that the model holds. Nothing tells of a new one, and it syncs whenever it finds a process
group. So a hook that may call `compute`, or make a Trainer that does, runs with the group out of sight. Other hooks
keep it, since libraries also ask it which rank is to write a file.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from torchmetrics import Metric

from lightning_tune_dp._lightning.effects import hooks, user_code
from lightning_tune_dp._lightning.effects.user_code import Reading
from lightning_tune_dp._lightning.internals import results
from lightning_tune_dp._lightning.internals.namespaces import namespace_of
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._ranks.transport.hiding import group_hidden, group_in_sight
from lightning_tune_dp._upstream import Seam


class NewMetrics:
    def __init__(self, parts: Parts, trains_on_own_data: Callable[[], bool]) -> None:
        self._parts, self._trains_on_own_data = parts, trains_on_own_data

    def attach(self, stack: ExitStack) -> None:
        """Before the first hook runs."""
        trainer = self._parts.trainer
        stack.enter_context(Seam(trainer, "save_checkpoint").wrapped(_with_the_group))
        for each in results.of_all_loops(trainer):
            stack.enter_context(Seam(each, "log").wrapped(self._log))
        for owner, name, hook in hooks.of(trainer, hooks.OF_THE_SET_UP):
            self._wrap(stack, owner, name, user_code.Reader().read_all([hook], [owner, trainer.lightning_module]))

    def attach_to_the_rest(self, stack: ExitStack) -> None:
        """Once the model has its layers, and FSDP has wrapped the steps."""
        trainer, read = self._parts.trainer, self._parts.hooks
        for owner, name, hook in hooks.of(trainer, hooks.after_the_set_up(namespace_of(trainer))):
            self._wrap(stack, owner, name, read.read_one(owner, hook))
        forward = user_code.own_functions([trainer.lightning_module.forward])
        for owner, name, hook in hooks.of(trainer, hooks.STEPS):
            self._wrap(stack, owner, name, read.read([hook, *forward], [owner]))

    def _wrap(self, stack: ExitStack, owner: object, name: str, code: Reading) -> None:
        if code.may_sync_a_new_metric:
            stack.enter_context(Seam(owner, name).wrapped(partial(self._run, code)))

    @property
    def _is_under_plain_ddp(self) -> bool:
        """Then each rank has counted samples of its own, and syncing is right."""
        return self._trains_on_own_data() or self._parts.collectives.is_in_a_batch_for_ddp

    def _run(self, code: Reading, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if self._is_under_plain_ddp or self._parts.gathering.sees_a_share(code) else group_hidden():
            return hook(*args, **kwargs)

    def _log(self, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
        """Lightning computes it after the hook."""
        if isinstance(value, Metric) and not self._is_under_plain_ddp:
            self._parts.metrics.adopt({name: value})
        log(hook, name, value, **options)


@group_in_sight()
def _with_the_group(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
