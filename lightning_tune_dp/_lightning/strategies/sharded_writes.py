"""What the user's code does to a sharded model's weights must reach the shards, as it would reach whole weights.

In a unit's `forward`, and throughout a step for those of no unit, a weight is a whole copy that FSDP throws away.
"""

import inspect
import traceback
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.strategies import sharding
from lightning_tune_dp._ranks.internals.autograd_internals import base_of
from lightning_tune_dp._ranks.transport.shards import sharded_like

_DATA = inspect.getattr_static(torch.Tensor, "data")
_BACKWARD_PASSES = (torch.Tensor.backward, torch.autograd.backward)
_OPERATORS = {f"__{name}__" for name in ("iadd", "isub", "imul", "idiv", "itruediv", "ipow", "setitem")}
_DRAWS = {"rand_like", "randn_like", "randint_like", "uniform_", "normal_", "kaiming_uniform_", "bernoulli_"}
_TO_A_HOOK = "Do that in a hook such as `on_train_batch_end`, or use `TuneDDPStrategy`."


class _Slot(NamedTuple):
    name: str
    layer: nn.Module
    attribute: str
    shard: DTensor

    def held(self) -> Any:
        """The shard, or a whole copy."""
        return getattr(self.layer, self.attribute)


class Writes:
    """For one call on one rank, once the model is sharded."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._model = parts, parts.trainer.lightning_module
        self._slots = [
            _Slot(".".join(filter(None, ("model", path, name))), layer, name, value)
            for path, layer in self._model.named_modules()
            for name, value in layer.named_parameters(recurse=False)
            if isinstance(value, DTensor)
        ]
        self._by_shard = {id(slot.shard): slot for slot in self._slots}
        self._aliases = WeakIdKeyDictionary()
        """Such as `weight.data`, each with its weight."""
        self._gathered_views = WeakIdKeyDictionary()
        """Copies of some rows of a weight or a gradient, where one device would have a view."""
        self._evaluated: dict[str, tuple[int, Any]] = {}
        """For each weight that an evaluation has written to: which evaluation that was."""

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Of torch, in a hook."""
        target = _target(args, kwargs)
        if _writes(function) and isinstance(target, DTensor) and target in self._gathered_views:
            raise RuntimeError(
                "A part of a sharded weight or gradient is written to, as in `weight.data[0].zero_()`, but taking that "
                "part has made a copy. Use a mask on all of it, or `TuneDDPStrategy`."
            )
        result = self._carry_out(function, args, kwargs)
        if isinstance(target, DTensor) and isinstance(result, DTensor) and self._is_a_gathered_view(result, target):
            self._gathered_views[result] = None
        weight = self._weight_behind(target)
        is_another = isinstance(result, torch.Tensor) and not isinstance(result, nn.Parameter)
        if weight is not None and is_another and _share_memory(result, weight):
            self._aliases[result] = weight
        return result

    def _is_a_gathered_view(self, part: DTensor, whole: DTensor) -> bool:
        if whole in self._gathered_views:
            return _share_memory(part, whole)
        if base_of(part) is None or _share_memory(part, whole):
            return False
        own = (each for slot in self._slots for each in (slot.shard, slot.shard.grad) if each is not None)
        return any(_share_memory(whole, each) for each in own)

    def _part_from_aliases(self, weight: torch.Tensor, new: torch.Tensor) -> None:
        """An assignment to `.data` is carried out as a write. What `backup = weight.data` has kept must not change."""
        if _share_memory(new, weight):  # as after `weight.data -= step`
            return
        for alias in [each for each, of in self._aliases.items() if of is weight and not each.requires_grad]:
            with torch.no_grad():
                local: Any = alias.to_local() if isinstance(alias, DTensor) else alias
                local.set_(local.clone())
            del self._aliases[alias]

    def _carry_out(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function == _DATA.__set__ and isinstance(args[0], DTensor):  # which would leave the shard as it is
            self._part_from_aliases(*args)
            args[0].data.copy_(sharded_like(args[1], args[0]) if type(args[1]) is not DTensor else args[1])
            return None
        if getattr(function, "__name__", "") in _DRAWS and isinstance(target := _target(args, kwargs), DTensor):
            return _drawn_whole(
                function, target, args[1:], {key: each for key, each in kwargs.items() if key != "tensor"}
            )
        return function(*args, **kwargs)

    def call_in_a_step(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("create_graph"):
            raise RuntimeError(
                "`TuneFSDPStrategy` cannot take the gradient of a gradient, as `create_graph=True` asks for, since a "
                "unit frees its weights after the first backward pass. Use `TuneDDPStrategy`."
            )
        target = _target(args, kwargs)
        targets = target if isinstance(target, list | tuple) else [target]
        weights = [weight for weight in map(self._weight_behind, targets) if weight is not None]
        if weights and (_writes(function) or "out" in kwargs):
            return self._write(weights, function, args, kwargs)
        result = self.call(function, args, kwargs)
        if function in _BACKWARD_PASSES and not self._model.automatic_optimization:
            self.settle_gradients()
            sharding.reshard(self._model)  # or the copies would outlast the optimizer's step
        return result

    def refusing_other_parameters(self) -> RemovableHandle:
        def refuse(layer: nn.Module, attribute: str, _: object) -> None:
            callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
            caller = next(each for each in callers if not each.startswith(("torch.nn.", __name__)))
            for slot in () if caller.startswith("torch.distributed.") else self._slots:
                if (slot.layer, slot.attribute) == (layer, attribute):
                    raise RuntimeError(
                        f"A step replaces the sharded parameter `{slot.name}`. Write into it, as with "
                        "`weight.data.copy_(value)`, or use `TuneDDPStrategy`."
                    )

        return nn.modules.module.register_module_parameter_registration_hook(refuse)

    def watch_units(self, stack: ExitStack) -> None:
        """A unit would compute with its own weights, whatever `torch.func.functional_call` has put in their place."""

        def check(slots: list[_Slot], *_: object) -> None:
            if name := next((slot.name for slot in slots if not isinstance(slot.held(), nn.Parameter)), None):
                raise RuntimeError(f"A sharded layer is called with another tensor as `{name}`. Use `TuneDDPStrategy`.")

        for unit in (each for each in list(self._model.modules())[1:] if isinstance(each, FSDPModule)):
            layers = set(unit.modules())
            own = partial(check, [slot for slot in self._slots if slot.layer in layers])
            stack.enter_context(unit.register_forward_pre_hook(own, prepend=True))

    def _weight_behind(self, value: Any) -> Any:
        is_a_tensor = isinstance(value, torch.Tensor)
        return value if isinstance(value, nn.Parameter) else self._aliases.get(value) if is_a_tensor else None

    def _slot_of(self, weight: torch.Tensor) -> _Slot | None:
        return self._by_shard.get(id(weight)) or next((slot for slot in self._slots if slot.held() is weight), None)

    def _write(self, weights: list[torch.Tensor], function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        written = [(slot, weight) for weight in weights if (slot := self._slot_of(weight))]
        if written and (held_back := self._parts.writes_held_back) is not None:
            held_back.append(written[0][0].name)
            return _target(args, kwargs)
        evaluated = [] if self._parts.trainer.training else [slot for slot, _ in written]
        before = [slot.shard.to_local().detach().clone() for slot in evaluated]
        if written and function == _DATA.__set__ and not isinstance(args[0], DTensor):  # FSDP needs the copy's memory
            self._part_from_aliases(*args)
            function, args = torch.Tensor.copy_, (args[0].data, args[1].detach())
        result = self.call(function, args, kwargs)
        for slot, whole in ((slot, weight) for slot, weight in written if weight is not slot.shard):
            if whole.dtype != slot.shard.dtype:
                raise RuntimeError(f"A step changes `{slot.name}`, which `mp_policy` has rounded. {_TO_A_HOOK}")
            slot.shard.data.copy_(sharded_like(whole.detach(), slot.shard))
        if written and (device := self._parts.call.device).type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # within a step, FSDP's gathering does not wait for it
        for slot, earlier in zip(evaluated, before, strict=True):
            self._check_that_it_settles(slot.name, earlier, slot.shard.to_local().detach())
        return result

    def _check_that_it_settles(self, name: str, before: torch.Tensor, after: torch.Tensor) -> None:
        """As a mask or a limit does. The ranks take an evaluation's batches in turn, so no other change is right."""
        evaluation = self._parts.trainer.global_step, self._parts.trainer.state.stage
        if self._evaluated.get(name) == evaluation and not torch.allclose(before, after):
            raise RuntimeError(f"The evaluation steps keep changing the sharded weight `{name}`. {_TO_A_HOOK}")
        self._evaluated[name] = evaluation

    def settle_gradients(self) -> None:
        """Of a manual step. FSDP averages only those of a pass that goes through a unit."""
        for slot in self._slots:
            if (now := slot.held()) is not (shard := slot.shard) and now.grad is not None:
                part = DTensor.from_local(now.grad.to(shard.dtype), shard.device_mesh, [Partial()])
                own, now.grad = part.redistribute(placements=shard.placements) / shard.device_mesh.size(), None
                own = own.to(shard.device)
                shard.grad = own if shard.grad is None else shard.grad + own


def _target(args: Any, kwargs: dict[str, Any]) -> Any:
    return kwargs["out"] if kwargs.get("out") is not None else args[0] if args else kwargs.get("tensor")


def _share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    with suppress(RuntimeError):  # it is sparse, or within `vmap`
        local = (each.to_local() if isinstance(each, DTensor) else each for each in (one, other))
        return len({each.untyped_storage().data_ptr() for each in local}) == 1
    return False


def _writes(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return is_in_place or name in _OPERATORS or function == _DATA.__set__


def _drawn_whole(function: Any, target: DTensor, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """Each rank would draw the same numbers for its own shard, or other numbers than one device."""
    whole = function(torch.empty(target.shape, dtype=target.dtype, device=target.device), *args, **kwargs)
    drawn: torch.Tensor = sharded_like(whole, target)
    if not function.__name__.endswith("_"):
        return drawn
    target.data.copy_(drawn)
    return target
