"""Under sharding, `weight.sum()` or `gradient.norm()` covers one rank's shard, and `float` reads it just as it is.

In a hook that all ranks run, such a result is completed at once. Elsewhere reading it is an error: in a step, a rank
that waited for the others could find them in one of FSDP's collectives.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from lightning_tune_dp._lightning.effects import hooks
from lightning_tune_dp._lightning.internals.namespaces import namespace_of
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.strategies.sharded_writes import Writes
from lightning_tune_dp._ranks.failures import errors
from lightning_tune_dp._ranks.internals import autograd_internals, torch_internals
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._upstream import Seam

_ROUND = "a hook that may read sharded tensors"
_READS = {"item", "__float__", "__int__", "__index__", "__bool__"}
_WITH_A_PASS = (*hooks.STEPS, "optimizer_step", "backward")
_FOR_A_PENALTY = (
    "For a penalty on the weights in the loss, use the optimizer's `weight_decay`, or pass an `auto_wrap_policy` that "
    "leaves that layer out."
)
_ON_SOME_RANKS = (
    "A sharded weight or gradient is added up where not every rank can take part, and each holds just a piece of it. "
    "Compute the value on every rank, in a hook such as `on_before_optimizer_step` or `on_train_epoch_end`, and put "
    f"only its use under `if trainer.is_global_zero`. {_FOR_A_PENALTY}"
)
_MIXED = (
    f"Outside its layer's `forward` a weight is sharded, and cannot be combined with other tensors. {_FOR_A_PENALTY}"
)


def attach(parts: Parts, writes: Writes, stack: ExitStack) -> None:
    trainer = parts.trainer
    stack.enter_context(_explaining())
    writes.watch_units(stack)
    for owner, name, hook in hooks.of(trainer, (*hooks.after_the_set_up(namespace_of(trainer)), *hooks.STEPS)):
        code = parts.hooks.read_one(owner, hook)
        context: Callable[[], AbstractContextManager[Any]] = partial(_refused, trainer.lightning_module, writes, name)
        if _is_run_by_all(name) and not code.calls_torch_collective:  # which may add the pieces up by itself
            knows_of_shards = not code.names.isdisjoint({"full_tensor", "to_local"})
            context = partial(completed, parts.channel, writes, knows_of_shards=knows_of_shards)
        stack.enter_context(Seam(owner, name).wrapped(partial(_run_in, context)))
    for layer in trainer.lightning_module.modules():
        if isinstance(layer, torch.nn.TransformerEncoder):
            stack.enter_context(Seam(layer, "forward").wrapped(partial(_run_in, partial(_with_its_fast_path, layer))))


def _with_its_fast_path(encoder: torch.nn.Module) -> AbstractContextManager[Any]:
    """An evaluation takes that only outside any mode, and only that gives zeros at the padded places."""
    return nullcontext() if encoder.training else torch_internals.outside_the_mode(_Refusing, _Completing)


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" in str(error):
            errors.append(error, _MIXED)
        raise


def _is_run_by_all(name: str) -> bool:
    is_of_some = name.startswith(("write_on_", "on_exception")) or name.endswith("_dataloader") or "_batch_" in name
    return name not in _WITH_A_PASS and (name.startswith("on_train_") or not is_of_some)


def _run_in(context: Callable[[], Any], hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with context():
        return hook(*args, **kwargs)


def _is_partial(value: Any) -> bool:
    return isinstance(value, DTensor) and any(each.is_partial() for each in value.placements)


def _is_a_read(function: Any, args: Any) -> bool:
    return bool(args) and _is_partial(args[0]) and getattr(function, "__name__", "") in _READS


@contextmanager
def completed(channel: Channel, writes: Writes, *, knows_of_shards: bool) -> Iterator[None]:
    """The round at its end shows a rank that reads, as under `if is_global_zero`, that the others will not."""
    with _Completing(channel, writes, knows_of_shards):
        yield
    channel.gather_present(False, _ROUND)


class _Completing(torch.overrides.TorchFunctionMode):
    """A single number becomes a plain tensor, except for code that `knows_of_shards` and may call their methods."""

    def __init__(self, channel: Channel, writes: Writes, knows_of_shards: bool) -> None:
        super().__init__()
        self._channel, self._writes, self._knows_of_shards = channel, writes, knows_of_shards

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_a_read(function, args):  # of what a step has left
            args = self._complete(args)
        result = self._writes.call(function, args, kwargs or {})
        return self._complete(result) if isinstance(result, list | tuple) else self._complete([result])[0]

    def _complete(self, values: Any) -> Any:
        if torch.compiler.is_compiling() or not (found := list(filter(_is_partial, values))):
            return values
        if sum(self._channel.gather_present(True, _ROUND).values()) < found[0].device_mesh.size():
            raise RuntimeError(_ON_SOME_RANKS)
        return type(values)([self._whole(each) if _is_partial(each) else each for each in values])

    def _whole(self, value: DTensor) -> torch.Tensor:
        if value.ndim or self._knows_of_shards:
            return value.redistribute(placements=[Replicate() if at.is_partial() else at for at in value.placements])
        return value.full_tensor()


@contextmanager
def _refused(model: torch.nn.Module, writes: Writes, hook: str) -> Iterator[None]:
    is_a_step = hook in hooks.STEPS
    with (
        _Refusing(writes.call_in_a_step if is_a_step else writes.call),
        writes.refusing_other_parameters() if is_a_step else nullcontext(),
        Seam(model, "log").wrapped(_log),
    ):
        yield


def _log(log: Callable[..., None], name: str, value: Any, *args: Any, **options: Any) -> None:
    if _is_partial(value):
        raise RuntimeError(_ON_SOME_RANKS)
    log(name, value, *args, **options)


class _Refusing(torch.overrides.TorchFunctionMode):
    def __init__(self, call: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_a_read(function, args):
            raise RuntimeError(_ON_SOME_RANKS)
        return self._call(function, args, kwargs or {})


class RefusingInBackward(autograd_internals.TorchDispatchMode):
    """For hooks on gradients. A backward pass runs outside any mode of the other kind."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if autograd_internals.name_of(operation) == "aten::_local_scalar_dense" and _is_partial(args[0]):
            raise RuntimeError(_ON_SOME_RANKS)
        return operation(*args, **kwargs or {})
