"""Lightning loads a fit's optimizers and schedulers into new ones: whether that can work, and what it breaks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_tune_dp._lightning.effects import walk
from lightning_tune_dp._lightning.effects.walk import Node
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._lightning.step.rehearsal import trees
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport.shards import sharded_like
from lightning_tune_dp._upstream import Seam

Dtypes = dict[tuple[int, int], tuple[torch.dtype, dict[trees.Path, torch.dtype]]]
"""By the number of an optimizer and that of a weight in it: the weight's own, and those in its state."""


class FirstOptimizers:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._optimizers, self._schedules = self._optimizers_now(), self._schedules_now()
        self._groups = {each: (each.param_groups, *each.param_groups) for each in trainer.optimizers}
        self._held_by_schedulers = self._optimizers_in_schedulers()
        self._averages = self._has_a("StochasticWeightAveraging")
        """That callback restores its own scheduler."""
        self._made_by_hooks: list[str] = []

    def note_first_epoch(self) -> None:
        """A hook that has replaced them would do so again, after they are restored."""
        if list(self._optimizers) != list(self._optimizers_now()):
            self._made_by_hooks.append("trainer.optimizers")
        if list(self._schedules) != list(self._schedules_now()) and not self._averages:
            self._made_by_hooks.append("trainer.lr_scheduler_configs")

    def bind_inner_schedulers(self) -> None:
        """The state of a scheduler that wraps another has that one, with a copy of the optimizer."""
        for keys, (holder, key, _) in self._optimizers_in_schedulers().items():
            if keys in self._held_by_schedulers:
                holder.put(key, self._held_by_schedulers[keys][2])

    def point_to_the_new_groups(self, holders: Iterable[Node]) -> None:
        """Loading an optimizer's state replaces its groups, which `configure_optimizers` may have kept."""
        successors = {
            id(old): new
            for optimizer, groups in self._groups.items()
            for old, new in zip(groups, (optimizer.param_groups, *optimizer.param_groups), strict=False)
        }
        for node in (each for each in holders if type(each.content) is dict):
            for key in [key for key, value in node.content.items() if id(value) in successors]:
                if (now := node.read().get(key)) is node.content[key]:
                    node.put(key, successors[id(now)])

    def beyond_storing(self) -> Iterator[str]:
        yield from self._made_by_hooks
        if not self._optimizers_fit():
            yield "trainer.optimizers"
        is_alike = list(self._schedules.values()) == list(self._schedules_now().values())
        if not (is_alike or self._averages):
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

    def _optimizers_in_schedulers(self) -> dict[tuple[Any, ...], tuple[Node, Any, Optimizer]]:
        """By their addresses, with where they are held."""
        found = {}

        def passes_over(node: Node) -> bool:
            if (is_one := isinstance(node.obj, Optimizer)) and node.parent is not None:
                found[node.address.keys] = node.parent, node.key, node.obj
            return is_one or walk.is_code(node) or node.obj is self._trainer or isinstance(node.obj, nn.Module)

        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        deque(walk.walk(walk.roots({"schedulers": schedulers}), {}, passes_over), maxlen=0)
        return {keys: each for keys, each in found.items() if each[0].is_namespace}

    def _schedules_now(self) -> dict[Any, tuple[Any, ...]]:
        """A scheduler's state has neither its functions nor when it steps."""
        return {
            config.scheduler: (
                *(config.interval, config.frequency, config.monitor),
                *((type(each), _functions_of(each)) for each in with_inner([config.scheduler])),
            )
            for config in self._trainer.lr_scheduler_configs
        }


def dtypes_of(trainer: Trainer) -> Dtypes:
    return {
        place: (weight.dtype, {path: each.dtype for path, each in trees.tensors(optimizer.state.get(weight)).items()})
        for place, optimizer, weight in _weights_of(trainer)
    }


def keeping_dtypes(trainer: Trainer, dtypes: Dtypes) -> AbstractContextManager[None]:
    """torch casts an optimizer's state to its weight's dtype as it loads, and so rounds a float32 copy of bfloat16."""

    def load(stock: Callable[..., None], checkpoint: dict[str, Any]) -> None:
        stock(checkpoint)
        for place, optimizer, weight in _weights_of(trainer):
            of_the_weight, wanted = dtypes.get(place, (None, {}))
            now = trees.tensors(optimizer.state.get(weight))
            cast = [path for path, each in now.items() if wanted.get(path, each.dtype) != each.dtype]
            if cast and of_the_weight == weight.dtype:  # or a new config has changed it
                saved = trees.tensors(_state_in(checkpoint["optimizer_states"][place[0]]).get(place[1]))
                exact = {
                    at: sharded_like(saved.get(at, now[at]), now[at]).to(now[at].device, wanted[at]) for at in cast
                }
                optimizer.state[weight] = trees.with_leaves(optimizer.state[weight], exact)

    return Seam(trainer.strategy, "load_optimizer_state_dict").wrapped(load)


def _state_in(saved: dict[Any, Any]) -> Any:
    """An optimizer of the user's may nest torch's `state_dict` in its own."""
    inner = (_state_in(each) for each in saved.values() if isinstance(each, dict))
    return saved["state"] if "state" in saved else next(filter(None, inner), {})


def _weights_of(trainer: Trainer) -> Iterator[tuple[tuple[int, int], Optimizer, torch.Tensor]]:
    for at, optimizer in enumerate(trainer.optimizers):
        for number, weight in enumerate(each for group in optimizer.param_groups for each in group["params"]):
            yield (at, number), optimizer, weight


def _functions_of(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "lr_lambdas", ()))


def with_inner(schedulers: Iterable[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from with_inner(torch_internals.inner_schedulers(scheduler))
