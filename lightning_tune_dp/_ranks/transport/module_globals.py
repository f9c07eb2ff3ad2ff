"""The variables of the user's own modules. Another process imports those afresh, and would miss what has been set."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.process import importing
from lightning_tune_dp._ranks.transport import cached_results, own_modules, variable_pickles
from lightning_tune_dp._ranks.transport.faithful import is_a_generator
from lightning_tune_dp._ranks.transport.merging import ABSENT, Edit, Merge
from lightning_tune_dp._ranks.transport.own_modules import RESULT, SCRIPT, VariablePath

_changes = ExitStack()
_taken: dict[int, Any] = {}


@dataclass
class Part:
    """A variable's pickle, or an array or tensor in it. A call sends its value only if a rank's own differs."""

    value: Any = None


@dataclass
class _Variable:
    """One object, which may have several names. Without `parts` it could not be pickled."""

    outline: tuple[str, int | None]
    parts: list[Part] = field(default_factory=list)
    ties: list[Any] = field(default_factory=list)
    own: variable_pickles.Pickler | None = None
    here: Any = None
    is_here: bool = False
    has_generators: bool = False

    def keep_own_if_equal(self) -> None:
        """Then nothing is unpickled. No other variable may change the objects of this one."""
        if self.own and not self.ties and list(map(id, self.own.parts)) == [id(part.value) for part in self.parts]:
            self.here, self.is_here = self.own.value, True
            _taken.update(self.own.objects)

    def edits_for(self, path: VariablePath) -> list[Edit]:
        edits: list[Edit] = []
        if not self.is_here:
            parts = [part.value for part in self.parts]
            theirs = variable_pickles.loads(parts, self.ties)
            # Digests have compared the parts, or else `Merge` does, which would copy tensors and mapped files.
            final = (part for part in parts if self.own or type(part) is not np.ndarray)
            merge = Merge({*map(id, self.ties), *map(id, final)}, _taken)
            self.here, self.is_here, edits = merge.of(_value_in(path), theirs), True, merge.edits
        return edits if _value_in(path) is self.here else [*edits, partial(_assign, path, self.here)]


@dataclass
class Variables:
    """An empty one that comes last in a pickle arrives with the variables in it."""

    modules: dict[str, dict[VariablePath, _Variable]] = field(default_factory=dict)

    def beside(self, sent: Mapping[int, tuple[int, Any]], imports: Iterable[str] = ()) -> Any:
        """The reduction for a pickler whose memo is `sent`. What that holds will import `imports`."""
        values = list(own_modules.variables({*imports, *own_modules.modules_of(each for _, each in sent.values())}))
        script = list(vars(sys.modules[SCRIPT]).items())  # `pickle` and `torch.save` look up its code by name
        values += [
            (VariablePath(SCRIPT, name), each)
            for name, each in script
            if own_modules.is_the_scripts(each) and id(each) in sent
        ]
        sentinels = {id(value): path for path, value in reversed(values) if type(value) is object}
        found: dict[int, _Variable] = {}
        parts: dict[int, Part] = {}
        modules: dict[str, dict[VariablePath, _Variable]] = defaultdict(dict)
        for path, value in values:
            if id(value) not in found:
                variable = found[id(value)] = _Variable(_outline_of(value))
                with suppress(Exception):  # a lock or a connection, which the import makes anew
                    pickler = variable_pickles.Pickler(value, path.module, sent, sentinels)
                    variable.parts = [parts.setdefault(id(each), Part(each)) for each in pickler.parts]
                    variable.ties = pickler.ties
                    variable.has_generators = any(map(is_a_generator, pickler.objects.values()))
            modules[path.module][path] = found[id(value)]
        return Variables, (dict(modules),)

    def fill_with_own(self) -> None:
        """Gives each empty part what this process has in its position, if the module has been imported."""
        used: set[int] = set()
        for path, variable in self._all():
            if variable.own is None and variable.parts and (value := _value_in(path)) is not ABSENT:
                with suppress(Exception):
                    variable.own = variable_pickles.Pickler(value, path.module, (), {})
                    for part, own in zip(variable.parts, variable.own.parts, strict=False):
                        if part.value is None and id(own) not in used:  # or two arrays would become one
                            part.value = own
                            used.add(id(own))

    def settle(self, *, whole_or_not: bool = False) -> None:
        for _, variable in self._all():
            variable.keep_own_if_equal()
        for module in list(self.modules):
            importing.once_imported(module, partial(_settle, self.modules.pop(module), whole_or_not=whole_or_not))

    def with_generators(self) -> list[VariablePath]:
        return [path for path, variable in self._all() if variable.has_generators]

    def _all(self) -> list[tuple[VariablePath, _Variable]]:
        return [item for variables in self.modules.values() for item in variables.items()]


def generators_in(path: VariablePath) -> list[Any]:
    with suppress(Exception):  # this process has kept a value of its own, which cannot be pickled
        objects = variable_pickles.Pickler(_value_in(path), path.module, (), {}).objects
        return list(filter(is_a_generator, objects.values()))
    return []


def let_go() -> None:
    """At the end of a call, since an idle rank must hold nothing of it, and the next may want other values."""
    importing.stop_waiting()
    _changes.close()
    _taken.clear()


def _settle(variables: dict[VariablePath, _Variable], *, whole_or_not: bool) -> None:
    """A flag must not say that a table is loaded which has stayed behind. Hence `whole_or_not`."""
    left = (path for path, each in variables.items() if not each.parts and path.name != RESULT)
    lacking = next((path for path in left if _outline_of(_value_in(path)) != variables[path].outline), None)
    for path, variable in variables.items():
        try:
            if not variable.parts or not (edits := variable.edits_for(path)):
                continue
            if lacking and whole_or_not:
                variable.is_here = False
                _warn_once(
                    f"`{path}` has a different value on rank 0 than on the other ranks, so the result may differ from "
                    f"one device's. The other ranks keep `{path.module}` as it was right after its import, since "
                    f"`{lacking}` has changed too and cannot be sent. Make those changes in `setup`."
                )
                return
            for edit in edits:
                _changes.callback(edit())
        except Exception as error:
            _warn_once(
                f"`{path}` keeps the value that it got on import, since the caller's value did not arrive: {error!r}"
            )


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _outline_of(value: Any) -> tuple[str, int | None]:
    """Enough to see that something has been loaded, opened or filled."""
    kind = type(value)
    return kind.__qualname__, len(value) if issubclass(kind, dict | list | set) else None


def _value_in(path: VariablePath) -> Any:
    with suppress(AttributeError, KeyError):
        if path.name == RESULT:
            return path.owner()() if cached_results.has_its_one_result(path.owner()) else ABSENT
        return vars(path.owner()).get(path.name, ABSENT)
    return ABSENT


def _assign(path: VariablePath, value: Any) -> Callable[[], Any]:
    old = _value_in(path)
    if path.name == RESULT:
        path.owner().cache_clear() if value is ABSENT else cached_results.prime(path.owner(), value)
    elif value is not ABSENT:
        setattr(path.owner(), path.name, value)
    elif old is not ABSENT:
        delattr(path.owner(), path.name)
    return partial(_assign, path, old)
