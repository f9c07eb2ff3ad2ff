"""Every private name of torch and torchmetrics that the package uses."""

import gc
import importlib
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader


def abort_process_groups() -> None:
    """Free threads that are blocked in NCCL, and forget the groups. It does not free those blocked in gloo."""
    torch.distributed.distributed_c10d._abort_process_group()


def live_groups() -> weakref.WeakSet[torch.distributed.ProcessGroup]:
    return weakref.WeakSet(torch.distributed.distributed_c10d._world.pg_map)


def free_from_meshes(destroyed: weakref.WeakSet[torch.distributed.ProcessGroup]) -> None:
    """A mesh keeps its groups, with their ports and threads, and DTensor's caches keep meshes for good.

    Each copy of a DTensor has its own mesh, and only the garbage collector knows them all.
    """
    if not destroyed:
        return
    meshes = [each for each in gc.get_referrers(DeviceMesh) if type(each) is DeviceMesh and each._pg_registry]
    for mesh in meshes:
        mesh._pg_registry.clear()
    if meshes and destroyed:
        gc.collect()  # FSDP's cycles hold them too


def import_what_binds_the_default_group() -> None:
    """This module has `group.WORLD` as a default argument. Imported in a call, it would keep that group."""
    importlib.import_module("torch.distributed.nn.functional")


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def sync_buffers(wrapper: torch.nn.parallel.DistributedDataParallel) -> None:
    """What DDP does ahead of a forward pass: give every rank the buffers of rank 0."""
    if wrapper.will_sync_module_buffers():
        wrapper._sync_buffers()


def release_group(wrapper: torch.nn.parallel.DistributedDataParallel) -> None:
    """Take DDP's hooks off the parameters and let go of the group, though a traceback may still hold the wrapper."""
    wrapper._remove_autograd_hooks()
    for name in ("reducer", "logger", "process_group"):
        vars(wrapper).pop(name, None)


def compiled_with(function: Any) -> Any:
    """For the result of `torch.compile(function)` the original function, otherwise None."""
    return vars(function).get("_torchdynamo_orig_callable")


def copy_of_loader(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """Unlike calling the constructor again, this works for any subclass."""
    clone = object.__new__(type(loader))
    vars(clone).update(vars(loader), _iterator=None, **attributes)
    return clone


def stop_workers(loader: Any) -> None:
    """End a loader's persistent workers."""
    if isinstance(loader, DataLoader) and loader._iterator is not None:
        if hasattr(loader._iterator, "_shutdown_workers"):
            loader._iterator._shutdown_workers()
        loader._iterator = None


def strip_fsdp(module: torch.nn.Module) -> None:
    """Undo what `fully_shard` did to one module, apart from its parameters. torch offers no way back."""
    from torch.distributed import _composable_state, fsdp
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY

    for name, hooks in vars(module).items():
        if name.endswith("_hooks") and hooks:
            for key, hook in list(hooks.items()):
                if getattr(getattr(hook, "hook", hook), "__module__", "").startswith("torch.distributed.fsdp"):
                    del hooks[key]
    for key in ("_is_fsdp_managed_module", "_fsdp_use_orig_params"):
        vars(module).pop(key, None)
    if isinstance(module, fsdp.FSDPModule):
        state = module._get_fsdp_state()
        state._pre_forward_hook_handle.remove()
        state._post_forward_hook_handle.remove()
        for key in (STATE_KEY, REGISTRY_KEY):
            vars(module).pop(key, None)
        _composable_state._module_state_mapping.pop(module, None)
        module.__class__ = type(module).__bases__[-1]


def initializer_of(layer: torch.nn.Module) -> Any:
    return getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Those that a SequentialLR or a ChainedScheduler runs."""
    return list(getattr(scheduler, "_schedulers", ()))


def metric_reductions(metric: Any) -> dict[str, Any]:
    """How each state of a torchmetrics object is combined across ranks."""
    return dict(metric._reductions)


def forget_computed(metric: Any) -> None:
    metric._computed = None


def mark_updated(metric: Any) -> None:
    """Keep `compute` from warning on a rank that had no data for the metric."""
    metric._update_count = max(metric._update_count, 1)


@contextmanager
def metric_restored(metric: Any) -> Iterator[None]:
    """Whatever the metric is given inside does not count."""
    states = {
        name: state.clone() if isinstance(state, torch.Tensor) else list(state)
        for name, state in metric.metric_state.items()
    }
    updates = metric._update_count
    yield
    for name, state in states.items():
        setattr(metric, name, state)
    metric._update_count, metric._computed = updates, None
