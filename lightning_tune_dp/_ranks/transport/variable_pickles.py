"""The pickle of one variable of a module, which travels beside the main pickle of a call."""

import copyreg
import io
import math
import pickle
import sys
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from lightning_tune_dp._ranks.process.ownership import is_users
from lightning_tune_dp._ranks.transport.own_modules import VariablePath, is_the_scripts


@dataclass(frozen=True)
class Limit:
    size: float = math.inf
    objects: float = math.inf


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Its `ties` have to go in the main pickle: what that holds anyway, and what only that can carry."""

    def __init__(self, limit: Limit, sent: Container[int], sentinels: Mapping[int, VariablePath]) -> None:
        self.ties: list[Any] = []
        self._limit, self._sent, self._sentinels, self._count = limit, sent, sentinels, 0
        self._file = _LimitedFile(limit.size)
        super().__init__(self._file, protocol=5)

    def of(self, value: Any) -> bytes:
        """Raises for what is too large or cannot be pickled."""
        self._value = value
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, obj: Any) -> Any:
        self._count += 1
        if self._count > self._limit.objects:
            raise OverflowError
        if (kind := type(obj)) in (int, float, str):
            return None
        if kind is object and obj is not self._value and id(obj) in self._sentinels:
            return tuple(self._sentinels[id(obj)])
        if self._is_tied(obj, kind):
            self.ties.append(obj)
            return len(self.ties) - 1
        return None

    def _is_tied(self, obj: Any, kind: type) -> bool:
        torch = sys.modules.get("torch")
        if id(obj) in self._sent and (_can_change(kind) or is_the_scripts(obj)):  # as after `self.config = CONFIG`
            return True
        if issubclass(kind, np.ndarray):
            self._file.check_room_for(obj.nbytes)
        elif torch and issubclass(kind, torch.Tensor) and obj.layout == torch.strided:
            self._file.check_room_for(obj.untyped_storage().nbytes())
            return bool(obj.is_cuda)  # the main pickle takes it to the receiver's own card
        elif torch and kind is torch.device:
            return obj.type == "cuda" and obj.index is not None
        elif is_the_scripts(obj):  # code in two pickles would have two copies of the script's variables
            cloudpickle.Pickler(_LimitedFile(self._limit.size)).dump(obj)
            return True
        return False

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if isinstance(end := getattr(kind, "__del__", None), FunctionType) and is_users(end):
            raise pickle.PicklingError("the end of a copy would clean up what the original still needs")
        forwards = hasattr(kind, "__getattr__") and not (
            hasattr(kind, "__setstate__") or issubclass(kind, type | ModuleType)
        )
        if forwards and len(parts := _reduction_of(obj)) == 5 and type(parts[2]) is dict:
            return *parts, _set_attributes  # pickle would ask the empty object for `__setstate__`, and it would recurse
        return super().reducer_override(obj)


def loads(pickled: bytes, ties: Sequence[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            if isinstance(key, int):
                return ties[key]
            import_module((path := VariablePath(*key)).module)
            return getattr(path.owner(), path.name)

    return Unpickler(io.BytesIO(pickled)).load()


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


class _LimitedFile(io.BytesIO):
    def __init__(self, most_bytes: float) -> None:
        super().__init__()
        self._most_bytes = most_bytes

    def check_room_for(self, size: int) -> None:
        if self.tell() + size > self._most_bytes:
            raise OverflowError

    def write(self, data: Any) -> int:
        self.check_room_for(memoryview(data).nbytes)
        return super().write(data)
