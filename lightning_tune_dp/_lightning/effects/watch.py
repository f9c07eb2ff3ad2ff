"""The user's objects over a stretch of time. What is large, or a module's variable, sleeps until it is touched."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_tune_dp._lightning.effects import tripwires, walk
from lightning_tune_dp._lightning.effects.stand_ins import Log, real_of
from lightning_tune_dp._lightning.effects.walk import Address, Node
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._upstream import replaced

Follower = Callable[[list[Node]], None]
"""It is given the objects that have come within a step's reach."""


def held_by(trainer: Trainer) -> dict[str, object]:
    """The user's objects, under the names by which messages call them."""
    found: dict[str, object] = {"model": trainer.lightning_module, "datamodule": getattr(trainer, "datamodule", None)}
    for number, callback in enumerate(callbacks_of(trainer)):
        name = type(callback).__name__
        found[f"{name}#{number}" if name in found else name] = callback
    return found | {"trainer": trainer}


def is_kept_by_lightning(trainer: Trainer) -> Callable[[Node], bool]:
    kept = {id(each): each for each in kept_by_lightning(trainer).values()}
    return lambda node: id(node.obj) in kept


def kept_by_lightning(trainer: Trainer) -> dict[str, object]:
    """The user may refer to these, but they are meant to change, and a checkpoint has them."""
    optimizers = {f"optimizers[{number}]": each for number, each in enumerate(trainer.optimizers)}
    configs = enumerate(trainer.lr_scheduler_configs)
    return optimizers | {f"schedulers[{number}]": each.scheduler for number, each in configs}


class Watch:
    def __init__(
        self, roots: Mapping[str, object], leaves_out: Callable[[Node], bool], position: int | None = None
    ) -> None:
        self.roots = dict(roots)
        self.position = position
        """That of the batch that is running. Outside a batch nothing wakes."""
        self.followers: list[Follower] = []
        self.logs: list[Log] = []
        """Of the stand-ins that are in place."""
        self.woken: list[Address] = []
        self.after_waking: Callable[[], None] = lambda: None
        self._leaves_out = leaves_out
        self._is_asleep: dict[tuple[int, str], bool] = {}
        self._constants: dict[int, object] = {}
        self._variables: list[dict[str, Any]] = []
        self._wires, self._pid = ExitStack(), os.getpid()

    def close(self) -> None:
        self._wires.close()

    @contextmanager
    def of_batch(self, position: int) -> Iterator[None]:
        for variables in self._variables:
            tripwires.rearm(variables)
        with replaced(self, "position", position):
            yield

    def walk(
        self, start: list[Node], seen: dict[int, Node], passes_over: Callable[[Node], bool], *, is_first: bool = False
    ) -> Iterator[Node]:
        """Through all that is awake. The first follower decides what may sleep."""
        drowsy: defaultdict[Node, list[str]] = defaultdict(list)

        def is_out_of_reach(node: Node) -> bool:
            if (parent := node.parent) is not None and parent.is_namespace:
                slot = id(parent.obj), node.key
                if is_first and slot not in self._is_asleep and _may_sleep(node):
                    self._is_asleep[slot] = True
                    drowsy[parent].append(node.key)
                if self._is_asleep.get(slot):
                    return True
            if is_first and node.kind is walk.Kind.TUPLE and walk.is_long(node) and walk.is_constant(node.obj):
                self._constants[id(node.obj)] = node.obj
            return id(node.obj) in self._constants or self._leaves_out(node) or passes_over(node)

        yield from walk.walk(start, seen, is_out_of_reach)
        for parent, keys in drowsy.items():
            listeners = {key: partial(self._trip, parent, key) for key in keys}
            self._wires.enter_context(tripwires.laid(parent.obj, listeners))
            self._variables += [parent.obj] if parent.key is walk.GLOBALS else []

    def _trip(self, namespace: Node, key: str) -> None:
        if self.position is not None and self._is_asleep[id(namespace.obj), key] and os.getpid() == self._pid:
            self.wake(namespace, key)

    def wake(self, namespace: Node, key: str) -> None:
        if namespace.is_namespace and self._is_asleep.get((id(namespace.obj), key)):
            self._is_asleep[id(namespace.obj), key] = False
            self.woken.append(Node(None, namespace, key).address)
            for follower in self.followers:  # each anew, since the one before may have put a stand-in there
                follower([Node(namespace.read().get(key), namespace, key)])
            self.after_waking()

    def enter(self, obj: Any, parent: Node, key: Any) -> None:
        """For what a stand-in has handed out."""
        for follower in self.followers if walk.can_change(obj) else ():
            follower([Node(obj, parent, key)])

    def notice(self, nodes: list[Node]) -> None:
        """Of another walk, which may have found what a step or a hook has made since."""

    def find(self, keys: tuple[Any, ...], saved: Mapping[int, Node] | None = None) -> Node:
        """By an address, as things are or as they were `saved`. It wakes what lies on the way."""
        node = Node(self.roots[keys[0]], None, keys[0])
        for key in keys[1:]:
            self.wake(node := (saved or {}).get(id(node.obj), node), key)
            node = node.child(key)
            node = Node(real_of(node.obj), node.parent, node.key)
        return (saved or {}).get(id(node.obj), node)


def _may_sleep(node: Node) -> bool:
    """A loop over `vars(obj)` trips no wire. People write those for plain objects, so these sleep only as a whole."""
    assert node.parent is not None
    if node.parent.key is walk.GLOBALS or issubclass(owner := type(node.owner), DataLoader):
        return True
    is_a_root = len(list(node.lineage())) == 3
    can_have_wires = is_a_root or issubclass(owner, nn.Module | Dataset)
    return can_have_wires and not (node.is_of_every_module or node.is_metric_state) and walk.is_costly(node.obj)
