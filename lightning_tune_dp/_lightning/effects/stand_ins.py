"""What a step is given in the place of a container or an iterator, to see what it does with it.

A stand-in passes each call on to the real object. Its log notes the calls that write, each with its way back, and when
it was last read. So the cost goes with what the step changes, and not with the container's size.

It is no subclass of the container, since C code would read such a one unseen. C code that insists on a real list
raises an error, at which the step is undone and run again without stand-ins.
"""

import copy
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

from lightning_tune_dp._lightning.effects import walk
from lightning_tune_dp._lightning.effects.kinds import Kind
from lightning_tune_dp._lightning.effects.walk import ABSENT, Node
from lightning_tune_dp._ranks.internals.torch_internals import tree_map

_TYPES = {list, deque, set, dict, defaultdict, OrderedDict, Counter}
_ADD_ONE, _ADD_MANY = {"append", "add", "__setitem__"}, {"extend", "update"}
_CHANGE_OTHERWISE = {
    *("appendleft", "clear", "difference_update", "discard", "extendleft", "insert", "intersection_update", "pop"),
    *("move_to_end", "popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort", "subtract"),
    *("symmetric_difference_update", "__delitem__", "__iadd__", "__iand__", "__imul__", "__ior__", "__isub__"),
    *_ADD_ONE,
    *_ADD_MANY,
}
_HAND_OUT_NOTHING = {"__len__", "__contains__", "__eq__", "__ne__", "__repr__", "count", "index"}
_OPERATORS = ("iter", "reversed", "add", "mul", "rmul", "or", "ror", "and", "rand", "sub", "rsub", "xor", "le", "ge")


class Write(NamedTuple):
    position: float
    """Of its batch."""
    keys: tuple[Any, ...]
    """From the log's container to the one that was written."""
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None = None


class Steps(Protocol):
    position: int | None
    """That of the batch that is running."""

    def enter(self, obj: Any, parent: Node, key: Any) -> None: ...


class Log:
    """Of one container, with those inside it."""

    def __init__(self, node: Node, steps: Steps, *, is_to_be_merged: bool) -> None:
        self.node, self.steps, self.is_to_be_merged = node, steps, is_to_be_merged
        self.writes: list[Write] = []
        self.last_read: float = -1
        self.is_open = True
        self.escaped: set[int] = set()
        self.at_first = node.read() if is_to_be_merged else None
        self.assigned_at: dict[tuple[Any, ...], int | None] = {}
        """The position of the batch that has last assigned to each key."""
        self._ways_back: list[Callable[[], Any]] = []
        self._length = self._length_now()

    def _length_now(self) -> int:
        return 0 if self.node.kind is Kind.ITERATOR else len(self.node.obj)

    @property
    def is_bypassed(self) -> bool:
        """Whether the real container may have been changed directly."""
        return bool(self.escaped) or self._length != self._length_now()

    def has_just_appended(self, keys: tuple[Any, ...]) -> bool:
        """Then the last entry is the running batch's own."""
        return bool(self.writes) and self.writes[-1][:3] == (self.steps.position, keys, "append")

    def note_read(self) -> None:
        self.last_read = max(self.last_read, math.inf if self.steps.position is None else self.steps.position)

    def note_write(self, way_back: Callable[[], Any], grown: int, *write: Any) -> None:
        if (position := self.steps.position) is None:  # by a loader, which other ranks may be reading too
            self.note_read()
        self._ways_back.append(way_back)
        self.writes.append(Write(-1 if position is None else position, *write))
        self._length += grown

    def rewind(self, writes: int = 0) -> None:
        while len(self.writes) > writes:
            self.writes.pop()
            self._ways_back.pop()()
        self._length = self._length_now()


def can_stand_in_for(node: Node) -> bool:
    is_plain = type(node.obj) in _TYPES and not (node.is_namespace or node.is_of_every_module or node.is_metric_state)
    is_read_natively = node.parent is not None and node.parent.kind is Kind.ARRAY  # as a parameter's hooks are
    return (is_plain and not is_read_natively) or node.kind is Kind.ITERATOR


def make(node: Node, log: Log) -> "StandIn":
    return IteratorStandIn(node.obj, log) if node.kind is Kind.ITERATOR else ContainerStandIn(node, log)


def is_closed(value: Any) -> bool:
    return issubclass(type(value), StandIn | TupleStandIn) and not value.log.is_open


def real_of(value: Any) -> Any:
    while issubclass(type(value), StandIn | TupleStandIn):
        value = value.real
    return value


class StandIn:
    __slots__ = ("log", "real")

    def __init__(self, real: Any, log: Log) -> None:
        self.real, self.log = real, log

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self.real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.log.note_read()
        return copy.copy, (self.real,)

    def successor(self) -> Any:
        """What takes its place in the end."""
        return self.real


class TupleStandIn(tuple[Any, ...]):
    """A tuple with stand-ins among its members."""

    real: tuple[Any, ...]
    log: Log

    def successor(self) -> Any:
        return self.real

    @classmethod
    def of(cls, real: tuple[Any, ...], members: list[Any]) -> "TupleStandIn":
        made = cls(own if stand_in is None else stand_in for own, stand_in in zip(real, members, strict=True))
        made.real, made.log = real, next(each.log for each in members if each is not None)
        return made


class MethodStandIn(StandIn):
    """For a bound method that was kept, as in `self.keep = outputs.append`."""

    __slots__ = ("_of",)

    def __init__(self, real: Any, of: StandIn) -> None:
        super().__init__(real, of.log)
        self._of = of

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._of, self.real.__name__)(*args, **kwargs)


class IteratorStandIn(StandIn):
    """No iterator can be wound back, so what was drawn and undone is kept for the next draws."""

    __slots__ = ("_undone",)

    def __init__(self, real: Any, log: Log) -> None:
        super().__init__(real, log)
        self._undone: deque[Any] = deque()

    def __getattr__(self, name: str) -> Any:
        if self.log.is_open and callable(getattr(self.real, name)):
            raise TypeError(f"`{self.log.node.name}.{name}` cannot be undone")
        return getattr(self.real, name)

    def __iter__(self) -> "IteratorStandIn":
        return self

    def __next__(self) -> Any:
        self.log.note_read()
        item = self._undone.popleft() if self._undone else next(self.real)
        self.log.note_write(partial(self._undone.appendleft, item), 0, (), "__next__", ())
        return item

    def successor(self) -> Any:
        return chain(self._undone, self.real) if self._undone else self.real


class ContainerStandIn(StandIn):
    __slots__ = ("_keys", "_node")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, node: Node, log: Log, keys: tuple[Any, ...] = ()) -> None:
        super().__init__(node.obj, log)
        self._node, self._keys = node, keys

    def __getattr__(self, name: str) -> Any:
        is_method = callable(getattr(type(self.real), name, None))
        return partial(self._call, name) if is_method else getattr(self.real, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda each: each.copy() if type(each) is cls else each, (args, kwargs or {}))
        return function(*args, **kwargs)

    def let_escape(self) -> Any:
        """The real container, for a place in which no stand-in can be."""
        if self.log.is_open and id(self.real) not in self.log.escaped:
            self.log.escaped.add(id(self.real))
            self._write("copy", ())
            self._call("copy")
        return self.real

    def __radd__(self, other: Any) -> Any:
        return other + self.copy()

    def __iadd__(self, other: Any) -> Any:
        self._call("extend" if self._node.kind is Kind.SEQUENCE else "__iadd__", other)
        return self

    def __ior__(self, other: Any) -> Any:
        self._call("update" if type(self.real) is not Counter else "__ior__", other)
        return self

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        real, log = self.real, self.log
        if method == "__setitem__" and isinstance(real, dict) and type(args[1]) is ContainerStandIn:  # noqa: SIM102
            if real.get(args[0]) is args[1].real:  # the end of `by_name[name] += [x]`
                return None
        if method == "__repr__" and log.is_open and not log.is_to_be_merged:  # a serializer may have given up on it
            raise TypeError(
                f"`{log.node.name}` is used in a way that the wrapper which records its changes does not support"
            )
        args = tuple(map(_escaped, args))
        if not log.is_open:
            return getattr(real, method)(*args, **kwargs)
        if isinstance(real, dict) and args and method in ("__getitem__", "__setitem__", "setdefault"):
            if method == "__setitem__":
                log.assigned_at[(*self._keys, args[0])] = log.steps.position
            elif (found := self._look_up(method, *args)) is not ABSENT:
                return found
        if method == "__getitem__" and type(args[0]) is int and args[0] == -1 and log.has_just_appended(self._keys):
            return real[-1]
        if method in _ADD_MANY:
            for each in (*args, *filter(None, [kwargs])):
                entries = {key: _escaped(each[key]) for key in each.keys()} if hasattr(each, "keys") else None  # noqa: SIM118
                self._write(method, (list(map(_escaped, each)) if entries is None else entries,))
            return None
        if method not in _ADD_ONE:
            log.note_read()
        if method in _CHANGE_OTHERWISE:
            result = self._write(method, args, kwargs)
        else:
            result = getattr(real, method)(*args, **kwargs)
        # What the step gets out of the container, it may change.
        if method in _CHANGE_OTHERWISE or method in ("__getitem__", "get"):
            log.steps.enter(result, self._node, args[0] if args else -1)
        elif method not in _HAND_OUT_NOTHING and not isinstance(real, set):
            for key, value in list(real.items() if isinstance(real, dict) else enumerate(real)):
                log.steps.enter(value, self._node, key)
        return result

    def _look_up(self, method: str, key: Any, default: Any = None) -> Any:
        """Where that tells nothing of other batches, as in `by_name[name].append(x)`. Otherwise `ABSENT`."""
        real, log, keys = self.real, self.log, (*self._keys, key)
        if keys in log.assigned_at:
            return real.get(key, ABSENT) if log.assigned_at[keys] == log.steps.position else ABSENT
        if key not in real:
            if method == "__getitem__":
                if getattr(real, "default_factory", None) is None:
                    return ABSENT
                default = real.default_factory()
            is_empty = type(default) in _TYPES and not default
            self._write("setdefault", (key, default), logged=(key, copy.copy(default) if is_empty else default))
            if not is_empty:
                log.assigned_at[keys] = None
                return ABSENT
        node = Node(real[key], self._node, key)
        is_wanted = type(node.obj) in _TYPES and (log.is_to_be_merged or walk.is_long(node))
        return ContainerStandIn(node, log, keys) if is_wanted else ABSENT

    def _write(self, method: str, args: tuple[Any, ...], kwargs: Any = None, logged: Any = None) -> Any:
        real, length = self.real, len(self.real)
        way_back = _way_back(real, method, args)
        result = getattr(real, method)(*args, **kwargs or {})
        self.log.note_write(
            way_back, 0 if self._keys else len(real) - length, self._keys, method, logged or args, kwargs
        )
        return result


def _escaped(value: Any) -> Any:
    return value.let_escape() if type(value) is ContainerStandIn else value


def _forwarding(method: str) -> Callable[..., Any]:
    return lambda self, *args: self._call(method, *args) if hasattr(self.real, method) else NotImplemented


for _name in {*_HAND_OUT_NOTHING, *_CHANGE_OTHERWISE, "__getitem__", *(f"__{each}__" for each in _OPERATORS)}:
    if _name.startswith("__") and _name not in vars(ContainerStandIn):
        setattr(ContainerStandIn, _name, _forwarding(_name))


def _way_back(container: Any, method: str, args: tuple[Any, ...]) -> Callable[[], Any]:
    if type(container) in (list, deque) and method in ("append", "extend") and not getattr(container, "maxlen", 0):
        return partial(_cut_to, container, len(container))
    if type(container) is set and method in ("add", "update"):
        return partial(container.difference_update, set(args if method == "add" else args[0]) - container)
    if isinstance(container, dict) and method in ("__setitem__", "setdefault", "update"):
        keys = args[:1] if method != "update" else args[0] if type(container) is Counter else dict(args[0])
        return partial(_assign, container, {key: container.get(key, ABSENT) for key in keys})
    return partial(walk.fill, container, copy.copy(container))


def _cut_to(container: Any, length: int) -> None:
    while len(container) > length:
        container.pop()


def _assign(container: Any, entries: dict[Any, Any]) -> None:
    for key, value in entries.items():
        Node(container, None, "").put(key, value)
