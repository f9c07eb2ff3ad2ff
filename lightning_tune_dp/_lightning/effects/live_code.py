"""Reads hooks that may gather once more, without the code that their flags turn off."""

import inspect
from collections.abc import Iterable, Set
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from lightning_tune_dp._lightning.effects import user_code
from lightning_tune_dp._lightning.effects.flags import Call, Known, LivePart, Source
from lightning_tune_dp._lightning.effects.user_code import Reader, Reading
from lightning_tune_dp._ranks.process.ownership import is_users


class LiveCode:
    """For one call of a Trainer. `assigned` names whatever its hooks may change."""

    def __init__(self, model: nn.Module, assigned: Set[str]) -> None:
        self._model, self._assigned = model, assigned
        self._flags: list[Source] = []

    def corrected(self, reading: Reading, hooks: Iterable[FunctionType], owners: list[object]) -> Reading:
        reader = _LiveReader(self._assigned)
        live = reader.read_all([bound for hook in hooks for bound in self._bound(hook, owners)], owners)
        without = replace(
            reading,
            calls_torch_collective=reading.calls_torch_collective and live.calls_torch_collective,
            gathers_by_lightning=reading.gathers_by_lightning and live.gathers_by_lightning,
        )
        ways = [(each.calls_torch_collective, each.gathers_by_lightning) for each in (reading, without)]
        if not reader.has_decided or ways[0] == ways[1]:
            return reading
        self._flags += reader.flags
        return without

    def _bound(self, hook: FunctionType, owners: list[object]) -> list["_Bound"]:
        """To each owner that has it. A callback's hook gets the Trainer and the model."""
        own = [each for each in owners if user_code.own_hook(each, hook.__name__) is hook]
        given = [[None, Known(self._model)] if hasattr(each, "state_key") else [] for each in own]
        return [_Bound(hook, [Known(each), *rest]) for each, rest in zip(own, given, strict=True)] or [_Bound(hook, [])]

    def check(self) -> None:
        for name, look_up, value in self._flags:
            if (now := look_up()) is not value and now != value:
                raise RuntimeError(
                    f"`{name}` has changed during this call. Its first value turned off code that gathers across the "
                    "ranks, so the program has run as one for a single device. Set it before the call, or assign it "
                    f"in a hook of your own, as in `self.{name} = ...`."
                )


class _Bound:
    """A function with the arguments that are known."""

    def __init__(self, function: FunctionType, by_position: list[Known | None]) -> None:
        self.function = function
        self.arguments = dict(
            zip(function.__code__.co_varnames[: function.__code__.co_argcount], by_position, strict=False)
        )

    @classmethod
    def of(cls, call: Call) -> "_Bound | None":
        """None unless it is a function of the user's. A decorator could change the arguments."""
        callee = call.callee.value
        function = callee.__func__ if isinstance(callee, MethodType) else callee
        if not (isinstance(function, FunctionType) and is_users(function)) or hasattr(function, "__wrapped__"):
            return None
        bound = cls(function, [*([] if function is callee else [Known(callee.__self__)]), *call.arguments])
        parameters = inspect.signature(function).parameters.values()
        defaults = {each.name: Known(each.default) for each in parameters if each.default is not each.empty}
        named = {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
        bound.arguments = (
            defaults | bound.arguments | {name: call.keywords[name] for name in named & call.keywords.keys()}
        )
        return bound


class _LiveReader(Reader):
    def __init__(self, assigned: Set[str]) -> None:
        super().__init__()
        self.flags: list[Source] = []
        self.has_decided = False
        self._assigned, self._callers = assigned, list[FunctionType]()
        self._read_so_far: list[_Bound] = []
        """So that no later argument gets the id of an earlier one."""

    def _instance(self, owner: object) -> object:
        return owner

    def _wait_with(self, function: FunctionType, instance: object) -> None:
        self._waiting.append(_Bound(function, [] if instance is None else [Known(instance)]))

    def _read(self, bound: Any) -> None:
        function = bound.function
        arguments = {} if function in self._callers else bound.arguments  # a recursion could go on changing them
        if not self._is_new((id(function), *((name, id(each.value)) for name, each in arguments.items() if each))):
            return
        self._read_so_far.append(bound)
        part = LivePart(function, arguments, self._assigned)
        self.flags += part.flags
        self.has_decided |= part.has_decided
        calls = [call for call in part.calls.values() if call and call.callee.loaded_at >= 0]
        callees = [(call.callee.loaded_at, callee) for call in calls if (callee := _Bound.of(call))]
        # A callee that was followed by its name too would be read without its arguments.
        self._take_in(function, user_code.scan(function.__code__, frozenset(part.offsets - dict(callees).keys())))
        self._callers.append(function)
        for _, callee in callees:
            self._read(callee)
        self._callers.pop()
