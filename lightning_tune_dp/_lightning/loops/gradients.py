"""Lets DDP finish a backward pass that did not reach every parameter on this rank.

DDP's `find_unused_parameters` walks the graph in each step and breaks reentrant checkpointing. Here, parameters that
were left out get a second backward pass with no gradient in it, which is all that DDP was waiting for.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_tune_dp._ranks.internals import torch_internals


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.count = len(parameters)
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return (None,) * ctx.count


def trainable(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    ignored = torch_internals.ignored_by_ddp(module)
    return [value for name, value in module.named_parameters() if value.requires_grad and name not in ignored]


class Gradients:
    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.wrapper = wrapper
        self._parameters = trainable(wrapper.module)
        self._reached: set[torch.Tensor] = set()
        self._hooks = [value.register_post_accumulate_grad_hook(self._reached.add) for value in self._parameters]

    @property
    def covers_all(self) -> bool:
        """False once a parameter has been unfrozen, as in fine-tuning. DDP would silently not average it."""
        return set(trainable(self.wrapper.module)) <= set(self._parameters)

    def start_backward(self) -> None:
        self._reached.clear()

    def finish_backward(self) -> list[int]:
        """Returns the parameters for which this rank had no gradient."""
        unused: list[int] = []
        waiting = self.wrapper.require_backward_grad_sync and not self.wrapper.static_graph
        if waiting and len(self._reached) < len(self._parameters):
            missing = [value for value in self._parameters if value not in self._reached]
            unused = [index for index, value in enumerate(self._parameters) if value.grad is None]
            frozen = [value.requires_grad_() for value in missing if not value.requires_grad]  # by toggle_optimizer
            with torch.enable_grad():
                _NoGradient.apply(*missing).backward()
            for value in frozen:
                value.requires_grad_(False)
        self._reached.clear()
        return unused

    def drop_unused(self, unused_by_rank: Sequence[list[int]]) -> None:
        """DDP has filled in zeros, on which weight decay and momentum would act. One device leaves None."""
        for index in set(unused_by_rank[0]).intersection(*unused_by_rank[1:]):
            self._parameters[index].grad = None

    def average_bypassed(self, parameters: Iterable[torch.Tensor], weight: float) -> None:
        """A manual step that calls `loss.backward()` and not `manual_backward` goes past DDP."""
        if self._reached:
            for value in parameters:
                if value.grad is not None:
                    torch.distributed.all_reduce(value.grad.mul_(weight / torch.distributed.get_world_size()))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        torch_internals.release_group(self.wrapper)
