"""Reads hooks that may gather once more, without the code that their flags turn off."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_tune_dp._lightning.effects import user_code, walk
from lightning_tune_dp._lightning.effects.flags import Call, Known, LivePart, Source
from lightning_tune_dp._lightning.effects.user_code import Reader, Reading, is_frameworks
from lightning_tune_dp._ranks.process.ownership import is_users

_MOST_LAYERS = 64
_CONSTRUCTORS = {"__init__", "__post_init__", "__setstate__"}


class _Bound(NamedTuple):
    """A function with the arguments that are known."""

    function: Any
    arguments: Mapping[str, Known | None]


class LiveCode:
    """For one call of a Trainer."""

    def __init__(self, owners: list[Any], hooks: list[FunctionType], have_run: Iterable[str]) -> None:
        """The first owner is the model. `hooks` are all that may still run, and `have_run` names the others."""
        reading = (reader := Reader()).read_all(hooks, owners)
        self._assigned, self._flags = reading.assigned | reading.appended, list[Source]()
        self._methods: defaultdict[FunctionType, list[_Bound]] = defaultdict(list)
        by_name: defaultdict[str, set[FunctionType]] = defaultdict(set)
        wanted = set(reading.names)
        for each in _objects_among([owners, list(reading.variables.values())]):
            given = [Known(each), None, Known(owners[0])] if hasattr(type(each), "state_key") else [Known(each)]
            for name, method in _methods_of(type(each)):
                self._methods[method].append(_bound(method, given if method in hooks else given[:1]))
                by_name[name].add(method)
                wanted |= {name} if _is_called_by_others(type(each), name) else set()
        for name in (*_CONSTRUCTORS, *have_run):
            by_name.pop(name, None)
        may_run = {method for cls in reader.classes for _, method in _methods_of(cls)}  # a hook may make a new object
        while may_run := may_run.union(*(by_name.pop(name) for name in wanted & by_name.keys())):
            found = user_code.scan(may_run.pop().__code__)
            self._assigned |= found.assigned | found.appended
            wanted |= found.names

    def corrected(self, reading: Reading, hooks: list[FunctionType], owners: list[object]) -> Reading:
        live = (reader := _LiveReader(self._assigned, self._methods)).read_all(hooks, owners)
        by_torch = reading.calls_torch_collective and live.calls_torch_collective
        by_lightning = reading.gathers_by_lightning and live.gathers_by_lightning
        is_the_same = (by_torch, by_lightning) == (reading.calls_torch_collective, reading.gathers_by_lightning)
        if is_the_same or not reader.has_decided:
            return reading
        self._flags += reader.flags
        return replace(reading, calls_torch_collective=by_torch, gathers_by_lightning=by_lightning)

    def check(self) -> None:
        for name, look_up, value in self._flags:
            if (now := look_up()) is not value and now != value:
                raise RuntimeError(
                    f"`{name}` has changed during this call. Its first value turned off code that gathers across the "
                    "ranks, so the program has run as one for a single device. Set it before the call, or assign it "
                    f"by name in a hook of your own, as in `self.{name} = ...`."
                )


def _objects_among(roots: list[Any]) -> Iterator[object]:
    def is_no_holder_of_flags(node: walk.Node) -> bool:
        is_lightnings = node.kind is walk.Kind.OBJECT and is_frameworks(type(node.obj))
        is_data = issubclass(type(node.obj), Dataset | DataLoader) or walk.is_long(node)
        return is_data or walk.is_code(node) or (is_lightnings and not isinstance(node.obj, nn.Module))

    starts = [walk.Node(each, None, "") for group in roots for each in group]
    return (node.obj for node in walk.walk(starts, {}, is_no_holder_of_flags))


def _methods_of(cls: type) -> Iterator[tuple[str, FunctionType]]:
    """Those that take an instance first."""
    for base in (each for each in cls.__mro__ if is_users(each) or issubclass(each, nn.Module)):
        for name, value in vars(base).items():
            parts = (value.fget, value.fset) if isinstance(value, property) else [value]
            for function in user_code.own_functions(each for each in parts if isinstance(each, FunctionType)):
                yield name, function


def _is_called_by_others(cls: type, name: str) -> bool:
    """By Python or by a library, as `__enter__`, `train` and a metric's `update` are."""
    return name.startswith("__") or any(name in vars(base) for base in cls.__mro__ if not is_users(base))


def _bound(function: FunctionType, by_position: Sequence[Known | None]) -> _Bound:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return _Bound(function, dict(zip(names, by_position, strict=False)))


def _callee_of(call: Call) -> _Bound | None:
    """None unless it is a function of the user's. Another decorator than torch's could change the arguments."""
    callee = call.callee.value
    if isinstance(callee, nn.Module) and type(callee).__call__ is nn.Module.__call__:
        callee = callee.forward
    function = callee.__func__ if isinstance(callee, MethodType) else callee
    owner = [] if function is callee else [Known(callee.__self__)]
    while isinstance(function, FunctionType) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__ if function.__globals__["__name__"].startswith("torch.") else None
    if not (isinstance(function, FunctionType) and is_users(function)):
        return None
    parameters = inspect.signature(function).parameters.values()
    named = {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    defaults = {each.name: Known(each.default) for each in parameters if each.default is not each.empty}
    by_name = {name: each for name, each in call.keywords.items() if name in named}
    return _Bound(function, {**defaults, **_bound(function, [*owner, *call.arguments]).arguments, **by_name})


class _LiveReader(Reader):
    """A method that it finds by its name is read once for each object that has it."""

    def __init__(self, assigned: Set[str], methods: Mapping[FunctionType, list[_Bound]]) -> None:
        super().__init__()
        self.flags: list[Source] = []
        self.has_decided = False
        self._assigned, self._methods, self._callers = assigned, methods, list[FunctionType]()
        self._read_so_far: list[_Bound] = []
        """So that no later argument gets the id of an earlier one."""

    def _follow(self, value: Any, *, is_method: bool) -> None:
        """Also into a plain list or dict, whose layers may have other flags than the rest of their class."""
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_LAYERS and self._is_new(id(value)):
            for each in value.values() if isinstance(value, dict) else value:
                self._follow(each, is_method=is_method)
        super()._follow(value, is_method=is_method)

    def _read(self, function: FunctionType) -> None:
        for bound in self._methods.get(function) or [_Bound(function, {})]:
            self._read_with(bound)

    def _read_with(self, bound: _Bound) -> None:
        function = bound.function
        arguments = {} if function in self._callers else bound.arguments  # a recursion could go on changing them
        if not self._is_new((id(function), *((name, id(each.value)) for name, each in arguments.items() if each))):
            return
        self._read_so_far.append(bound)
        part = LivePart(function, arguments, self._assigned)
        self.flags += part.flags
        self.has_decided |= part.has_decided
        calls = [call for call in part.calls.values() if call and call.callee.loaded_at >= 0]
        known = [(call.callee, callee) for call in calls if (callee := _callee_of(call))]
        # A callee that was followed by its name too would be read without its arguments.
        offsets = part.offsets - {each.loaded_at for each, _ in known}
        self._take_in(function, user_code.scan(function.__code__, frozenset(offsets)))
        self._callers.append(function)
        for each, callee in known:
            if isinstance(each.value, nn.Module):
                self._enter(each.value)
                for child in each.value.children():
                    self._follow(child, is_method=True)
            self._read_with(callee)
        self._callers.pop()
