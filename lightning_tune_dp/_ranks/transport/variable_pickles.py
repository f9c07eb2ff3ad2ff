"""The pickle of one variable of a module, which travels beside the main pickle of a call."""

import copyreg
import io
import pickle
import sys
from collections.abc import Container, Mapping, Sequence
from functools import WRAPPER_ASSIGNMENTS
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from lightning_tune_dp._ranks.process.ownership import is_users
from lightning_tune_dp._ranks.transport import scripted
from lightning_tune_dp._ranks.transport.faithful import Faithful, is_importable, names_a_card
from lightning_tune_dp._ranks.transport.own_modules import SCRIPT, VariablePath, is_the_scripts

_TIE, _PART = "tie", "part"
_ATOMS = frozenset({int, float, str, bool, type(None)})


class Pickler(Faithful, cloudpickle.Pickler):  # type: ignore[misc]
    shares_modules = True

    def __init__(self, value: Any, module: str, sent: Container[int], sentinels: Mapping[int, VariablePath]) -> None:
        """Raises for what cannot be pickled."""
        self.ties: list[Any] = []
        """These have to go in the main pickle: what that holds anyway, and what only that can carry."""
        self.parts: list[Any] = []
        """The bytes of the pickle, and then its arrays and tensors themselves, so that those are not copied."""
        self.objects: dict[int, Any] = {}
        self.value, self._sent, self._sentinels = value, sent, sentinels
        self._module, self._globals = module, {} if module == SCRIPT else vars(sys.modules[module])
        super().__init__(file := io.BytesIO(), protocol=5)
        self.dump(value)
        self.parts.insert(0, np.frombuffer(file.getvalue(), np.uint8))

    def persistent_id(self, obj: Any) -> Any:
        if (kind := type(obj)) in _ATOMS:
            return None
        if kind is object and obj is not self.value and id(obj) in self._sentinels:
            return tuple(self._sentinels[id(obj)])
        if obj is self._globals:
            return self._module, "__dict__"
        if kind is ModuleType and obj is self.value:
            return obj.__name__, ""
        if self._is_tied(obj, kind):
            self.ties.append(obj)
            return _TIE
        if _is_plain_data(obj, kind):
            self.parts.append(obj)
            return _PART
        self.objects[id(obj)] = obj
        return None

    def _is_tied(self, obj: Any, kind: type) -> bool:
        torch = sys.modules.get("torch")
        if id(obj) in self._sent and (_can_change(kind) or is_the_scripts(obj)):  # as after `self.config = CONFIG`
            return True
        if torch and issubclass(kind, torch.Tensor):  # the main pickle takes it to the receiver's own card
            return obj.is_cuda and not _is_plain_data(obj, kind)
        if names_a_card(obj):
            return True
        if is_the_scripts(obj):  # code in two pickles would have two copies of the script's variables
            cloudpickle.dumps(obj, buffer_callback=lambda buffer: False)  # it must not fail the main pickle
            return True
        return False

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if isinstance(end := getattr(kind, "__del__", None), FunctionType) and is_users(end):
            raise pickle.PicklingError("the end of a copy would clean up what the original still needs")
        if scripted.is_a_module(obj):
            raise pickle.PicklingError("each call would have to save all of it, only to compare it")
        if kind is FunctionType and obj.__globals__ is self._globals and not is_importable(obj):
            make, (code, _, *arguments), *rest = super().reducer_override(_without_globals(obj))
            return make, (code, self._globals, *arguments), *rest  # a lambda shares its module's variables there too
        forwards = hasattr(kind, "__getattr__") and not (
            hasattr(kind, "__setstate__") or issubclass(kind, type | ModuleType)
        )
        if forwards and len(parts := _reduction_of(obj)) == 5 and type(parts[2]) is dict:
            return *parts, _set_attributes  # pickle would ask the empty object for `__setstate__`, and it would recurse
        return super().reducer_override(obj)


def loads(parts: Sequence[Any], ties: Sequence[Any]) -> Any:
    waiting = {_PART: iter(parts[1:]), _TIE: iter(ties)}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            if key in waiting:
                return next(waiting[key])
            module = import_module((path := VariablePath(*key)).module)
            return getattr(path.owner(), path.name) if path.name else module

    return Unpickler(io.BytesIO(parts[0])).load()


def _without_globals(function: FunctionType) -> FunctionType:
    twin = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    for name in (*WRAPPER_ASSIGNMENTS, "__kwdefaults__", "__dict__"):
        setattr(twin, name, getattr(function, name))
    return twin


def _is_plain_data(obj: Any, kind: type) -> bool:
    """An array or a tensor whose pickle cannot fail, and whose digest tells all about it."""
    if (torch := sys.modules.get("torch")) and kind in (torch.Tensor, torch.nn.Parameter):
        is_dense = obj.layout == torch.strided and not (obj.is_nested or obj.is_quantized or obj.is_meta)
        return is_dense and _ATOMS.issuperset(map(type, vars(obj).values()))
    return kind in (np.ndarray, np.memmap) and not obj.dtype.hasobject


def _reduction_of(obj: Any) -> Any:
    try:
        return obj.__reduce_ex__(5)
    except KeyError:  # Python 3.10 asks the object for `__getstate__`, and a config takes that for a key
        entries = iter(dict.items(obj)) if issubclass(type(obj), dict) else None
        return copyreg.__newobj__, (type(obj),), vars(obj), None, entries  # type: ignore[attr-defined]


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)


def _can_change(kind: type) -> bool:
    is_named = issubclass(kind, type | ModuleType | FunctionType)
    return issubclass(kind, list | dict | set | np.ndarray) or (kind.__dictoffset__ != 0 and not is_named)
