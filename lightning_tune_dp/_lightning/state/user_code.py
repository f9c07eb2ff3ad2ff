"""What can be told about the user's hooks from their bytecode, without running them.

A hook that gathers by itself must find this rank's own outputs, and any other hook must find everyone's. Which kind it
is shows too late when it runs, since by then it has read its lists.
"""

import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from lightning_tune_dp._ranks.failures.traces import is_installed

_FRAMEWORKS = {"lightning", "lightning_fabric", "pytorch_lightning", "lightning_tune_dp", "torch"}
_ONLY_IN_TORCH = {"all_gather_object", "all_gather_into_tensor", "all_reduce", "gather_object", "reduce_scatter"}
_ALSO_ELSEWHERE = {"all_gather", "gather", "reduce"}
_RANK_COUNTS = {"world_size", "get_world_size", "num_devices"}
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


def is_frameworks(obj: Any) -> bool:
    """Whether a class or function comes from Lightning, torch or this package, and so does the same on all ranks."""
    return (getattr(obj, "__module__", None) or "").partition(".")[0] in _FRAMEWORKS


def own_hook(owner: object, name: str) -> FunctionType | None:
    """The function behind a hook, if the user or the user's library wrote it."""
    function = _plain(getattr(owner, name, None))
    return None if function is None or is_frameworks(function) else function


def _plain(callable_: Any) -> FunctionType | None:
    while True:
        callable_ = inspect.unwrap(callable_) if callable(callable_) else None
        if isinstance(callable_, partial):
            callable_ = callable_.func
        elif inspect.ismethod(callable_):
            callable_ = callable_.__func__
        else:
            return callable_ if isinstance(callable_, FunctionType) else None


@dataclass
class Reading:
    """Of some hooks, and of all the user's code that they may call."""

    names: set[str] = field(default_factory=set)
    measured: set[str] = field(default_factory=set)
    """Names whose length or emptiness the code looks at."""
    variables: dict[str, Any] = field(default_factory=dict)
    """The globals and closure variables that it uses."""
    calls_torch_collective: bool = False
    counts_ranks: bool = False

    @property
    def is_written_for_ddp(self) -> bool:
        """Lightning's collectives alone do not make it so: they can tell when all ranks hold the same."""
        return self.calls_torch_collective or (self.counts_ranks and self.gathers)

    @property
    def gathers(self) -> bool:
        return self.calls_torch_collective or bool(self.names & {"all_gather", "reduce"})


def read(hooks: Iterable[FunctionType], owners: Iterable[object]) -> Reading:
    """Follows names through globals, closures and the attributes of `owners`, but not far into installed libraries."""
    reading, waiting = Reading(), list(hooks)
    packages = {_package(hook) for hook in waiting}
    scopes = {id(owner): owner for owner in owners}
    visited: set[FunctionType] = set()
    looked_up: dict[int, set[str]] = {}

    def is_own(obj: Any) -> bool:
        source = getattr(sys.modules.get(getattr(obj, "__module__", None) or obj.__name__), "__file__", None) or ""
        return not is_frameworks(obj) and (_package(obj) in packages or not is_installed(source))

    def reach(value: Any, *, is_method: bool) -> None:
        if isinstance(value, property | staticmethod | classmethod):
            value = value.fget if isinstance(value, property) else value.__func__
        if isinstance(value, torch.nn.Module):
            for part in value.modules():
                if own_hook(part, "forward") and is_own(type(part)):
                    scopes.setdefault(id(part), part)
                    reach(part.forward, is_method=True)
        elif (function := _plain(value)) is not None:
            if _package(function) == "torch":
                reading.calls_torch_collective |= _is_collective(function)
            elif is_own(function):
                waiting.append(function)
            elif not is_method:  # a library's helper for gathering
                reading.calls_torch_collective |= _scan(function.__code__).calls_torch_collective
        elif hasattr(value, "__dict__"):
            kind = value if isinstance(value, type | ModuleType) else type(value)
            if is_own(kind) and _package(kind) != "builtins":
                scopes.setdefault(id(value), value)

    while waiting:
        while waiting:
            if (function := waiting.pop()) not in visited:
                visited.add(function)
                found = _scan(function.__code__)
                reading.names |= found.names
                reading.measured |= found.measured
                reading.calls_torch_collective |= found.calls_torch_collective
                reading.counts_ranks |= found.counts_ranks
                for name, value in _variables(function, found.names):
                    reading.variables.setdefault(name, value)
                    reading.calls_torch_collective |= value is torch.distributed and f"{name}." in found.names
                    reach(value, is_method=False)
        while scope := next((key for key in scopes if not reading.names <= looked_up.get(key, set())), None):
            for name in sorted(reading.names - looked_up.get(scope, set())):
                for value in _attributes(scopes[scope], name):
                    reach(value, is_method=not isinstance(scopes[scope], ModuleType))
            looked_up[scope] = set(reading.names)
    return reading


def _package(obj: Any) -> str:
    return str(obj.__name__ if isinstance(obj, ModuleType) else obj.__module__).partition(".")[0]


def _is_collective(function: FunctionType) -> bool:
    return function.__module__.startswith("torch.distributed") and function.__name__ in _ONLY_IN_TORCH | _ALSO_ELSEWHERE


def _variables(function: FunctionType, names: set[str]) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    yield from ((name, function.__globals__[name]) for name in sorted(names & function.__globals__.keys()))


def _attributes(scope: Any, name: str) -> Iterator[Any]:
    """In every base class too, for the sake of `super()`. No property is evaluated."""
    holders: list[Any] = [vars(cls) for cls in (scope if isinstance(scope, type) else type(scope)).__mro__]
    holders += [vars(scope), dict(scope.named_children()) if isinstance(scope, torch.nn.Module) else {}]
    return (holder[name] for holder in holders if name in holder)


@lru_cache(maxsize=4096)
def _scan(code: CodeType) -> Reading:
    """Of one function and those defined inside it. "x." among the names stands for `x.gather` or the like."""
    found = Reading({*code.co_names, *code.co_freevars, *(each for each in code.co_consts if isinstance(each, str))})
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    in_len = False
    for before, step, after, later in zip(steps, steps[1:], steps[2:], [*steps[3:], steps[-1]], strict=False):
        in_len = (in_len or before.argval == "len") and not before.opname.startswith("CALL")
        if not (step.opname.startswith("LOAD_") and step.opname not in _CONSTANTS and isinstance(step.argval, str)):
            continue
        name = step.argval
        tests_truth = after.opname in ("UNARY_NOT", "TO_BOOL") or after.opname.endswith(("IF_TRUE", "IF_FALSE"))
        if in_len or tests_truth:
            found.measured.add(name)
        if name in _ALSO_ELSEWHERE:
            found.names.add(f"{before.argval}.")
        if name in _ONLY_IN_TORCH or (name in _ALSO_ELSEWHERE and before.argval in ("dist", "distributed")):
            found.calls_torch_collective = True
        if name in _RANK_COUNTS and not (after.opname in _CONSTANTS and later.opname == "COMPARE_OP"):
            found.counts_ranks = True
    for inner in (_scan(each) for each in code.co_consts if isinstance(each, CodeType)):
        found.names |= inner.names
        found.measured |= inner.measured
        found.calls_torch_collective |= inner.calls_torch_collective
        found.counts_ranks |= inner.counts_ranks
    return found
