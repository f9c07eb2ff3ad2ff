"""Under sharding, `weight.sum()` or `gradient.norm()` covers one rank's shard, and `float` reads it just as it is.

Where all ranks run the same code, such a result is completed at once. Elsewhere it is an error.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from lightning_tune_dp._lightning.effects import hooks
from lightning_tune_dp._lightning.internals.namespaces import namespace_of
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._upstream import Seam

_ROUND = "a hook that may read sharded tensors"
_WITH_A_PASS = (*hooks.STEPS, "optimizer_step", "backward")
_RANKS = {"global_rank", "local_rank", "is_global_zero", "get_rank", "rank_zero_only"}
_ON_SOME_RANKS = (
    "A sharded weight or gradient is added up where only some ranks may run, but each rank holds just a part of it. "
    "Compute the value on every rank, in a hook such as `on_before_optimizer_step` or `on_train_epoch_end`, and put "
    "only its use under `if trainer.is_global_zero`."
)


def attach(parts: Parts, stack: ExitStack) -> None:
    trainer = parts.trainer
    for owner, name, hook in hooks.of(trainer, (*hooks.after_the_set_up(namespace_of(trainer)), *hooks.STEPS)):
        code = parts.hooks.read_one(owner, hook)
        if code.calls_torch_collective:  # it may add the shards up by itself
            continue
        context: Callable[[], AbstractContextManager[Any]] = _Refusing
        knows_of_shards = not code.names.isdisjoint({"full_tensor", "to_local"})
        if name in _WITH_A_PASS:  # there the other ranks would wait in FSDP's collectives, and could not answer
            context = context if code.names & _RANKS else partial(_Completing, None, knows_of_shards)
        elif _is_run_by_all(name):
            context = partial(completed, parts.channel, knows_of_shards=knows_of_shards)
        stack.enter_context(Seam(owner, name).wrapped(partial(_run_in, context)))


def _is_run_by_all(name: str) -> bool:
    is_of_some = name.startswith(("write_on_", "on_exception")) or name.endswith("_dataloader") or "_batch_" in name
    return name.startswith("on_train_") or not is_of_some


def _run_in(context: Callable[[], Any], hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with context():
        return hook(*args, **kwargs)


@contextmanager
def completed(channel: Channel, *, knows_of_shards: bool) -> Iterator[None]:
    """The round at its end shows a rank that reads, as under `if is_global_zero`, that the others will not."""
    with _Completing(channel, knows_of_shards):
        yield
    channel.gather_present(False, _ROUND)


def _is_partial(value: Any) -> bool:
    return isinstance(value, DTensor) and any(each.is_partial() for each in value.placements)


class _Completing(torch.overrides.TorchFunctionMode):
    """A single number becomes a plain tensor, except for code that `knows_of_shards` and may call their methods."""

    def __init__(self, channel: Channel | None, knows_of_shards: bool) -> None:
        super().__init__()
        self._channel, self._knows_of_shards = channel, knows_of_shards

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        results = result if isinstance(result, list | tuple) else [result]
        if torch.compiler.is_compiling() or not (found := list(filter(_is_partial, results))):
            return result
        if self._channel and sum(self._channel.gather_present(True, _ROUND).values()) < found[0].device_mesh.size():
            raise RuntimeError(_ON_SOME_RANKS)
        return type(result)(list(map(self._whole, result))) if results is result else self._whole(result)

    def _whole(self, value: Any) -> Any:
        if not _is_partial(value):
            return value
        if value.ndim or self._knows_of_shards:
            return value.redistribute(placements=[Replicate() if at.is_partial() else at for at in value.placements])
        if (whole := value.full_tensor()).requires_grad:
            whole.register_hook(_refuse_to_train)
        return whole


def _refuse_to_train(gradient: torch.Tensor) -> None:
    """FSDP would neither average this gradient over the ranks, nor expect the way in which it is sharded."""
    raise RuntimeError(
        "The loss uses a sharded weight outside its layer's `forward`, as a penalty on `self.parameters()` does. Use "
        "the optimizer's `weight_decay`, or pass an `auto_wrap_policy` that leaves that layer out."
    )


class _Refusing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_partial(result := function(*args, **kwargs or {})):
            raise RuntimeError(_ON_SOME_RANKS)
        return result
