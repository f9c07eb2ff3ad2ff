"""The private names of torch's autograd graph and dispatcher that rehearsals use."""

import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["TorchDispatchMode"]

Slot = tuple[nn.Module, str]
_OUTERMOST = 1
"""The level of the axis that `is_grads_batched` hides."""


def input_sizes(node: Any) -> list[int | None]:
    """The elements of each operand of the node's operation. None for one that needs no gradient."""
    return [inner and math.prod(inner._input_metadata[index].shape) for inner, index in node.next_functions]


def input_shapes(node: Any) -> str:
    """Of the operands that need a gradient. A text, since the length of a jagged axis is no number."""
    found = (inner._input_metadata[index] for inner, index in node.next_functions if inner)
    return str([each.shape for each in found if not each.is_nested_tensor])


def is_a_loss(node: Any) -> bool:
    return hasattr(type(node), "_saved_reduction")


def is_custom(node: Any) -> bool:
    return hasattr(node, "_forward_cls")


def keeps_tensors(node: Any) -> bool:
    """Which a backward pass frees."""
    return is_custom(node) or any(name.startswith("_raw_saved_") for name in vars(type(node)))


def is_a_mean(node: Any) -> bool:
    """Of one of torch's losses."""
    return is_a_loss(node) and node._saved_reduction == 1


def saved(node: Any, name: str) -> Any:
    """A Python number is saved as a special tensor, which a dispatch mode could not take."""
    value = getattr(node, f"_saved_{name}")
    if not isinstance(value, torch.Tensor) or name == "total_weight":
        return value
    with torch._C._DisableTorchDispatch():
        return value.detach().clone().squeeze()


def name_of(operation: Any) -> str:
    """Such as "aten::mean"."""
    return str(operation._schema.name) if hasattr(operation, "_schema") else ""


def arguments_of(operation: Any) -> list[str]:
    return [each.name for each in operation._schema.arguments] if hasattr(operation, "_schema") else []


def version_of(tensor: torch.Tensor) -> int:
    """It counts the changes in place, apart from those through `data`."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def hooks_of_an_activation(tensor: torch.Tensor) -> dict[int, Any]:
    """torch's own table of those on its gradient."""
    return {} if tensor.is_leaf else tensor._backward_hooks or {}


def children_of(module: nn.Module) -> dict[str, nn.Module]:
    """torch's own methods hash each layer, and a metric's hash reads all that it has collected, or fails on a dict."""
    return {name: child for name, child in module._modules.items() if child is not None}


def layers_in(module: nn.Module) -> list[nn.Module]:
    """Each once, and the module itself first."""
    found, waiting = {}, [module]
    while waiting:
        if id(layer := waiting.pop()) not in found:
            found[id(layer)] = layer
            waiting += reversed(children_of(layer).values())
    return list(found.values())


def parameters_in(module: nn.Module) -> list[torch.Tensor]:
    """In the order of `module.parameters()`."""
    found = (each for layer in layers_in(module) for each in layer._parameters.values() if each is not None)
    return list(dict.fromkeys(found))


def trained_slots(module: nn.Module) -> dict[Slot, torch.Tensor]:
    """Its parameters that get a gradient, and the weights that its own hooks have just computed, as for pruning."""
    tables = [*((layer, layer._parameters) for layer in layers_in(module)), (module, vars(module))]
    found = ((layer, str(name), each) for layer, table in tables for name, each in list(table.items()))
    return {(layer, name): each for layer, name, each in found if isinstance(each, torch.Tensor) and each.requires_grad}


@contextmanager
def with_parameters(slots: Mapping[Slot, torch.Tensor]) -> Iterator[None]:
    """As `functional_call` does, which would run the module's own hooks a second time."""
    tables: list[Any] = [layer._parameters if name in layer._parameters else vars(layer) for layer, name in slots]
    before = [table[name] for table, (_, name) in zip(tables, slots, strict=True)]
    try:
        for table, ((_, name), each) in zip(tables, slots.items(), strict=True):
            table[name] = each
        yield
    finally:
        for table, (_, name), own in zip(tables, slots, before, strict=True):
            table[name] = own


def keeps_the_graph() -> bool:
    """The `retain_graph` of the running backward pass."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_asked_for(tensor: torch.Tensor) -> bool:
    """Whether the running backward pass is a call of `autograd.grad` with it among the inputs."""
    calls = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is torch.autograd.grad.__code__)
    return any(each is tensor for frame in calls for each in tree_leaves(frame.f_locals["inputs"]))


def is_in_a_transform() -> bool:
    """Such as `vmap` or forward-mode differentiation, whose tensors cannot be sent."""
    return bool(torch._C._are_functorch_transforms_active()) or forward_ad._current_level >= 0


def one_gradient_at_a_time(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For an `autograd.Function` under `is_grads_batched`, whose tensors cannot be sent either."""

    @wraps(backward)
    def unbatched(ctx: Any, *gradients: Any) -> Any:
        batched = {
            at: torch._remove_batch_dim(each, _OUTERMOST, 0, 0)
            for at, each in enumerate(gradients)
            if each is not None and torch._C._functorch.is_legacy_batchedtensor(each)
        }
        if not batched:
            return backward(ctx, *gradients)
        rows = (
            dict(enumerate(gradients)) | dict(zip(batched, row, strict=True))
            for row in zip(*batched.values(), strict=True)
        )
        columns = zip(*(backward(ctx, *row.values()) for row in rows), strict=True)
        return tuple(
            None if each[0] is None else torch._add_batch_dim(torch.stack(each), 0, _OUTERMOST) for each in columns
        )

    return unbatched


def norms_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """By few kernels, which the host does not wait for."""
    return list(torch._foreach_norm([each.detach() for each in tensors])) if tensors else []


def ends_a_checkpoint(error: Exception) -> bool:
    """As soon as that has all the activations that it needs."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)
