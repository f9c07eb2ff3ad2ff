"""Makes the gradient on every rank the mean of all ranks' gradients.

DDP does that while the backward pass runs, for the dense parameters that were trainable when it was built. Whatever it
does not cover is averaged afterwards, one tensor at a time, and DDP is built anew when the model has changed.

DDP's `find_unused_parameters` walks the graph in each step and breaks reentrant checkpointing. Here, parameters that
were left out get a second backward pass with no gradient in it, which is all that DDP was waiting for.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._ranks.internals import autograd_internals, torch_internals
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.hiding import group_in_sight
from lightning_tune_dp._upstream import replaced

_IDENTITY = nn.Identity()


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.count = len(parameters)
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return (None,) * ctx.count


class Aside:
    """Keeps the gradients of earlier batches apart from those of pieces whose weight is not yet known."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self._kept = {each: each.grad for each in parameters}
        for each in parameters:
            each.grad = None

    def put_back(self) -> None:
        for each, gradient in self._kept.items():
            each.grad = gradient

    @torch.no_grad()
    def add_back(self, factor: float | torch.Tensor) -> None:
        """The factor is for the pieces' gradients."""
        is_one = not isinstance(factor, torch.Tensor) and abs(factor - 1) < 1e-14
        for each, gradient in self._kept.items():
            if each.grad is not None and not is_one:
                each.grad.mul_(factor.to(each.grad.device) if isinstance(factor, torch.Tensor) else factor)
            if gradient is not None:
                each.grad = gradient if each.grad is None else gradient.add_(each.grad)
        self._kept = {}


class Gradients:
    def __init__(self, trainer: Trainer, channel: Channel, *, sharded: bool, is_alone: bool) -> None:
        self.accumulating = False
        """Whether a backward pass leaves its gradients on this rank, for a later one to average."""
        self._trainer, self._channel, self._sharded = trainer, channel, sharded
        self._is_alone = is_alone
        self._wrapper: DistributedDataParallel | None = None
        self._covered: dict[torch.Tensor, object] = {}
        """DDP's parameters, each with its shape and the node of the graph on which DDP has its hook."""
        self._once_trained: set[torch.Tensor] = set()
        self._trained: set[int] = set()
        self._others: list[torch.Tensor] = []
        self._reached: set[torch.Tensor] = set()
        self._sparse: set[torch.Tensor] = set()
        """Those that have turned out to get sparse gradients, as in a rehearsal of `functional.embedding`."""
        self._hooks, self._hooks_for_plain_passes = ExitStack(), ExitStack()
        self._last_look: object = None
        self._is_stale = self._is_pending = self._is_queued = False
        self._plain_weight: float | None = None
        self._is_awaited = False
        """Whether DDP has been told of a backward pass that has not ended."""

    # DDP

    def wrap(self, module: nn.Module, make: Callable[[nn.Module], Any]) -> nn.Module:
        coverable = _coverable(module, self._sparse)
        wanted = [each for each in coverable if each.requires_grad or each in self._once_trained]
        self._last_look = None
        if not wanted:
            return module
        self._once_trained.update(wanted)
        tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
        hidden = {name for name, each in tensors if each not in coverable}
        with torch_internals.hidden_from_ddp(module, hidden), _trainable(wanted):
            wrapper = self._wrapper = make(module)
            self._covered = {each: _anchor_of(each) for each in wanted}
            for each in wanted:
                self._hooks.callback(each.register_post_accumulate_grad_hook(self._note_reached).remove)
        return wrapper  # type: ignore[no-any-return]

    def _note_reached(self, parameter: torch.Tensor) -> None:
        self._reached.add(parameter)
        if parameter.grad is not None and parameter.grad.is_sparse:
            self._sparse.add(parameter)

    def unwrap(self) -> None:
        self._hooks.close()
        self._hooks_for_plain_passes.close()
        self._covered, self._last_look = {}, None
        if self._wrapper is not None:
            self._trainer.strategy.model = self._trainer.lightning_module
            torch_internals.release_group(self._wrapper)
            self._wrapper = None

    def in_forward(self) -> AbstractContextManager[None]:
        return nullcontext() if self._wrapper is None else torch_internals.compiling_for(self._wrapper)

    def is_stale(self, *, thoroughly: bool = False) -> bool:
        """Whether a parameter has been unfrozen, moved, converted or replaced, which DDP would silently miss."""
        if not self._is_alone and (thoroughly or self._glance() != self._last_look):
            self._look()
        return self._is_stale

    def _glance(self) -> object:
        sizes = [len(group["params"]) for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        others = [each.requires_grad and not is_lazy(each) for each in self._others]
        return [each.data_ptr() for each in self._covered], others, sizes, len(self._sparse)

    def _look(self) -> None:
        module = self._trainer.lightning_module
        coverable = {} if self._sharded else _coverable(module, self._sparse)
        self._is_stale = any(each not in coverable for each in self._covered) or any(
            each.requires_grad and self._covered.get(each) != _anchor_of(each) for each in coverable
        )
        names = torch_internals.ignored_by_ddp(module)
        skipped = {*self._covered, *(each for name, each in module.named_parameters() if name in names)}
        groups = [group["params"] for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        known = dict.fromkeys(
            each for group in [() if self._sharded else module.parameters(), *groups] for each in group
        )
        self._others = [each for each in known if each not in skipped and not isinstance(each, DTensor)]
        self._last_look = self._glance()
        self._hooks_for_plain_passes.close()
        for each in () if module.automatic_optimization else (*self._covered, *self._others):
            if each.requires_grad and not is_lazy(each):
                self._hooks_for_plain_passes.callback(each.register_post_accumulate_grad_hook(self._queue).remove)

    # Backward passes

    @group_in_sight()
    def backward(
        self,
        run: Callable[[torch.Tensor], None],
        loss: torch.Tensor,
        agree: Callable[[], None],
        *,
        has_collectives: bool,
    ) -> None:
        """`loss` is weighted already. `agree` is called when the pass is over, and before any other collective.

        DDP sends a bucket as soon as it is full, which is later on a rank that leaves a parameter out. Among the
        collectives of the pass itself, as SyncBatchNorm has them, the ranks would then disagree on the order.
        """
        self._is_pending = self.accumulating
        with replaced(self, "_plain_weight", None):
            wrapper = None if self.accumulating else self._wrapper
            comes_later = wrapper is not None and has_collectives and not wrapper.static_graph
            if wrapper is None or comes_later:
                run(loss)
            else:
                self._backward_through(wrapper, run, loss)
            agree()
            if wrapper is not None and comes_later:
                self._backward_through(wrapper, lambda _: None, loss)
        if self.accumulating:
            return
        self.is_stale()
        if any(each.requires_grad or each.grad is not None for each in self._others if not is_lazy(each)):
            self._average(self._others, 1.0)

    def _backward_through(
        self, wrapper: DistributedDataParallel, run: Callable[[torch.Tensor], None], loss: torch.Tensor
    ) -> None:
        self._reached.clear()
        with replaced(wrapper, "module", _IDENTITY), torch.enable_grad():  # only now does DDP await a backward pass
            loss = wrapper(loss)
        self._is_awaited = True
        run(loss)
        self._finish_pass(wrapper)

    def _finish_pass(self, wrapper: DistributedDataParallel) -> None:
        self._is_awaited = False
        unused = set()
        if len(self._reached) < len(self._covered) and not wrapper.static_graph:
            unused = {index for index, each in enumerate(self._covered) if each.grad is None}
            missing = [each for each in self._covered if each not in self._reached]
            with torch.enable_grad(), _trainable(missing), torch_internals.without_gradient_hooks(missing):
                _NoGradient.apply(*missing).backward()
        # DDP has filled in zeros, on which weight decay and momentum would act. One device leaves None.
        if unused := self._channel.intersect(unused, "the unused parameters"):
            for index, each in enumerate(self._covered):
                if index in unused:
                    each.grad = None

    def abandon_pass(self, device: torch.device) -> None:
        """For a rank whose backward pass has failed. The others are waiting for its buckets, whatever those hold."""
        if self._wrapper is not None and self._is_awaited:
            self._finish_pass(self._wrapper)
        elif self._wrapper is not None and not self.accumulating:
            self._backward_through(self._wrapper, lambda _: None, torch.zeros((), device=device))

    def trained_so_far(self) -> set[int]:
        """The ids of the parameters that have had a gradient."""
        self._trained.update(id(each) for each in self._optimized() if each.grad is not None)
        return self._trained

    def bookmark(self) -> Callable[[], None]:
        """Returns a function that puts the gradients back. Only those that have been accumulated take memory."""
        saved = {each: each.grad.clone() for each in self._optimized() if each.grad is not None}
        is_pending = self._is_pending

        def go_back() -> None:
            self.clear()
            self._is_pending = is_pending
            for each, gradient in saved.items():
                each.grad = gradient.clone()

        return go_back

    def clear(self) -> None:
        self._is_pending = False
        for each in all_parameters(self._trainer):
            each.grad = None

    def set_aside(self) -> "Aside":
        return Aside(all_parameters(self._trainer))

    def has_hooks(self) -> bool:
        """Of the user's. They would see one rank's part of a gradient."""
        return any(map(has_a_hook, all_parameters(self._trainer)))

    def _optimized(self) -> list[torch.Tensor]:
        groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        return [each for group in groups for each in group["params"]]

    def finish_accumulating(self) -> None:
        """For a step without a backward pass, in which the optimizer still takes what earlier ones have left."""
        if self._is_pending and not (self.accumulating or self._is_alone):
            self._is_pending = False
            self.is_stale()
            self._average([*self._covered, *self._others], 1.0)

    def averaging_plain_passes(self, weight: float) -> AbstractContextManager[None]:
        """For a manual step that calls `loss.backward()` in place of `manual_backward`."""
        return replaced(self, "_plain_weight", weight)

    def _queue(self, _: torch.Tensor) -> None:
        if (weight := self._plain_weight) is None or self._is_queued:
            return

        def average() -> None:
            self._is_queued = False
            self._average([*self._covered, *self._others], weight)

        self._is_queued = True
        torch_internals.at_end_of_backward(average)

    @torch.no_grad()
    @group_in_sight()
    def _average(self, parameters: Sequence[torch.Tensor], weight: float) -> None:
        """What has been averaged before stays as it is, since the ranks' weights have a mean of 1."""
        factor = weight / dist.get_world_size()
        own = [None if is_lazy(each) or each.grad is None else each.grad.is_sparse for each in parameters]
        everyone = self._channel.gather(own, "averaging gradients")
        for each, are_sparse in zip(parameters, zip(*everyone, strict=True), strict=True):
            if False in are_sparse:
                each.grad = torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
                total = (each.grad * factor).contiguous()
                dist.all_reduce(total)
                each.grad.copy_(total)
            elif True in are_sparse:  # NCCL takes no sparse tensors
                part = None if each.grad is None else each.grad.coalesce() * factor
                first, *rest = (part for part in self._channel.gather(part, "averaging gradients") if part is not None)
                each.grad = sum(rest, first).coalesce()


def all_parameters(trainer: Trainer) -> list[torch.Tensor]:
    """The model's, and any others that an optimizer has."""
    groups = (group["params"] for optimizer in trainer.optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(chain(autograd_internals.parameters_in(trainer.lightning_module), *groups)))


def has_a_hook(parameter: torch.Tensor) -> bool:
    """Of the user's, on its gradient."""
    hooks = (hook for table in torch_internals.gradient_hooks_of(parameter).values() for hook in table.values())
    return any(not isinstance(getattr(hook, "__self__", None), Gradients) for hook in hooks)


def _anchor_of(parameter: torch.Tensor) -> object:
    return parameter.shape, get_gradient_edge(parameter).node


def _coverable(module: nn.Module, known_as_sparse: set[torch.Tensor]) -> dict[torch.Tensor, None]:
    ignored = torch_internals.ignored_by_ddp(module)
    embeddings = (layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    sparse = known_as_sparse | {layer.weight for layer in embeddings if layer.sparse}
    parameters = (each for name, each in module.named_parameters() if name not in ignored)
    return dict.fromkeys(
        each for each in parameters if not (is_lazy(each) or each.layout != torch.strided or each in sparse)
    )


@contextmanager
def _trainable(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    frozen = [each.requires_grad_() for each in parameters if not each.requires_grad]
    try:
        yield
    finally:
        for each in frozen:
            each.requires_grad_(False)
