"""Pickling for objects that go from one rank to another.

Beyond cloudpickle: a storage is written once however many views it has, and what was on the sender's card lands on the
receiver's.
"""

import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch.nn.utils import parametrize

from lightning_tune_dp._ranks.internals import torch_internals, transformers_internals
from lightning_tune_dp._ranks.transport.digests import memory_behind
from lightning_tune_dp._ranks.transport.faithful import Faithful, is_importable, names_a_card


@dataclass(frozen=True)
class Receiver:
    device: torch.device
    classes: Sequence[type] = ()
    """The classes that came by value with the call. Messages refer to these by number, since cloudpickle would
    overwrite the methods of the caller's own class with the copies that came back."""


_receiver: ContextVar[Receiver] = ContextVar("receiver")


class Pickler(Faithful, cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        file: Any,
        known_classes: Sequence[type] = (),
        buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None,
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._known_classes = known_classes
        self.classes_by_value: list[type] = []

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is CodeType:  # cloudpickle would drop its file's name, and tracebacks would show "<dynamic-code>"
            return marshal.loads, (marshal.dumps(obj),)
        if kind is torch.TypedStorage:
            return _retyped, (torch_internals.untyped(obj), obj.dtype)
        if kind is torch.UntypedStorage and obj.device.type in ("cpu", "cuda"):
            content = memory_behind(torch.empty(0, dtype=torch.uint8, device=obj.device).set_(obj).cpu())
            return storage_of, (pickle.PickleBuffer(content), torch.serialization.location_tag(obj).startswith("cuda"))
        if names_a_card(obj):
            return _own_device, ()
        if kind in (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer):  # torch would drop the last two
            return kind, (obj.requires_grad, obj.device, obj.dtype)
        if kind is FunctionType and not is_importable(obj) and (made := torch_internals.compiled_from(obj)):
            return _apply, made
        elif kind.__name__ == "OptimizeContext" and kind.__module__.startswith("torch."):
            return torch_internals.reduce_compiler(obj)
        elif is_a_trial(obj):  # a live copy would write to the study
            return sys.modules["optuna"].trial.FixedTrial, (obj.params, obj.number)
        elif isinstance(obj, ModuleType) and kind is not ModuleType and sys.modules.get(obj.__name__) is obj:
            return importlib.import_module, (obj.__name__,)  # such as torch.backends.cudnn, which cloudpickle refuses
        elif issubclass(kind, torch.nn.Module) and (reduction := _reduce_module(obj)):
            return reduction
        elif issubclass(kind, type):
            return self._reduce_class(obj)
        return super().reducer_override(obj)

    def _reduce_class(self, cls: type) -> Any:
        for number, known in enumerate(self._known_classes):
            if known is cls:
                return _known_class, (number,)
        reduction = super().reducer_override(cls)
        if reduction is not NotImplemented:
            self.classes_by_value.append(cls)
        return reduction


def is_a_trial(obj: Any) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get("optuna"), "Trial", ()))


def _apply(decorator: Callable[[Any], Any], function: Any) -> Any:
    return decorator(function)


def _reduce_module(module: torch.nn.Module) -> Any:
    """torch refuses to pickle a parametrized module, and drops what `compile()` has done to one."""
    compiled = torch_internals.compiled_call_of(module)
    made = compiled and torch_internals.compiled_from(compiled)
    if parametrize.is_parametrized(module):
        state = {name: value for name, value in vars(module).items() if compiled is None or value is not compiled}
    elif made or transformers_internals.is_a_model(module):
        state = module.__getstate__()
    else:
        return None
    return object.__new__, (type(module),), (state, made and made[0]), None, None, _set_module_state


def _set_module_state(module: torch.nn.Module, packed: tuple[Any, Any]) -> None:
    state, decorator = packed
    module.__setstate__(state)
    if transformers_internals.is_a_model(module):
        transformers_internals.register(module)
    if decorator:
        torch_internals.compile_call(module, decorator)


class _CompactPickler(Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """A slice of a dataset would take all of the dataset along."""
        is_plain = type(obj) is torch.Tensor and obj.layout == torch.strided and not obj.is_nested
        if is_plain and obj.untyped_storage().nbytes() > 2 * obj.nbytes:
            return obj.detach().clone().__reduce_ex__(5)
        return super().reducer_override(obj)


def dumps(
    value: Any,
    known_classes: Sequence[type] = (),
    buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None,
    *,
    compact: bool = False,
) -> bytes:
    file = io.BytesIO()
    (_CompactPickler if compact else Pickler)(file, known_classes, buffer_callback).dump(value)
    return file.getvalue()


def loads(data: Any, receiver: Receiver, buffers: Iterable[Any] = ()) -> Any:
    token = _receiver.set(receiver)
    try:
        return pickle.loads(data, buffers=buffers)
    finally:
        _receiver.reset(token)


def _own_device() -> torch.device:
    return _receiver.get().device


def _known_class(number: int) -> type:
    return _receiver.get().classes[number]


def storage_of(content: Any, was_on_gpu: bool) -> torch.TypedStorage:
    """Typed, as the result of unpickling any storage is: torch's functions that rebuild tensors count on it."""
    tensor = torch.frombuffer(content, dtype=torch.uint8) if len(content) else torch.empty(0, dtype=torch.uint8)
    if was_on_gpu and _own_device().type == "cuda":
        tensor = tensor.to(_own_device())
    elif isinstance(content, bytearray):
        tensor = tensor.clone()  # aligned and resizable, as if it had been made here
    return torch_internals.typed(tensor.untyped_storage(), torch.uint8)


def _retyped(storage: torch.TypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch_internals.typed(torch_internals.untyped(storage), dtype)
