"""Finds the part of a function that can run, given flags that nothing assigns, as in `if self.gathers: ...`.

Running the code cannot show that a call will never come. One that comes only in the hundredth step may add up what each
rank has counted since the first. So this follows the bytecode, and takes both ways wherever a value is not certain.
"""

import dis
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence, Set
from enum import Enum
from functools import partial
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from torch import nn

from lightning_tune_dp._lightning.effects.user_code import is_frameworks

JUMPS = {*dis.hasjrel, *dis.hasjabs}
_MISSING = object()
_SCALARS = (bool, int, float, str, type(None), Enum)
_SET_BY_TORCH = {"training"}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD")
_WITHOUT_EFFECT = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "KW_NAMES", "TO_BOOL", "RESUME")
_WITH_ONE_RESULT = ("BINARY_", "INPLACE_", "UNARY_", "BUILD_", "FORMAT_", "CONVERT_VALUE")
_CALLS_WITH_KEYWORDS = ("CALL_KW", "CALL_FUNCTION_KW")
_CALLS = ("CALL", "CALL_FUNCTION", "CALL_METHOD", *_CALLS_WITH_KEYWORDS)


class Source(NamedTuple):
    """An attribute, an item or a variable, and what it held."""

    name: str
    look_up: Callable[[], Any]
    value: Any


class Known(NamedTuple):
    """A value that is certain. None stands for any other."""

    value: Any
    sources: tuple[Source, ...] = ()
    loaded_at: int = -1


class Call(NamedTuple):
    callee: Known
    arguments: list[Known | None]
    keywords: dict[str, Known | None]


class _State(NamedTuple):
    stack: list[Known | None]
    """Its top only, without the empty places that Python puts beside a callee."""
    variables: dict[str, Known | None]

    def copy(self) -> "_State":
        return _State(list(self.stack), dict(self.variables))

    def pop(self, count: int) -> list[Known | None]:
        return [self.stack.pop() if self.stack else None for _ in range(count)][::-1]


class LivePart:
    """Of one function, for the arguments that are known. `assigned` names whatever may change during the call."""

    def __init__(self, function: FunctionType, arguments: Mapping[str, Known | None], assigned: Set[str]) -> None:
        self.offsets: set[int] = set()
        self.calls: dict[int, Call | None] = {}
        self._decisions: dict[int, Known | None] = {}
        self._function, self._assigned = function, assigned
        bytecode = dis.Bytecode(function.__code__)
        self._steps, self._handlers = list(bytecode), _handlers_in(bytecode)
        self._starts: dict[int, _State] = {}
        self._waiting: set[int] = set()
        self._go_to(0, _State([], dict(arguments)))
        while self._waiting:
            self._run_from(self._waiting.pop())

    @property
    def flags(self) -> list[Source]:
        """Those that have decided a branch."""
        return [source for known in self._decisions.values() if known for source in known.sources]

    @property
    def has_decided(self) -> bool:
        return any(self._decisions.values())

    def _go_to(self, offset: int, state: _State) -> None:
        """What differs between two ways to one place is not known there."""
        if (before := self._starts.get(offset)) is None:
            self._starts[offset] = state.copy()
            self._waiting.add(offset)
            return
        stack = list(map(_common, before.stack, state.copy().pop(len(before.stack))))
        variables = {name: _common(own, state.variables.get(name)) for name, own in before.variables.items()}
        if any(map(operator.is_not, (*stack, *variables.values()), (*before.stack, *before.variables.values()))):
            self._starts[offset] = _State(stack, variables)
            self._waiting.add(offset)

    def _run_from(self, start: int) -> None:
        state, self._keywords = self._starts[start].copy(), ()
        for step in (each for each in self._steps if each.offset >= start):
            if step.is_jump_target and step.offset != start:
                return self._go_to(step.offset, state)
            self.offsets.add(step.offset)
            for handler in (handler for guarded, handler in self._handlers if step.offset in guarded):
                self._go_to(handler, _State([], state.variables))
            if step.opcode in JUMPS:
                if not self._jump(step, state):
                    return None
            elif step.opname.startswith(_ENDS):
                return None
            else:
                self._run(step, state)
        return None

    def _jump(self, step: dis.Instruction, state: _State) -> bool:
        """Returns whether the next instruction can come instead."""
        name, jumps = step.opname, None
        if "_IF_" not in name or "EXC" in name:
            self._go_to(step.argval, state if name.startswith(_ENDS) else _State([], state.variables))
            state.stack.clear()
            return not name.startswith(_ENDS)
        (tested,) = state.pop(1)
        if tested is not None and name.endswith("_NONE"):
            jumps = (tested.value is None) != name.endswith("NOT_NONE")
        elif tested is not None and isinstance(tested.value, _SCALARS):
            jumps = bool(tested.value) == ("TRUE" in name)
        self._decisions[step.offset] = None if jumps is None else tested
        if jumps is not False:
            self._go_to(step.argval, _State([*state.stack, *[tested] * name.endswith("OR_POP")], state.variables))
        return jumps is not True

    def _run(self, step: dis.Instruction, state: _State) -> None:
        name, argument, stack = step.opname, step.argval, state.stack
        if name in _WITHOUT_EFFECT:
            self._keywords = self._function.__code__.co_consts[step.arg or 0] if name == "KW_NAMES" else self._keywords
        elif "_FAST" in name or name.endswith("_DEREF"):
            self._use_variables(step, state)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(Known(argument))
        elif name == "LOAD_GLOBAL":
            stack.append(self._read(_global, Known(self._function), argument, step.offset))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack.append(self._read(_attribute, state.pop(1)[0], argument, step.offset))
        elif name == "BINARY_SUBSCR" or step.argrepr == "[]":
            owner, key = state.pop(2)
            stack.append(self._read(_item, owner, key and key.value, step.offset))
        elif name in ("COMPARE_OP", "IS_OP", "CONTAINS_OP", "UNARY_NOT", "BINARY_MULTIPLY") or step.argrepr == "*":
            stack.append(_compute(step, state.pop(1 if name == "UNARY_NOT" else 2)))
        elif name in _CALLS:
            stack.append(self._call(step, state))
        elif name == "POP_TOP":
            state.pop(1)
        elif name == "DUP_TOP" or (name == "COPY" and argument == 1):
            stack += state.pop(1) * 2
        elif name.startswith(_WITH_ONE_RESULT):
            state.pop(1 - dis.stack_effect(step.opcode, step.arg))
            stack.append(None)
        else:
            stack.clear()

    def _use_variables(self, step: dis.Instruction, state: _State) -> None:
        """Since Python 3.13 one instruction may use two."""
        code = self._function.__code__
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
        for verb, name in zip(verbs, names, strict=True):
            if verb != "LOAD":
                (state.variables[name],) = state.pop(1) if verb == "STORE" else [None]
            elif name in code.co_freevars:
                state.stack.append(self._read(_enclosed, Known(self._function), name, step.offset))
            else:
                known = None if name in code.co_cellvars and name in self._assigned else state.variables.get(name)
                state.stack.append(known and known._replace(loaded_at=-1))

    def _call(self, step: dis.Instruction, state: _State) -> Known | None:
        names, self._keywords = self._keywords, ()
        if step.opname in _CALLS_WITH_KEYWORDS:
            names = state.pop(1)[0].value  # type: ignore[union-attr]
        callee, *given = state.pop(1 + step.argval)
        by_position = given[: len(given) - len(names)]
        keywords = dict(zip(names, given[len(by_position) :], strict=True))
        self.calls[step.offset] = callee and Call(callee, by_position, keywords)
        if callee is None or names:
            return None
        if callee.value is getattr and len(given) > 1 and given[1] is not None:
            return self._read(_attribute, given[0], given[1].value, -1, *given[2:])
        if getattr(callee.value, "__name__", "") == "get" and hasattr(callee.value, "__self__") and any(given[:1]):
            owner = Known(callee.value.__self__, callee.sources)
            return self._read(_item, owner, given[0].value, -1, *given[1:2] or [Known(None)])  # type: ignore[union-attr]
        return None

    def _read(
        self, get: Callable[[Any, str], Any], owner: Known | None, name: Any, at: int, default: Known | None = None
    ) -> Known | None:
        if owner is None or not isinstance(name, str) or name in self._assigned or name in _SET_BY_TORCH:
            return None
        try:
            value = get(owner.value, name)
        except Exception:  # such as a config that cannot resolve the value
            return None
        sources = owner.sources
        if isinstance(value, _SCALARS) or value is _MISSING:
            sources += (Source(name, partial(get, owner.value, name), value),)
        if value is _MISSING:
            return default and Known(default.value, sources + default.sources)
        return Known(value, sources, at)


def _handlers_in(bytecode: dis.Bytecode) -> list[tuple[range, int]]:
    """The offsets from which an exception leads to each. Python 3.10 has instructions for that, and no table."""
    table = [(range(each.start, each.end), each.target) for each in getattr(bytecode, "exception_entries", ())]
    set_ups = (each for each in bytecode if each.opname.startswith("SETUP_") and each.opcode in dis.hasjrel)
    return table + [(range(each.offset, each.argval), each.argval) for each in set_ups]


def _common(own: Known | None, other: Known | None) -> Known | None:
    """Each look-up of a method makes a new object."""
    if own is None or other is None:
        return None
    return own if own.value is other.value or (inspect.ismethod(own.value) and own.value == other.value) else None


def _compute(step: dis.Instruction, operands: Sequence[Known | None]) -> Known | None:
    known = [each for each in operands if each is not None]
    values, name = [each.value for each in known], step.opname
    if len(known) < len(operands):
        return None
    if name == "IS_OP":
        result = (values[0] is values[1]) != step.argval
    elif not isinstance(values[0], _SCALARS):
        return None
    elif name == "UNARY_NOT":
        result = not values[0]
    elif name == "CONTAINS_OP" and _is_searchable(*values):
        result = (values[0] in values[1]) != step.argval
    elif name == "COMPARE_OP" and (_are_scalars(values) if step.argval in ("==", "!=") else _are_numbers(values)):
        result = _COMPARISONS[step.argval](*values)
    elif name.startswith("BINARY_") and _are_numbers(values):
        result = values[0] * values[1]
    else:
        return None
    return Known(result, sum((each.sources for each in known), ()))


def _is_searchable(wanted: Any, among: Any) -> bool:
    return (
        isinstance(wanted, str)
        if isinstance(among, str)
        else isinstance(among, tuple | frozenset) and _are_scalars(among)
    )


def _are_scalars(values: Any) -> bool:
    return all(isinstance(each, _SCALARS) for each in values)


def _are_numbers(values: Any) -> bool:
    return all(isinstance(each, int | float) for each in values)


# Each of these raises an error if the value may be another next time.


def _global(function: FunctionType, name: str) -> Any:
    return function.__globals__[name] if name in function.__globals__ else {"getattr": getattr}[name]


def _enclosed(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _item(owner: Any, key: str) -> Any:
    if not isinstance(owner, Mapping):
        raise LookupError(key)
    return owner[key] if key in owner else _MISSING  # noqa: SIM401 (`get` hides a config's errors)


def _attribute(owner: Any, name: str) -> Any:
    """Not a property, nor the state of a Trainer, an optimizer or the like."""
    found = inspect.getattr_static(owner, name, _MISSING)
    is_a_method = inspect.isroutine(found) and callable(found)
    is_computed = hasattr(type(found), "__get__") and not (is_a_method or isinstance(found, MemberDescriptorType))
    is_computed |= found is _MISSING and hasattr(type(owner), "__getattr__")
    if isinstance(owner, nn.Module | Mapping):
        is_computed &= found is not _MISSING and name != "hparams"
    elif is_frameworks(type(owner)) or getattr(owner, "__name__", "").startswith("torch"):
        is_computed = True
    if is_computed:
        raise LookupError(name)
    return getattr(owner, name, _MISSING)
