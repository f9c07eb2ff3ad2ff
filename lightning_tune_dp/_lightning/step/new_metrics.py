"""Keeps a torchmetrics object that a hook has only just made from syncing, which would count each sample on every rank.

`MetricObjects` sees to those that the model holds. Nothing tells of a new one, and it syncs whenever it finds a process
group. So a hook that may call `compute`, or make a Trainer that does, runs with the group out of sight. Other hooks
keep it, since libraries also ask it which rank is to write a file.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from types import FunctionType
from typing import Any

from torchmetrics import Metric

from lightning_tune_dp._lightning.effects import user_code
from lightning_tune_dp._lightning.effects.user_code import Reading
from lightning_tune_dp._lightning.internals import results
from lightning_tune_dp._lightning.internals.namespaces import namespace_of
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._ranks.transport.hiding import group_hidden, group_in_sight
from lightning_tune_dp._upstream import Seam

_HOOK = re.compile(r"(on|configure|write_on)_.+|[a-z]+_dataloader|optimizer_step|setup|teardown|prepare_data|backward")
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class NewMetrics:
    def __init__(self, parts: Parts, trains_on_own_data: Callable[[], bool]) -> None:
        self._parts, self._trains_on_own_data = parts, trains_on_own_data

    def attach(self, stack: ExitStack) -> None:
        """Before the first hook runs."""
        trainer = self._parts.trainer
        stack.enter_context(Seam(trainer, "save_checkpoint").wrapped(_with_the_group))
        for each in results.of_all_loops(trainer):
            stack.enter_context(Seam(each, "log").wrapped(self._log))
        for owner in (trainer.lightning_module, getattr(trainer, "datamodule", None), *callbacks_of(trainer)):
            self._wrap(stack, owner, _names_of_hooks(namespace_of(trainer)))

    def attach_to_the_steps(self, stack: ExitStack) -> None:
        """Once the model has its layers, and FSDP has wrapped the steps."""
        module = self._parts.trainer.lightning_module
        self._wrap(stack, module, _STEPS, *user_code.own_functions([module.forward]))

    def _wrap(self, stack: ExitStack, owner: object, names: Iterable[str], *also_called: FunctionType) -> None:
        for name in names:
            if callable(getattr(type(owner), name, None)) and (hook := user_code.own_hook(owner, name)):
                code = user_code.read([hook, *also_called], [owner, self._parts.trainer.lightning_module])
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


@cache
def _names_of_hooks(lightning: Any) -> list[str]:
    kinds = lightning.LightningModule, lightning.LightningDataModule, lightning.callbacks.BasePredictionWriter
    return sorted({name for kind in kinds for name in dir(kind) if _HOOK.fullmatch(name)})
