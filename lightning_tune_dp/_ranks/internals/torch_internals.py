"""Every private name of torch that the package uses."""

import functools
import gc
import importlib
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from types import FunctionType
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import _pytree
from torch.utils.data import DataLoader

from lightning_tune_dp._upstream import Seam, replaced

_COMPILER_OPTIONS = ("compiler_config", "dynamic", "error_on_graph_break", "export", "fullgraph")
BUFFERS = "_buffers"
TABLES = ("_parameters", BUFFERS, "_modules")
"""The dicts behind a layer's attributes."""
CACHES_OF_AN_RNN = {"_flat_weights", "_flat_weight_refs"}
FILE_THAT_COMPILES = os.path.join(torch.__path__[0], "_dynamo", "convert_frame.py")
tree_map = _pytree.tree_map
_IGNORED = "_ddp_params_and_buffers_to_ignore"


@contextmanager
def flattened_only_once(layers: Iterable[torch.nn.Module], *, are_sharded: bool) -> Iterator[None]:
    """On a card `flatten_parameters` moves an RNN's weights to a new buffer each time, which looks like a write.

    Many models call it in `forward`, and so does torch when a divided call has put aliases in the weights' place.
    FSDP would go on gathering into the old buffers, and the RNN would keep its first weights.
    """

    def unless_flat(layer: Any, flatten: Callable[[], None]) -> None:
        are_plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in layer._flat_weights)
        buffers = {each.untyped_storage().data_ptr() for each in layer._flat_weights} if are_plain else ()
        if not are_sharded and len(buffers) != 1:
            flatten()

    with ExitStack() as stack:
        for layer in (each for each in layers if isinstance(each, torch.nn.RNNBase)):
            stack.enter_context(Seam(layer, "flatten_parameters").wrapped(functools.partial(unless_flat, layer)))
        yield


def abort_process_groups() -> None:
    """Free threads that are blocked in NCCL, and forget the groups. It does not free those blocked in gloo."""
    torch.distributed.distributed_c10d._abort_process_group(torch.distributed.group.WORLD)


def destroy_process_groups() -> None:
    """In torch 2.6 a group joins gloo's threads while it holds the GIL, which they need to free their last tensors.

    A backend's own destructor releases the GIL, so the backends are made to go last.
    """
    backends = [group._get_backend(device) for group in live_groups() for device in group._device_types]
    torch.distributed.destroy_process_group()
    backends.clear()


def live_groups() -> weakref.WeakSet[torch.distributed.ProcessGroup]:
    return weakref.WeakSet(torch.distributed.distributed_c10d._world.pg_map)


def free_from_meshes(destroyed: weakref.WeakSet[torch.distributed.ProcessGroup]) -> None:
    """A mesh keeps its groups, with their ports and threads, and DTensor's caches keep meshes for good.

    Each copy of a DTensor has its own mesh, and only the garbage collector knows them all.
    """
    if not destroyed:
        return
    meshes = [each for each in gc.get_referrers(DeviceMesh) if type(each) is DeviceMesh]
    meshes = [each for each in meshes if getattr(each, "_pg_registry", None)]  # since torch 2.11
    for mesh in meshes:
        mesh._pg_registry.clear()
    if destroyed and (meshes or torch.__version__ < "2.11"):
        gc.collect()  # FSDP's cycles hold them too


def import_what_binds_the_default_group() -> None:
    """This module has `group.WORLD` as a default argument. Imported in a call, it would keep that group."""
    importlib.import_module("torch.distributed.nn.functional")


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def is_batch_norm(module: object) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, _IGNORED, ()))


@contextmanager
def hidden_from_ddp(module: torch.nn.Module, names: set[str]) -> Iterator[None]:
    """DDP reads this list when it is built. It also looks for a SyncBatchNorm, only to refuse one on the CPU."""
    layers = [each for each in module.modules() if not isinstance(each, torch.nn.SyncBatchNorm)]
    is_on_the_cpu = all(each.is_cpu for each in module.parameters())
    before = vars(module).get(_IGNORED)
    at_the_top = {f".{name}" for name in names - ignored_by_ddp(module) if "." not in name}  # as its reducer names them
    vars(module)[_IGNORED] = sorted(ignored_by_ddp(module) | names | at_the_top)
    try:
        with replaced(module, "modules", lambda: iter(layers)) if is_on_the_cpu else nullcontext():
            yield
    finally:
        del vars(module)[_IGNORED]
        if before is not None:
            vars(module)[_IGNORED] = before


def compiling_for(wrapper: torch.nn.parallel.DistributedDataParallel) -> AbstractContextManager[None]:
    """Inside, `torch.compile` cuts its graphs at DDP's buckets, so that gradients travel while others are computed."""
    return wrapper._inside_ddp_forward()


def release_group(wrapper: torch.nn.parallel.DistributedDataParallel) -> None:
    """Take DDP's hooks off the parameters and let go of the group, though a traceback may still hold the wrapper."""
    wrapper._remove_autograd_hooks()
    for name in ("reducer", "logger", "process_group"):
        vars(wrapper).pop(name, None)


def compiled_from(function: Any) -> tuple[Callable[[Any], Any], Any] | None:
    """For what `torch.compile` or `torch.compiler.disable` has made: the decorator with its options, and its input."""
    original = vars(function).get("_torchdynamo_orig_callable")
    if original is None and vars(function).get("_torchdynamo_disable"):  # torch 2.6 marks the function's code
        plain = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
        plain.__kwdefaults__ = function.__kwdefaults__
        return functools.partial(torch.compiler.disable, recursive=False), plain
    if original is None or not function.__globals__.get("__name__", "").startswith("torch._dynamo"):
        return None  # `functools.wraps` copies the mark to other wrappers
    closure = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if "self" not in closure:
        return functools.partial(torch.compiler.disable, recursive=False), original
    context = closure["self"].cell_contents
    if type(context).__name__ == "DisableContext":
        return torch.compiler.disable, original
    return context, original


def forward_hooks_in(model: torch.nn.Module) -> list[Any]:
    return [
        hook for each in model.modules() for hook in (*each._forward_pre_hooks.values(), *each._forward_hooks.values())
    ]


def reduce_compiler(context: Any) -> Any:
    """For the decorator behind `torch.compile`. Its own pickle sets options such as `dynamic` too late to count."""
    kind, arguments, _ = context.__reduce__()
    names = [name for name in _COMPILER_OPTIONS if name in inspect.signature(kind).parameters]
    return functools.partial(
        kind, **{name: getattr(context, name, vars(context).get(f"_{name}")) for name in names}
    ), arguments


@contextmanager
def without_gradient_hooks(parameters: list[torch.Tensor]) -> Iterator[None]:
    """Those of `register_hook`, which would be called with None."""
    kept = [(each._backward_hooks, dict(each._backward_hooks)) for each in parameters if each._backward_hooks]
    for hooks, _ in kept:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, content in kept:
            hooks.update(content)


def gradient_hooks_of(parameter: torch.Tensor) -> dict[str, Any]:
    """The tables of `register_hook` and `register_post_accumulate_grad_hook`, to which their handles refer."""
    tables = {name: getattr(parameter, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    return {name: table for name, table in tables.items() if table}


def give_gradient_hooks(parameter: torch.Tensor, tables: dict[str, Any]) -> None:
    is_trained = parameter.requires_grad
    parameter.requires_grad_()
    for name, table in tables.items():
        setattr(parameter, name, table)
    parameter.requires_grad_(is_trained)


def attributes_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Its pickle has only three. What a scheduler has put in the place of `step` serves only for a warning."""
    return {name: value for name, value in vars(optimizer).items() if not hasattr(value, "_wrapped_by_lr_sched")}


def compiled_call_of(module: torch.nn.Module) -> Any:
    """What `module.compile()` has made. A pickle leaves it out."""
    return module._compiled_call_impl


def compile_call(module: torch.nn.Module, decorator: Callable[[Any], Any]) -> None:
    module._compiled_call_impl = decorator(module._call_impl)


def nccl_backend() -> Any:
    return torch.distributed.distributed_c10d._get_default_group()._get_backend(torch.device("cuda"))


def set_timeout(backend: Any, timeout: timedelta) -> None:
    backend._set_default_timeout(timeout)


def collectives_of(backend: Any) -> int:
    """How many it has been given, finished or not. Any thread may ask."""
    return int(backend._get_sequence_number_for_group())


def copy_of_loader(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """Unlike calling the constructor again, this works for any subclass."""
    clone = object.__new__(type(loader))
    vars(clone).update(vars(loader), _iterator=None, **attributes)
    return clone


def show_to_worker(dataset: Any) -> None:
    """Inside a loader's worker: make this the dataset of `get_worker_info()`."""
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)


def workers_of(loader: Any) -> object | None:
    return loader._iterator if isinstance(loader, DataLoader) else None


def has_live_workers(loader: DataLoader[Any]) -> bool:
    return loader._iterator is not None


def stop_workers(loader: Any) -> None:
    """End a loader's persistent workers."""
    if isinstance(loader, DataLoader) and loader._iterator is not None:
        if hasattr(loader._iterator, "_shutdown_workers"):
            loader._iterator._shutdown_workers()
            for worker in loader._iterator._workers:  # type: ignore[attr-defined]
                worker.kill()  # one that is stopped outlasts torch's SIGTERM
        loader._iterator = None


def is_a_hook_of_fsdp(hook: Any) -> bool:
    return str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith("torch.distributed.fsdp")


def strip_fsdp(module: torch.nn.Module) -> None:
    """Undo what `fully_shard` did to one module, apart from its parameters. torch offers no way back."""
    from torch.distributed import _composable_state, fsdp
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY

    for name, hooks in vars(module).items():
        if name.endswith("_hooks") and isinstance(hooks, dict):
            for key, hook in list(hooks.items()):
                if is_a_hook_of_fsdp(hook):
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


def shared_by_all_layers() -> list[Any]:
    """While they are in use: the cache of `parametrize.cached()`, and the hooks for every module."""
    parametrize, module = torch.nn.utils.parametrize, torch.nn.modules.module
    hooks = [*module._global_forward_pre_hooks.values(), *module._global_forward_hooks.values()]
    return [parametrize._cache, *hooks] if parametrize._cache_enabled else hooks


def note_last_rates(scheduler: Any) -> None:
    """For `get_last_lr`, after the optimizer's rates were set by hand."""
    if hasattr(scheduler, "_last_lr"):
        scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]


def scripted_attributes(module: Any) -> dict[str, Any]:
    """TorchScript keeps them in C++."""
    kind = getattr(module, "_concrete_type", None)
    return {name: getattr(module, name, None) for name in (kind.get_attributes() if kind else ())}


def renew_lists_of_weights(scripted: Any) -> None:
    """An RNN computes with a list of them, which only its Python code keeps up to date."""
    for layer in scripted.modules():
        if hasattr(layer, "_flat_weights_names"):
            layer._flat_weights = [getattr(layer, name) for name in layer._flat_weights_names]


def switches_of(parameter: torch.Tensor) -> dict[str, Any]:
    """The attributes by which a parameter is frozen, or its gradient masked, and any that it has been given."""
    return {"requires_grad": parameter.requires_grad, "_backward_hooks": parameter._backward_hooks, **vars(parameter)}


def at_end_of_backward(action: Callable[[], None]) -> None:
    """From a hook inside a backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def collectives_so_far() -> int:
    group = torch.distributed.distributed_c10d._get_default_group()
    return sum(collectives_of(group._get_backend(device)) for device in group._device_types)


def outside_the_mode(*kinds: type) -> AbstractContextManager[Any]:
    """If the innermost `TorchFunctionMode` is of one of them."""
    overrides: Any = torch.overrides
    is_one = isinstance(overrides._get_current_function_mode(), kinds)
    return overrides._pop_mode_temporarily() if is_one else nullcontext()
