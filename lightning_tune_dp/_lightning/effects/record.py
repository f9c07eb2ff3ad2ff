"""The one record of what the user's code changes: it saves what a watch can reach, compares, and puts back."""

import operator
import sys
from collections.abc import Callable, Iterator
from types import BuiltinMethodType
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from lightning_tune_dp._lightning.effects import copies, kinds, stand_ins, walk
from lightning_tune_dp._lightning.effects.copies import Saved
from lightning_tune_dp._lightning.effects.kinds import Kind, kind_of
from lightning_tune_dp._lightning.effects.stand_ins import Log, real_of
from lightning_tune_dp._lightning.effects.walk import ABSENT, Node
from lightning_tune_dp._lightning.effects.watch import Watch
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport.digests import digest
from lightning_tune_dp._upstream import is_seam

WHOLE, STATE = sys.intern("<whole>"), sys.intern("<state>")
"""The keys of a change to a container as a whole, and of one to what has no parts."""
DEVICE = sys.intern("<device>")
"""The key of a parameter's move."""


class Change(NamedTuple):
    node: Node
    key: Any
    old: Any
    """For `STATE`, what was saved."""
    new: Any

    @property
    def place(self) -> Node:
        return self.node if self.key is WHOLE or self.key is STATE else Node(self.new, self.node, self.key)

    @property
    def is_of_a_handle(self) -> bool:
        """Such as a file that was opened, which is no result."""
        return self.key is not STATE and kinds.is_a_handle(real_of(self.old if self.new is None else self.new))

    @property
    def is_of_batch_norm(self) -> bool:
        return self.place.is_a_running_statistic

    @property
    def is_of_a_metric(self) -> bool:
        return any(node.is_metric_state for node in self.place.lineage())


class Record:
    def __init__(
        self,
        watch: Watch,
        save: Callable[[Node], Saved | None],
        *,
        stands_in: Callable[[Node], bool] | None = None,
        is_append_only: Callable[[Node], bool] = lambda node: False,
        is_to_be_merged: bool = False,
        only_what_wakes: bool = False,
    ) -> None:
        """
        Args:
            watch: What it wakes later is saved then, before it can change.
            save: What to keep of an array or its like. None leaves that out.
            stands_in: Which containers and iterators to replace with stand-ins, until `close`.
            is_append_only: The long containers whose entries need not be walked.
            is_to_be_merged: Whether the stand-ins' logs are meant for other ranks.
            only_what_wakes: Whether to leave out all that is awake now.
        """
        self.nodes: dict[int, Node] = {}
        self.saved: dict[Node, Saved] = {}
        self.logs: list[Log] = []
        self._watch, self._save, self._stands_in, self._is_append_only = watch, save, stands_in, is_append_only
        self._is_to_be_merged, self._is_first = is_to_be_merged, not watch.followers
        self._stand_ins: dict[int, Any] = {}
        self._earlier_writes = {log: len(log.writes) for log in watch.logs}
        watch.followers.append(self.enter)
        if not only_what_wakes:
            self.enter(walk.roots(watch.roots))

    def enter(self, start: list[Node]) -> None:
        for node in self._watch.walk(start, self.nodes, self._passes_over, is_first=self._is_first):
            if copies.has_state(node) and (saved := self._save(node)) is not None:
                self.saved[node] = saved

    def find(self, keys: tuple[Any, ...]) -> Node:
        """What was at that address when the record began."""
        return self._watch.find(keys, self.nodes)

    def forget(self, root: str) -> None:
        if root in self._watch.roots:
            self.nodes = {key: node for key, node in self.nodes.items() if [*node.lineage()][-1].key != root}
            self.saved = {node: saved for node, saved in self.saved.items() if id(node.obj) in self.nodes}

    def _is_shallow(self, node: Node) -> bool:
        """Whether its entries are results, which are only added to."""
        if node.kind not in kinds.CONTAINERS or not node.obj:
            return False
        has_counts = node.is_metric_state and not isinstance(node.obj, dict)  # a collection's groups are in a dict
        return has_counts or (walk.is_long(node) and self._is_append_only(node))

    def _passes_over(self, node: Node) -> bool:
        if id(node.obj) not in self.nodes and self._is_shallow(node):
            self.nodes[id(node.obj)], node.content = node, node.read()
            return True
        if self._stands_in is None:
            return False
        if node.parent is not None and _can_be_assigned(node):
            if (stand_in := self._stand_in_for(node)) is not None:
                node.parent.put(node.key, stand_in)
            return stand_in is not None
        if type(stand_in := self._stand_ins.get(id(node.obj))) is stand_ins.ContainerStandIn:
            stand_in.let_escape()
            return True
        return False

    def _stand_in_for(self, node: Node) -> Any:
        """None if it is to stay as it is."""
        obj = node.obj
        made: Any = None
        if id(obj) in self._stand_ins or id(obj) in self.nodes or self._stands_in is None:
            return self._stand_ins.get(id(obj))
        if type(obj) is tuple and not walk.is_long(node):
            members = [Node(each, node, index) for index, each in enumerate(obj)]
            replaced = list(map(self._stand_in_for, members))
            if any(each is not None for each in replaced):
                made = self._stand_ins[id(obj)] = stand_ins.TupleStandIn.of(obj, replaced)
                self.enter([member for member, each in zip(members, replaced, strict=True) if each is None])
        elif type(obj) is BuiltinMethodType:
            of = self._stand_in_for(Node(obj.__self__, node, "__self__"))
            made = None if of is None else stand_ins.MethodStandIn(obj, of)
        elif stand_ins.can_stand_in_for(node) and self._stands_in(node):
            self.logs.append(log := Log(node, self._watch, is_to_be_merged=self._is_to_be_merged))
            self._watch.logs.append(log)
            made = self._stand_ins[id(obj)] = stand_ins.make(node, log)
        return made

    def changes(self, among: list[Node] | None = None) -> Iterator[Change]:
        """Other than those in the stand-ins' logs."""
        yield from changes_among(list(self.nodes.values()) if among is None else among)
        yield from self.changes_of_state(list(self.saved) if among is None else [])

    def changes_of_state(self, among: list[Node]) -> Iterator[Change]:
        for node in among:
            if (saved := self.saved.get(node)) is not None and not saved.holds_for(node):
                yield Change(node, STATE, saved, node.obj)

    def results(self, among: list[Node] | None = None) -> list[Change]:
        """The changes that a result could depend on, other than those of metric objects."""
        found = [Change(log.node, WHOLE, None, log.node.obj) for log in self.logs if log.is_bypassed]
        return found + [each for each in self.changes(among) if not (self._is_void(each) or each.is_of_a_metric)]

    def _is_void(self, change: Change) -> bool:
        is_array = kind_of(type(change.old)) is kind_of(type(change.new)) is Kind.ARRAY
        is_equal = is_array and not _is_a_move(change) and digest(change.old) == digest(change.new)
        return change.is_of_a_handle or is_equal

    def undo(self) -> list[str]:
        """Puts everything back, and closes. Returns the names of what has changed and cannot be put back."""
        bypassed = [log for log in self.logs if log.is_bypassed]
        lost = put_all_back(list(self.changes()))
        for log in self._watch.logs:
            log.rewind(self._earlier_writes.get(log, 0))
        for log in bypassed:
            if log.at_first is not None:
                walk.fill(log.node.obj, log.at_first)
            elif not log.escaped:
                lost.append(log.node.name)
        self.close()
        return lost

    def close(self) -> None:
        """Takes the stand-ins out, also where the step has put them."""
        if self.enter not in self._watch.followers:
            return
        self._watch.followers.remove(self.enter)
        for log in self.logs:
            log.is_open = False
            self._watch.logs.remove(log)
        if not self.logs:
            return
        kept = [Node(write.args, log.node, "") for log in self.logs for write in log.writes]
        start = [*(Node(node.obj, node.parent, node.key) for node in self.nodes.values()), *kept]
        successors: dict[int, Any] = {}
        for node in list(self._watch.walk(start, {}, self._is_shallow)):
            content = node.content if type(node.content) in (dict, list) else ()
            for key, value in content.items() if type(content) is dict else enumerate(content):
                if stand_ins.is_closed(value):
                    node.put(key, successors.setdefault(id(value), value.successor()))


def _can_be_assigned(node: Node) -> bool:
    """As against a member of a tuple, or what a stand-in has handed out."""
    assert node.parent is not None
    if type(content := node.parent.content) is dict:
        return content.get(node.key) is node.obj
    return type(content) is list and type(node.key) is int and content[node.key] is node.obj


def put_all_back(changes: list[Change]) -> list[str]:
    """Returns the names of what cannot be.

    A new handle stays, since opening it again may do harm, as to a log. But one to data goes with its holder's other
    changes: code that finds it would not set again what it had set along with it. A module that was moved
    stays where it is, with its buffers, since `to` moves its parameters in place.
    """
    holders = {each.node for each in changes if not each.is_of_a_handle}
    for each in changes:
        is_new = each.is_of_a_handle and not kinds.is_a_handle(each.old)
        if is_new and (
            kinds.is_a_file_to_read(each.new) or (each.node in holders and kinds.is_a_handle_to_data(each.new))
        ):
            assign(each.node, each.key, each.old)
        elif _is_a_move(each) and each.node.is_of_every_module:
            each.old.data = each.old.data.to(each.new.device)
    return [each.place.name for each in changes if not put_back(each)]


def _is_a_move(change: Change) -> bool:
    are_tensors = type(change.old) is type(change.new) is torch.Tensor
    return are_tensors and change.old.is_cuda != change.new.is_cuda


def put_back(change: Change) -> bool:
    if change.key is STATE and change.old.copy is None:
        return False
    if not change.is_of_a_handle:
        assign(change.node, change.key, change.old.copy if change.key is STATE else change.old)
    return True


def assign(node: Node, key: Any, value: Any) -> None:
    if key is STATE:
        copies.put_back(node, value)
    elif key is WHOLE:
        walk.fill(node.obj, value)
    elif key is DEVICE:
        node.obj.data = node.obj.data.to(value)
    else:
        node.put(key, value)


def changes_among(nodes: list[Node]) -> Iterator[Change]:
    """In what they refer to, since a walk came by."""
    for node in nodes:
        if (before := node.content) is not None and not holds(now := node.read(), before):
            yield from changes_in(node, before, now)


def changes_in(node: Node, before: Any, now: Any) -> Iterator[Change]:
    """An entry that was deleted from a dict, or moved, could not be put back in its place by itself."""
    if type(now) is not dict or (
        node.kind is Kind.MAPPING and not node.is_namespace and list(now)[: len(before)] != [*before]
    ):
        yield Change(node, WHOLE, before, now)
        return
    for key in before | now:
        old, new = before.get(key, ABSENT), now.get(key, ABSENT)
        if not (_is_same(old, new) or _is_not_the_users(node, old) or _is_not_the_users(node, new)):
            yield Change(node, key, old, new)


def _is_not_the_users(holder: Node, value: Any) -> bool:
    """We wrap hooks. FSDP adds its own as it goes, and swaps its shards in and out."""
    is_a_hook = holder.is_of_every_module and holder.key not in torch_internals.TABLES
    return is_seam(value) or isinstance(value, DTensor) or (is_a_hook and torch_internals.is_a_hook_of_fsdp(value))


def holds(one: Any, other: Any) -> bool:
    """Whether two containers have the same entries."""
    if len(one) != len(other) or isinstance(one, set):
        return len(one) == len(other) and bool(one == other)
    sides = [(one, other), (one.values(), other.values())] if isinstance(one, dict) else [(one, other)]
    return all(all(map(operator.is_, *side)) or all(map(_is_same, *side)) for side in sides)


def _is_same(old: Any, new: Any) -> bool:
    if real_of(old) is real_of(new):
        return True
    return type(old) is type(new) and walk.is_constant(old) and walk.is_constant(new) and (old == new) is True
