"""Spreading a model over the ranks with `fully_shard`, and making it an ordinary model again."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from lightning_tune_dp._lightning.internals import construction
from lightning_tune_dp._ranks.internals import torch_internals

Policy = Collection[type] | Callable[..., bool] | None
WORKS_ON_THE_CPU = hasattr(torch.cpu.Stream, "record_event")
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_LARGE_UNIT = 10_000_000


def shard(model: nn.Module, policy: Policy, options: dict[str, Any]) -> None:
    """Only one unit at a time is whole on the device. What `configure_model` has sharded stays as it is."""
    _check_layers(model)
    sizes = [value.numel() for value in model.parameters()]
    # By id, since a reference would keep each parameter whole on the device after it has been sharded.
    owners = Counter(id(value) for _, value in model.named_parameters(remove_duplicate=False))
    # Weights of no unit are whole only until a step's first backward pass, and a manual step may have several.
    is_automatic = getattr(model, "automatic_optimization", True)
    chosen = _as_function(policy, threshold=min(sum(sizes) // 16, _LARGE_UNIT) if is_automatic else 0)

    def visit(module: nn.Module, in_container: bool) -> None:
        if isinstance(module, FSDPModule):
            return
        # torch's own layers may use a child's weights without calling it, as attention does with its projection.
        if (
            policy is not None
            or not _is_layer(module)
            or any(isinstance(part, _CONTAINERS) for part in module.children())
        ):
            for child in module.children():
                visit(child, isinstance(module, _CONTAINERS))
        whole = Counter(
            value for _, value in module.named_parameters(remove_duplicate=False) if not isinstance(value, DTensor)
        )
        is_called = type(module).forward is not nn.Module.forward
        shares_none = all(owners[id(value)] == uses for value, uses in whole.items())  # tied weights need one unit
        size = sum(value.numel() for value in whole)
        if module is model or (size and is_called and shares_none and chosen(module, size, in_container)):
            materialize(module)
            fully_shard(module, **options)

    visit(model, False)


def _is_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.") and not isinstance(module, _CONTAINERS)


def _as_function(policy: Policy, threshold: int) -> Callable[[nn.Module, int, bool], bool]:
    if policy is None:  # other modules are too often used through methods other than `forward`
        return lambda module, size, in_container: size >= threshold and (in_container or _is_layer(module))
    if not callable(policy):
        return lambda module, size, in_container: isinstance(module, tuple(policy))
    if "recurse" in inspect.signature(policy).parameters:  # one of torch.distributed.fsdp.wrap
        return lambda module, size, in_container: policy(module=module, recurse=False, nonwrapped_numel=size)
    return lambda module, size, in_container: policy(module)


def _check_layers(model: nn.Module) -> None:
    for name, value in model.named_parameters():
        if nn.parameter.is_lazy(value):
            raise ValueError(
                f"`fully_shard` cannot shard `{name}`, which is lazy. Run one batch through the model first."
            )
        if value.ndim == 0:
            raise ValueError(
                f"`fully_shard` cannot shard `{name}`, a parameter with no dimension. Give it one element, as in "
                "`nn.Parameter(torch.ones(1))`."
            )
        if value.is_complex() and len(value) % torch.distributed.get_world_size():
            raise ValueError(
                f"`fully_shard` cannot shard `{name}`, a complex parameter whose first dimension the ranks do not "
                "divide, since Adam might never update it. Store it as real numbers, or use `TuneDDPStrategy`."
            )
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (layer.sparse or layer.max_norm is not None):
            raise ValueError(
                f"`fully_shard` cannot shard `{name}`, an embedding with `sparse` or `max_norm`. Leave that out, or "
                "use `TuneDDPStrategy`."
            )


def materialize(model: nn.Module) -> None:
    """Give weights to the layers that were built on the meta device, as their constructors would have."""
    for layer in _children_first(model):
        own = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
        if not any(tensor.is_meta and not isinstance(tensor, DTensor) for tensor in own):
            continue
        reset = torch_internals.initializer_of(layer)
        if reset is None:
            raise ValueError(
                f"{type(layer).__name__} was built on the meta device, but has no `reset_parameters` to give it "
                "weights. Add that method, or build this layer on the CPU."
            )
        layer.to_empty(device="cpu", recurse=False)
        reset()


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def move_all_but_shards(module: nn.Module, device: torch.device) -> None:
    """Offloaded shards must stay on the CPU, and FSDP fetches them when it needs them."""
    if not any(isinstance(value, DTensor) for value in module.parameters()):
        module.to(device)
        return
    construction.note_device(module, device)
    for name, buffer in module.named_buffers(recurse=False):
        setattr(module, name, buffer.to(device))
    for child in module.children():
        move_all_but_shards(child, device)


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, some units are still whole."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def whole(value: Any, *, keep: bool) -> Any:
    """A sharded tensor put together on the CPU, or None on a rank that does not `keep` it. Every rank calls this."""
    if not isinstance(value, DTensor):
        return value
    with torch.no_grad():
        tensor = value.full_tensor().detach()
    return tensor.cpu() if keep else None


def unshard(model: nn.Module, optimizers: list[torch.optim.Optimizer], gather: Callable[[Any], Any]) -> None:
    """Make the model and its optimizers ordinary. Where `gather` gives None, the tensor is left on the meta device."""

    def plain(value: Any) -> Any:
        tensor = gather(value) if isinstance(value, DTensor) else value
        return (
            torch.empty(value.shape, dtype=value.dtype, device="meta")
            if tensor is None and value is not None
            else tensor
        )

    reshard(model)
    replacements: dict[Any, Any] = {
        value: nn.Parameter(plain(value), value.requires_grad)
        for value in model.parameters()
        if isinstance(value, DTensor)
    }
    for module in model.modules():
        torch_internals.strip_fsdp(module)
        for name, value in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, replacements.get(value, value))
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                group["params"][index] = replacements.get(old, old)
                if old in optimizer.state:
                    state = optimizer.state.pop(old)
                    optimizer.state[group["params"][index]] = {name: plain(value) for name, value in state.items()}
