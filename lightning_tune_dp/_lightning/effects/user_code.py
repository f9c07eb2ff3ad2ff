"""What can be told about the user's hooks from their bytecode, without running them.

A hook that gathers by itself must find this rank's own outputs, and any other hook must find everyone's. Which kind it
is shows too late when it runs, since by then it has read its lists.
"""

import dis
import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torchmetrics import Metric

from lightning_tune_dp._ranks.process.ownership import is_users
from lightning_tune_dp._ranks.transport.faithful import globals_in
from lightning_tune_dp._upstream import without_seams

_FRAMEWORKS = {"lightning", "lightning_fabric", "pytorch_lightning", "lightning_tune_dp", "ray", "torch"}
_ONLY_IN_TORCH = {"all_gather_object", "all_gather_into_tensor", "all_reduce", "gather_object", "reduce_scatter"}
_ALSO_ELSEWHERE = {"all_gather", "gather", "reduce"}
_RANK_COUNTS = {"world_size", "get_world_size", "num_devices"}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ASSIGNMENTS = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR")
_ASSIGN_BY_NAME = {"setattr", "__setattr__", "register_buffer", "register_parameter", "add_module"}
_AFTER_AN_ASSIGNED_KEY = ("STORE_SUBSCR", "DELETE_SUBSCR", "COPY", "DUP_TOP_TWO")


def is_frameworks(obj: Any) -> bool:
    """Whether it comes from Lightning, Ray, torch or this package, and so does the same on all ranks."""
    return is_frameworks_module(getattr(obj, "__module__", None))


def is_frameworks_module(name: str | None) -> bool:
    return (name or "").partition(".")[0] in _FRAMEWORKS


def own_functions(callables: Iterable[Any]) -> list[FunctionType]:
    return [function for function in map(_plain, callables) if function is not None and not is_frameworks(function)]


def own_hook(owner: object, name: str) -> FunctionType | None:
    """The function behind a hook, if the user or the user's library wrote it."""
    return next(iter(own_functions([getattr(owner, name, None)])), None)


def _plain(callable_: Any) -> FunctionType | None:
    while True:
        callable_ = inspect.unwrap(callable_) if callable(callable_) else None
        if isinstance(callable_, partial):
            callable_ = callable_.func
        elif inspect.ismethod(callable_):
            callable_ = callable_.__func__
        else:
            return callable_ if isinstance(callable_, FunctionType) else None


def is_for_rank_zero(callable_: Any) -> bool:
    """Whether `rank_zero_only` has decorated it."""
    return isinstance(callable_, FunctionType) and "rank_zero_only" in callable_.__code__.co_names


def reads_argument(callable_: Any, position: int) -> bool:
    """Whether it uses the positional argument at all. What has no bytecode is taken to."""
    function = _plain(callable_ := without_seams(callable_))
    if function is None or isinstance(inspect.unwrap(callable_), partial):
        return True
    code = function.__code__
    index = position + inspect.ismethod(callable_ if inspect.ismethod(callable_) else inspect.unwrap(callable_))
    return _uses_local(code, index if index < code.co_argcount else code.co_argcount + code.co_kwonlyargcount)


@lru_cache(maxsize=256)
def _uses_local(code: CodeType, index: int) -> bool:
    if index >= len(code.co_varnames):
        return False
    name = code.co_varnames[index]
    loads = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    return name in code.co_cellvars or any(name in (each if isinstance(each, tuple) else (each,)) for each in loads)


@dataclass
class Reading:
    """Of some hooks, and of all the user's code that they may call."""

    names: set[str] = field(default_factory=set)
    measured: set[str] = field(default_factory=set)
    """Names of containers that the code reads: it looks at their length, loops over them, or passes them on."""
    appended: set[str] = field(default_factory=set)
    """Names of containers that it adds to."""
    assigned: set[str] = field(default_factory=set)
    """The attributes, keys and outer variables that it assigns to."""
    variables: dict[str, Any] = field(default_factory=dict)
    """The globals and closure variables that it uses."""
    calls_torch_collective: bool = False
    gathers_by_lightning: bool = False
    asks_for_ranks: bool = False
    """It asks `torch.distributed` for anything at all, or reads one of torchrun's variables."""
    counts_ranks: bool = False

    def include(self, other: "Reading") -> None:
        self.names |= other.names
        self.measured |= other.measured
        self.appended |= other.appended
        self.assigned |= other.assigned
        self.calls_torch_collective |= other.calls_torch_collective
        self.gathers_by_lightning |= other.gathers_by_lightning
        self.asks_for_ranks |= other.asks_for_ranks
        self.counts_ranks |= other.counts_ranks

    @property
    def is_written_for_ddp(self) -> bool:
        """Lightning's collectives alone do not make it so: they can tell when all ranks hold the same."""
        return self.calls_torch_collective or (self.counts_ranks and self.gathers)

    @property
    def asks_for_its_rank(self) -> bool:
        return not self.names.isdisjoint({"global_rank", "local_rank", "get_rank"})

    @property
    def tells_rank_0_apart(self) -> bool:
        return self.asks_for_its_rank or not self.names.isdisjoint({"is_global_zero", "rank_zero_only"})

    @property
    def makes_metrics_that_sync(self) -> bool:
        values = list(self.variables.values())
        homes = [vars(each) for each in values if isinstance(each, ModuleType) and "torchmetrics" in each.__name__]
        homes += [vars(home[name]) for home in homes for name in self.names if isinstance(home.get(name), ModuleType)]
        values += [home[name] for home in homes for name in self.names & home.keys()]
        makes_one = any(isinstance(each, type) and issubclass(each, Metric) for each in values)
        makes_one |= any(name.partition(".")[0] == "torchmetrics" for name in self.names - self.variables.keys())
        return makes_one and "compute" in self.names and "sync_on_compute" not in self.names

    @property
    def gathers(self) -> bool:
        return self.calls_torch_collective or self.gathers_by_lightning

    @property
    def may_sync_a_new_metric(self) -> bool:
        """If it also needs the process group for itself, that takes more evidence."""
        if self.is_written_for_ddp or self.names.isdisjoint({"compute", "sync", "sync_context", "Trainer"}):
            return False
        return self.makes_metrics_that_sync or not self.asks_for_ranks


class Reader:
    """Follows names through globals, closures and the attributes of the hooks' owners.

    In installed libraries it follows only methods, and looks one call deep for a helper that gathers.
    """

    def __init__(self) -> None:
        self._reading, self._packages = Reading(), set[str]()
        self._waiting: list[FunctionType] = []
        self._seen: set[object] = set()
        self._scopes: list[tuple[Mapping[str, Any], set[str], bool]] = []
        """Where names may lead: the attributes, those that have been followed, and whether they are methods."""
        self.classes: list[type] = []
        """Those of the user's that the code names."""
        self.functions: list[FunctionType] = []
        """All that have been read."""

    def read_all(self, hooks: Iterable[FunctionType], owners: Iterable[object]) -> Reading:
        self._waiting += hooks
        for owner in owners if self._waiting else ():
            self._packages.update(map(_package, type(owner).__mro__))
            self._enter(owner)
        while self._waiting:
            while self._waiting:
                self._read(self._waiting.pop())
            self._look_up_names()
        return self._reading

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _read(self, function: FunctionType) -> None:
        if self._is_new(id(function)):
            self.functions.append(function)
            self._take_in(function, scan(function.__code__))

    def _take_in(self, function: FunctionType, found: Reading) -> None:
        reading = self._reading
        reading.include(found)
        reading.calls_torch_collective |= _calls_a_collective(function, found)
        for name, value in _variables(function, found.names):
            reading.variables.setdefault(name, value)
            reading.asks_for_ranks |= _is_of_torch_distributed(value)
            self._follow(value, is_method=False)

    def _enter(self, owner: Any) -> None:
        """Its base classes too, for the sake of `super()`. No property is evaluated."""
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        for holder in (owner, *(cls for cls in classes if not is_frameworks(cls) and _package(cls) != "builtins")):
            if self._is_new((id(holder), "attributes")):
                children = dict(holder.named_children()) if isinstance(holder, torch.nn.Module) else {}
                attributes = {**getattr(holder, "__dict__", {}), **children}
                self._scopes.append((attributes, set(), not isinstance(holder, ModuleType)))

    def _look_up_names(self) -> None:
        for attributes, followed, are_methods in self._scopes:  # also those that are entered meanwhile
            for name in sorted((attributes.keys() - followed) & self._reading.names):
                followed.add(name)
                self._follow(attributes[name], is_method=are_methods)

    def _follow(self, value: Any, *, is_method: bool) -> None:
        if isinstance(value, property | staticmethod | classmethod):
            value = value.fget if isinstance(value, property) else value.__func__
        if isinstance(value, torch.nn.Module):
            for part in value.modules():
                if isinstance(part, torch.jit.ScriptModule):  # only the rank that has compiled it has its source
                    continue
                if self._is_new(id(part)) and (own_hook(part, "forward") or not is_frameworks(type(part))):
                    self._enter(part)
                    self._follow(own_hook(part, "forward"), is_method=True)
        elif (function := _plain(value)) is not None:
            self._reading.names.update(["rank_zero_only"] * is_for_rank_zero(value))
            if is_frameworks(function):
                self._reading.calls_torch_collective |= _is_collective(function)
            elif is_users(function) or (is_method and _package(function) in self._packages):
                self._waiting.append(function)
            elif not is_method:
                self._reading.calls_torch_collective |= _calls_a_collective(function, scan(function.__code__))
        elif hasattr(value, "__dict__") and is_users(value if isinstance(value, type | ModuleType) else type(value)):
            self._enter(value)
            self.classes += [value] * isinstance(value, type)
            is_applied = isinstance(value, type) and issubclass(value, torch.autograd.Function)
            self._follow(
                own_hook(value, "forward") if is_applied else own_hook(type(value), "__call__"), is_method=True
            )


def _package(obj: Any) -> str:
    return str(obj.__module__).partition(".")[0]


def _is_collective(function: FunctionType) -> bool:
    return function.__module__.startswith("torch.distributed") and function.__name__ in _ONLY_IN_TORCH | _ALSO_ELSEWHERE


def _calls_a_collective(function: FunctionType, found: Reading) -> bool:
    """In its own code. A variable that is called `dist` counts only if it is torch's module."""
    aliases = (name for name, value in _variables(function, found.names) if _is_a_module_of_collectives(value))
    return found.calls_torch_collective or any(f"{name}." in found.names for name in aliases)


def _is_a_module_of_collectives(value: Any) -> bool:
    return type(value) is ModuleType and _is_of_torch_distributed(value)


def _is_of_torch_distributed(value: Any) -> bool:
    if not issubclass(kind := type(value), ModuleType | FunctionType | type):
        return False
    home = str(value.__name__ if issubclass(kind, ModuleType) else value.__module__)
    return home.startswith(("torch.distributed", "torch.utils.data.distributed"))


def _variables(function: FunctionType, names: set[str]) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield from [(name, cell.cell_contents)] if name in names else ()
    # The other ranks have no other variables of a script, such as a function `train` that an attribute is named like.
    named = names if "globals" in names else names & globals_in(function.__code__)
    yield from ((name, function.__globals__[name]) for name in sorted(named & function.__globals__.keys()))


@lru_cache(maxsize=4096)
def scan(code: CodeType, offsets: frozenset[int] | None = None) -> Reading:
    """Of one function and those defined inside it, or of the instructions at `offsets`.

    "x." among the names stands for `x.gather` or the like.
    """
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    steps = [step for step in steps if offsets is None or step.offset in offsets]
    loaded = [code.co_consts[step.arg or 0] for step in steps if step.opcode in dis.hasconst]
    constants = [each for constant in loaded for each in (constant if type(constant) is tuple else [constant])]
    texts = {each for each in constants if isinstance(each, str)}
    names = {step.argval for step in steps if step.opcode in dis.hasname or step.argval in code.co_freevars}
    found = Reading(names | texts, assigned=set(texts) if names & _ASSIGN_BY_NAME else set())
    imported = {step.argval for step in steps if step.opname in ("IMPORT_NAME", "IMPORT_FROM")}
    imports_it = "torch.distributed" in imported or {"torch", "distributed"} <= imported
    found.asks_for_ranks = imports_it or not found.names.isdisjoint({"RANK", "LOCAL_RANK"})
    in_len = False
    for before, step, after, later in zip(steps, steps[1:], steps[2:], steps[3:] + steps[-1:], strict=False):
        in_len = (in_len or before.argval == "len") and not before.opname.startswith("CALL")
        name = step.argval
        is_outer = step.opname == "STORE_DEREF" and name in code.co_freevars
        is_a_key = isinstance(name, str) and step.opname in _CONSTANTS and after.opname in _AFTER_AN_ASSIGNED_KEY
        is_a_table = (
            isinstance(name, str) and after.opname.startswith("LOAD_") and later.opname in _AFTER_AN_ASSIGNED_KEY
        )
        if step.opname in _ASSIGNMENTS or is_outer or is_a_key or (is_a_table and after.opname not in _CONSTANTS):
            found.assigned.add(name)
        if not (step.opname.startswith("LOAD_") and step.opname not in _CONSTANTS and isinstance(name, str)):
            continue
        if not step.opname.startswith("LOAD_FAST") and (in_len or _reads_it(after.opname, later.opname)):
            found.measured.add(name)
        if after.argval in ("append", "extend", "add", "update", "setdefault"):
            found.appended.add(name)
        owner = before.argval if step.opname in _ATTRIBUTES else None
        if owner is not None and name == "distributed" and after.opname in _ATTRIBUTES:
            found.asks_for_ranks = True
            found.calls_torch_collective |= after.argval in _ALSO_ELSEWHERE
        if name in _ALSO_ELSEWHERE and owner is not None:
            found.names.add(f"{owner}.")
            found.calls_torch_collective |= imports_it and owner in ("dist", "distributed")
            found.calls_torch_collective |= name == "all_gather" and owner in ("nn", "functional")
        found.calls_torch_collective |= name in _ONLY_IN_TORCH
        may_be_the_strategy = owner == "strategy" or (owner in code.co_varnames[1:] and "strategy" in code.co_names)
        found.gathers_by_lightning |= name == "all_gather" or (name == "reduce" and may_be_the_strategy)
        if name in _RANK_COUNTS and not (after.opname in _CONSTANTS and later.opname == "COMPARE_OP"):
            found.counts_ranks = True
    for inner in (scan(each) for each in constants if isinstance(each, CodeType)):
        found.include(inner)
    return found


def _reads_it(after: str, later: str) -> bool:
    """By the two instructions that follow a name: `if x`, `for _ in x`, `f(x)`, `f(x, 0)` or `x[-9:]`."""
    calls = ("CALL", "PRECALL", "KW_NAMES")
    if after in _CONSTANTS:
        return later in _CONSTANTS or later.startswith(calls)
    return (
        after in ("UNARY_NOT", "TO_BOOL", "GET_ITER") or after.startswith(calls) or after.endswith(("_TRUE", "_FALSE"))
    )
