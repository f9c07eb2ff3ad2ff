"""The variables of the user's own modules. Another process imports those afresh, and would miss what has been set."""

import io
import math
import pickle
import sys
from collections.abc import Container, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.process import importing
from lightning_tune_dp._ranks.transport import own_modules
from lightning_tune_dp._ranks.transport.own_modules import SCRIPT, Place

_ABSENT = object()
_replaced = ExitStack()


@dataclass
class _Variable:
    places: list[Place]
    value: Any
    pickled: bytes | None = None
    is_tied: bool = True
    """Then it has come in the main pickle, and may hold a call's model and data."""

    def set_in(self, place: Place) -> None:
        try:
            self._unpickle()
            if (old := vars(owner := place.owner()).get(place.name, _ABSENT)) is not self.value:
                setattr(owner, place.name, self.value)
                if self.is_tied:
                    _replaced.callback(_put_back, owner, place.name, old)
        except Exception as error:
            log.warning("`%s` is as its import has made it, since the caller's value did not arrive: %r", place, error)

    def _unpickle(self) -> None:
        """What the import has made just as the caller has it stays, since others may hold that very object."""
        if (theirs := self.pickled) is None:
            return
        for place in self.places:
            with suppress(Exception):
                if _Rehearsal(own := vars(place.owner())[place.name], len(theirs)).pickled == theirs:
                    self.value, self.pickled = own, None
                    return
        self.value, self.pickled = pickle.loads(theirs), None


@dataclass
class Variables:
    """An empty one that comes last in a pickle arrives with the variables in it."""

    most_bytes: float = math.inf
    """A larger variable stays as its import makes it. What the main pickle holds anyway does not count."""
    found: list[_Variable] = field(default_factory=list)

    def beside(
        self, sent: Mapping[int, tuple[int, Any]], imports: Iterable[str] = (), only_there: Container[int] = ()
    ) -> Any:
        """The reduction for a pickler whose memo is `sent`, and which alone can pickle the ids in `only_there`."""
        places: dict[int, _Variable] = {}
        for place, value in own_modules.variables(
            {*imports, *own_modules.modules_of(each for _, each in sent.values())}
        ):
            places.setdefault(id(value), _Variable([], value)).places.append(place)
        found = []
        for variable in places.values():
            with suppress(Exception):  # too large, or a lock or a connection, which the import makes anew
                rehearsal = _Rehearsal(variable.value, self.most_bytes, sent, only_there)
                apart = _Variable(variable.places, None, rehearsal.pickled, is_tied=False)
                found.append(variable if rehearsal.is_tied else apart)
        for name, value in list(vars(sys.modules[SCRIPT]).items()):
            if id(value) in sent and own_modules.is_the_scripts(value):  # `pickle` and `torch.save` look these up
                found.append(_Variable([Place(SCRIPT, name)], value))
        return Variables, (), {"found": found}

    def settle(self, *, has_its_own: bool = False) -> None:
        """A process `has_its_own` if it has run the same code as the sender so far."""
        while self.found:
            variable = self.found.pop()
            if variable.is_tied or not has_its_own:
                for place in variable.places:
                    importing.once_imported(place.module, partial(variable.set_in, place))


def let_go() -> None:
    """At the end of a call, since an idle rank must hold nothing of it."""
    importing.stop_waiting()
    _replaced.close()


def _put_back(owner: Any, name: str, old: Any) -> None:
    setattr(owner, name, old)
    if old is _ABSENT:
        delattr(owner, name)


class _Rehearsal(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one variable, and finds out whether it `is_tied` to the main pickle and has to go in that."""

    def __init__(
        self, value: Any, most_bytes: float, sent: Container[int] = (), only_there: Container[int] = ()
    ) -> None:
        self.is_tied, self._sent, self._only_there = False, sent, only_there
        self._file = _LimitedFile(most_bytes)
        super().__init__(self._file, protocol=5)
        self.dump(value)
        self.pickled = self._file.getvalue()

    def persistent_id(self, obj: Any) -> int | None:
        kind, torch = type(obj), sys.modules.get("torch")
        if id(obj) in self._only_there or (id(obj) in self._sent and _can_change(kind)):  # `self.config = CONFIG`
            self.is_tied = True
            return 0
        if issubclass(kind, np.ndarray):
            self._file.check_room_for(obj.nbytes)
        elif torch and issubclass(kind, torch.Tensor) and obj.layout == torch.strided:
            self._file.check_room_for(obj.untyped_storage().nbytes())
            self.is_tied |= obj.is_cuda  # the main pickle takes it to the receiver's own card
        elif torch and kind is torch.device:
            self.is_tied |= obj.type == "cuda"
        else:  # code in two pickles would have two copies of the script's variables
            self.is_tied |= own_modules.is_the_scripts(obj)
        return None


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
