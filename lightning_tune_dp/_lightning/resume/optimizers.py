"""Whether Lightning could load the optimizers and schedulers of a fit into those from `configure_optimizers`."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim import Optimizer

from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._ranks.internals import torch_internals


class FirstOptimizers:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._optimizers, self._schedules = self._optimizers_now(), self._schedules_now()
        self._made_by_hooks: list[str] = []

    def note_first_epoch(self) -> None:
        """A hook that has replaced them would do so again, after they are restored."""
        if list(self._optimizers) != list(self._optimizers_now()):
            self._made_by_hooks.append("trainer.optimizers")
        if list(self._schedules) != list(self._schedules_now()):
            self._made_by_hooks.append("trainer.lr_scheduler_configs")

    def beyond_storing(self) -> Iterator[str]:
        yield from self._made_by_hooks
        if not self._optimizers_fit():
            yield "trainer.optimizers"
        is_alike = list(self._schedules.values()) == list(self._schedules_now().values())
        if not (is_alike or self._has_a("StochasticWeightAveraging")):  # which restores its own scheduler
            yield "trainer.lr_scheduler_configs"

    def _optimizers_fit(self) -> bool:
        before, now = self._optimizers, self._optimizers_now()
        if list(before) != list(now):
            return list(before.values()) == list(now.values())
        sizes = [[list(map(len, groups)) for _, groups in each.values()] for each in (before, now)]
        return sizes[0] == sizes[1] or self._has_a("BaseFinetuning")  # which adds its groups again

    def _has_a(self, callback: str) -> bool:
        kind = getattr(namespace_of(self._trainer).callbacks, callback)
        return any(isinstance(each, kind) for each in callbacks_of(self._trainer))

    def _optimizers_now(self) -> dict[Optimizer, tuple[type, list[list[int]]]]:
        """Each with that in which another must be alike to take its state."""
        return {
            each: (type(each), [list(map(id, group["params"])) for group in each.param_groups])
            for each in self._trainer.optimizers
        }

    def _schedules_now(self) -> dict[Any, tuple[Any, ...]]:
        """A scheduler's state has neither its functions nor when it steps."""
        return {
            config.scheduler: (
                *(config.interval, config.frequency, config.monitor),
                *((type(each), _functions_of(each)) for each in with_inner([config.scheduler])),
            )
            for config in self._trainer.lr_scheduler_configs
        }


def _functions_of(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "lr_lambdas", ()))


def with_inner(schedulers: Iterable[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from with_inner(torch_internals.inner_schedulers(scheduler))
