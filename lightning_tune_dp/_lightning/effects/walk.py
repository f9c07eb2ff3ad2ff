"""The one walk over the objects that the user holds, and reading and writing what each of them refers to."""

import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import Metric, MetricCollection

from lightning_tune_dp._lightning.effects import kinds, tripwires
from lightning_tune_dp._lightning.effects.kinds import Kind, kind_of
from lightning_tune_dp._ranks.internals import torch_internals, torchmetrics_internals
from lightning_tune_dp._ranks.process.ownership import is_users
from lightning_tune_dp._ranks.transport import weak_references

ABSENT: Any = object()
VARS, GLOBALS = "<vars>", "<globals>"
"""The keys that lead to a dict of attributes, and to one of a module's variables."""
_NTH, _TARGET = "<nth>", "<target>"
_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_OF_A_LOADER = ("dataset", "collate_fn", "sampler", "batch_sampler")
_OF_A_WRAPPER = ("__self__", "__func__", "fget", "func", "args", "keywords")
_PLAIN = {type(None), bool, int, float, str, bytes}


class Address(NamedTuple):
    """Finds the same object in another process."""

    keys: tuple[Any, ...]
    name: str
    """As the user would type it, such as `model.outputs['a']`."""


class Node:
    """An object, and the way by which it was reached."""

    __slots__ = ("content", "key", "kind", "obj", "parent")

    def __init__(self, obj: Any, parent: "Node | None", key: Any) -> None:
        self.obj, self.parent, self.key, self.kind = obj, parent, key, kind_of(type(obj))
        self.content: Any = None
        """What `read` gave when the walk came by."""

    @property
    def is_namespace(self) -> bool:
        return self.key is VARS or self.key is GLOBALS

    @property
    def holds_attributes(self) -> bool:
        return self.is_namespace or (
            type(self.key) is str and self.key == torch_internals.BUFFERS and self.is_of_every_module
        )

    @property
    def owner(self) -> Any:
        """The object of which this is an attribute, or None."""
        return self.parent.parent.obj if self.parent and self.parent.parent and self.parent.key is VARS else None

    @property
    def is_of_every_module(self) -> bool:
        """As the dicts of a layer's parameters and hooks are."""
        return isinstance(self.owner, nn.Module) and self.key in kinds.OF_EVERY_MODULE

    @property
    def is_metric_state(self) -> bool:
        if issubclass(type(owner := self.owner), Metric | MetricCollection) and not self.is_of_every_module:
            return torchmetrics_internals.is_state(owner, self.key)
        return False

    @property
    def is_a_running_statistic(self) -> bool:
        """One of BatchNorm's own three buffers. A subclass may have others."""
        is_named_so = type(self.key) is str and self.key in _RUNNING_STATISTICS
        return is_named_so and self.parent is not None and torch_internals.is_batch_norm(self.parent.owner)

    def lineage(self) -> Iterator["Node"]:
        """Itself first, and its root last."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    @property
    def address(self) -> Address:
        return Address(tuple(node.portable_key() for node in self.lineage())[::-1], self.name)

    def portable_key(self) -> Any:
        """A key such as a layer is another object in each process."""
        if self.parent is None or self.parent.kind is not Kind.MAPPING or is_constant(self.key):
            return self.key
        return _NTH, next((at for at, key in enumerate(self.parent.content or ()) if key is self.key), -1)

    @property
    def name(self) -> str:
        parent, key = self.parent, self.key
        if parent is None or parent.key is GLOBALS or self.kind is Kind.CELL:
            return str(key)
        if self.kind is Kind.CLASS and (parent.kind is Kind.CLASS or key == "__class__"):
            return str(self.obj.__name__)
        is_unnamed = self.is_namespace or parent.kind in (Kind.CELL, Kind.WEAK_REFERENCE)
        if is_unnamed or (self.is_of_every_module and key in torch_internals.TABLES):
            return parent.name
        is_item = parent.kind in (Kind.MAPPING, Kind.SEQUENCE, Kind.TUPLE) and not parent.is_namespace
        return f"{parent.name}[{key!r}]" if is_item and not parent.is_of_every_module else f"{parent.name}.{key}"

    def read(self) -> Any:
        """A shallow copy of what can be assigned in it: a dict, a list or a set. None if there is no such thing."""
        obj, kind = self.obj, self.kind
        if kind is Kind.MAPPING:
            return self._read_namespace() if self.holds_attributes else dict(obj.items())
        if kind is Kind.SEQUENCE or kind is Kind.SET:
            return list(obj) if kind is Kind.SEQUENCE else set(obj)
        if kind is Kind.OBJECT and isinstance(obj, torch.jit.ScriptModule):
            held = torch_internals.scripted_attributes(obj).items()  # of a list, each look gives a new copy
            return {name: each for name, each in held if is_constant(each) or isinstance(each, torch.Tensor)}
        if kind is Kind.OBJECT:
            content = {"__class__": type(obj)}
            for name in kinds.slots_of(type(obj)):
                with suppress(AttributeError):  # a `__getattr__` would make up what is not there
                    content[name] = object.__getattribute__(obj, name)
            return content
        if kind is Kind.CLASS:
            return {name: value for name, value in vars(obj).items() if _is_variable(name) or callable(value)}
        if kind is Kind.CELL:
            with suppress(ValueError):  # not assigned yet
                return {"cell_contents": obj.cell_contents}
            return {}
        if isinstance(obj, nn.Parameter):
            return torch_internals.switches_of(obj)
        return dict(vars(obj)) if type(obj) is torch.Tensor else None

    def _read_namespace(self) -> dict[str, Any]:
        assert self.parent is not None
        found, owner = tripwires.copy_without(self.obj), type(self.parent.obj)
        if self.key is GLOBALS:
            return {name: value for name, value in found.items() if _is_variable(name)}
        if issubclass(owner, DataLoader):
            return {name: found[name] for name in _OF_A_LOADER if name in found}
        for name in kinds.hidden_in(owner).intersection(found):
            del found[name]
        return found

    def links(self) -> dict[Any, Any]:
        """What it refers to for good."""
        obj, kind = self.obj, self.kind
        if kind is Kind.OBJECT and isinstance(obj, torch.jit.ScriptModule):
            return dict(obj.named_children())
        if kind is Kind.OBJECT or (kind in kinds.CONTAINERS and kinds.can_hold_state(type(obj))):
            return {VARS: object.__getattribute__(obj, "__dict__")} if type(obj).__dictoffset__ else {}
        if kind is Kind.TUPLE or kind is Kind.CLASS:
            return dict(enumerate(obj if kind is Kind.TUPLE else obj.__bases__))
        if kind is Kind.ARRAY:
            return dict(enumerate(obj.flat)) if isinstance(obj, np.ndarray) and obj.dtype == object else {}
        if kind is Kind.FUNCTION:
            found = dict(zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True))
            found |= {"__defaults__": obj.__defaults__, "__kwdefaults__": obj.__kwdefaults__, VARS: vars(obj)}
            home = sys.modules.get(obj.__globals__.get("__name__"))  # a decorator's wrapper has a library's
            return found | {GLOBALS: obj.__globals__} if home is None or is_users(home) else found
        if kind is Kind.WRAPPER:
            return {name: getattr(obj, name) for name in _OF_A_WRAPPER if hasattr(type(obj), name)}
        if kind is Kind.WEAK_REFERENCE:
            return {_TARGET: weak_references.target_of(obj)}
        return {GLOBALS: vars(obj)} if kind is Kind.MODULE else {}

    def child(self, key: Any) -> "Node":
        """For a key of an `Address`. It goes by the saved content if there is one."""
        if (content := self.content) is None:
            content = self.obj if self.kind in kinds.CONTAINERS and not self.is_namespace else self.read()
        if type(key) is tuple and key[:1] == (_NTH,):
            key = list(content)[key[1]]
        for link, value in self.links().items():
            if link == key:
                return Node(value, self, link)
        return Node(content[key], self, key)

    def put(self, key: Any, value: Any) -> None:
        """Past any `__setattr__` of the user's. `ABSENT` deletes."""
        obj = self.obj
        if self.kind in kinds.CONTAINERS:
            assign, delete = operator.setitem, operator.delitem
        elif issubclass(type(obj), torch.jit.ScriptModule):
            assign, delete = setattr, delattr  # type: ignore[assignment]
        else:
            base = type if self.kind is Kind.CLASS else object
            assign, delete = base.__setattr__, base.__delattr__  # type: ignore[assignment]
        if value is ABSENT:
            with suppress(KeyError, AttributeError):
                delete(obj, key)
        else:
            assign(obj, key, value)


def _is_variable(name: str) -> bool:
    return not name.startswith(("__", "_abc_", "@"))


def is_constant(value: Any) -> bool:
    kind = kind_of(type(value))
    return kind is Kind.CONSTANT or (kind is Kind.TUPLE and all(map(is_constant, value)))


def can_change(value: Any) -> bool:
    kind = kind_of(type(value))
    if kind is Kind.TUPLE:
        return not _PLAIN.issuperset(map(type, value))
    if kind is Kind.FUNCTION or kind is Kind.MODULE:
        return is_users(value)
    return kinds.can_hold_state(value) if kind is Kind.CLASS else kind is not Kind.CONSTANT and kind is not Kind.OUTSIDE


def fill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in content.items():  # a Counter's `update` would add
            container[key] = value
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)


def walk(start: Iterable[Node], seen: dict[int, Node], passes_over: Callable[[Node], bool]) -> Iterator[Node]:
    """Breadth first, so that what can be reached in two ways has the shorter name.

    `passes_over` is asked about each way to an object.
    """
    waiting = deque(node for node in start if can_change(node.obj))
    while waiting:
        node = waiting.popleft()
        if passes_over(node) or id(node.obj) in seen:
            continue
        seen[id(node.obj)] = node
        node.content = node.read()
        yield node
        for parts in (_without_unused_tables(node, seen) if node.key is VARS else node.content, node.links()):
            if parts and type(parts) is not set:
                values = parts.values() if type(parts) is dict else parts
                if not _PLAIN.issuperset(map(type, values)):
                    items = parts.items() if type(parts) is dict else enumerate(parts)
                    waiting += [Node(value, node, key) for key, value in items if can_change(value)]


def _without_unused_tables(namespace: Node, seen: dict[int, Node]) -> Any:
    """Each layer has a dozen empty dicts for hooks, which would be most of a walk. They are only noted as `seen`."""
    assert namespace.parent is not None
    if not issubclass(type(namespace.parent.obj), nn.Module):
        return namespace.content
    rest = {}
    for key, value in namespace.content.items():
        if key not in kinds.OF_EVERY_MODULE or type(value) not in (dict, OrderedDict) or value:
            rest[key] = value
        elif id(value) not in seen:
            seen[id(value)] = table = Node(value, namespace, key)
            table.content = {}
    return rest


def walk_data(objects: Mapping[str, object]) -> Iterator[Node]:
    """Not into code, nor into a container that is as long as a dataset."""
    return walk(roots(objects), {}, lambda node: is_code(node) or (is_long(node) and len(node.obj) > 50_000))


def is_code(node: Node) -> bool:
    return node.kind in (Kind.CLASS, Kind.FUNCTION, Kind.MODULE)


def is_long(node: Node) -> bool:
    return (
        (node.kind in kinds.CONTAINERS or node.kind is Kind.TUPLE)
        and len(node.obj) > 64
        and not (node.is_namespace or node.is_of_every_module)
    )


def is_costly(value: Any) -> bool:
    """To save. Layers and code are saved anyway, and do not count."""
    found = False

    def is_apart(node: Node) -> bool:
        nonlocal found
        is_large = node.kind is Kind.ARRAY and elements_in(node.obj) > 2**14
        found |= is_long(node) or is_large or node.kind in (Kind.SEALED, Kind.ITERATOR)
        found |= issubclass(type(node.obj), torch.utils.data.Dataset | DataLoader)
        return found or is_code(node) or issubclass(type(node.obj), nn.Module)

    return next(islice(walk([Node(value, None, "")], {}, is_apart), 128, None), None) is not None or found


def elements_in(array: Any) -> int:
    if isinstance(array, torch.Tensor):
        return 0 if nn.parameter.is_lazy(array) else array.numel()
    return int(array.size)


def roots(objects: Mapping[str, object]) -> list[Node]:
    return [Node(obj, None, name) for name, obj in objects.items()]
