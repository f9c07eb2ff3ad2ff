"""A look at the user's objects that is cheap enough for every step: it compares identities, lengths and versions.

A `Record` walks and copies everything, and is for rehearsals. This is for the steps between them, which should change
nothing but the ends of lists.
"""

import operator
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch

from lightning_tune_dp._lightning.effects import copies, kinds, record, stand_ins, walk
from lightning_tune_dp._lightning.effects.kinds import Kind
from lightning_tune_dp._lightning.effects.walk import Node
from lightning_tune_dp._lightning.effects.watch import Watch
from lightning_tune_dp._ranks.internals.autograd_internals import version_of
from lightning_tune_dp._upstream import is_seam

_LONG, _SMALL = 256, 2**16


class _Container:
    """It has a copy, which is kept up in proportion to what is added."""

    def __init__(self, node: Node) -> None:
        self.node, self.obj, self.copy = node, node.obj, self._entries(node.obj)
        self.is_a_list = node.kind is Kind.SEQUENCE and getattr(node.obj, "maxlen", None) is None

    @staticmethod
    def _entries(obj: Any) -> Any:
        return dict(obj.items()) if isinstance(obj, dict) else set(obj) if isinstance(obj, set) else list(obj)

    def added(self) -> list[Any] | None:
        """None if it has changed in another way. Of a long one only the ends are compared."""
        obj, copy = self.obj, self.copy
        if len(obj) < len(copy) or (len(obj) > len(copy) and not self.is_a_list):
            return None
        if type(copy) is not list:
            return [] if len(copy) > _LONG or record.holds(obj, copy) else None
        is_kept = obj[0] is copy[0] and obj[len(copy) - 1] is copy[-1] if len(copy) > _LONG else _begin_alike(obj, copy)
        return [obj[at] for at in range(len(copy), len(obj))] if is_kept else None

    def catch_up(self) -> Iterable[Any]:
        """Returns the entries that may be new."""
        if (added := self.added()) is None:
            self.copy = self._entries(self.obj)
            return self.copy.values() if type(self.copy) is dict else self.copy
        if added:
            self.copy += added
        return added


class _Class:
    """Reading one filters its entries by their names, which takes far longer than comparing them all."""

    def __init__(self, node: Node) -> None:
        self.node, self._values = node, list[Any]()

    def is_as_it_was(self) -> bool:
        now = vars(self.node.obj).values()
        return len(now) == len(self._values) and _begin_alike(now, self._values)

    def catch_up(self) -> None:
        if not self.is_as_it_was():
            self.node.content, self._values = self.node.read(), list(vars(self.node.obj).values())


class Glance:
    def __init__(self, watch: Watch, others: Iterable[Node] = ()) -> None:
        """`others` are dicts that the watch leaves out."""
        self._watch, self._others = watch, list(others)
        self.renew()

    def renew(self) -> None:
        self._seen: dict[int, Node] = {}
        nodes = [*self._watch.walk(walk.roots(self._watch.roots), self._seen, self._passes_over), *self._others]
        self._watch.notice(nodes)
        tables = {node: _is_a_table(node) for node in nodes if node.kind in kinds.CONTAINERS}
        self._tables = [node for node, is_a_table in tables.items() if is_a_table]
        self._dicts = [node.obj for node in self._tables]
        self._containers = [_Container(node) for node, is_a_table in tables.items() if not is_a_table]
        self._holders = [node for node in nodes if _has_slots(node)]
        self._classes = [_Class(node) for node in nodes if node.kind is Kind.CLASS]
        arrays = [node for node in nodes if node.kind is Kind.ARRAY and copies.has_state(node)]
        arrays = [node for node in arrays if not node.is_a_running_statistic]
        self._tensors = [node for node in arrays if type(node.obj) in (torch.Tensor, torch.nn.Parameter)]
        small = (node for node in arrays if walk.elements_in(node.obj) <= _SMALL and not hasattr(node.obj, "to_local"))
        self._small = [node for node in small if not getattr(node.obj, "requires_grad", False)]
        self._small += [node for node in nodes if node.kind is Kind.GENERATOR]
        self._saved: dict[Node, tuple[Any, copies.Saved]] = {}
        self._rest: dict[Node, copies.Saved] = {}
        self._values = self._all_values()

    def walk_anew(self, more: Mapping[str, object]) -> list[Node]:
        """What it has in sight, and `more` objects, each with what it refers to now."""
        return list(self._watch.walk(walk.roots({**self._watch.roots, **more}), {}, self._passes_over))

    def _passes_over(self, node: Node) -> bool:
        return node.is_metric_state or (
            node.parent is not None and node.parent.kind in kinds.CONTAINERS and walk.is_long(node.parent)
        )

    def _all_values(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._dicts)))

    def take(self) -> None:
        """Before a step. The hooks may have changed anything since the last one."""
        values = self._all_values()
        if not (len(values) == len(self._values) and _begin_alike(values, self._values)):
            known = set(map(id, self._values))
            if any(self._is_worth_a_walk(each) for each in values if id(each) not in known):
                self.renew()
        entries = [entry for container in self._containers for entry in container.catch_up()]
        if any(isinstance(each, torch.nn.Module) and id(each) not in self._seen for each in entries):
            self.renew()
        self._values, self._copies = self._all_values(), list(map(dict.copy, self._dicts))
        for node in self._holders:
            node.content = node.read()
        for each in self._classes:
            each.catch_up()
        self._writes = {log: len(log.writes) for log in self._watch.logs}
        self._versions, self._rest = [version_of(node.obj) for node in self._tensors], {}
        for node in self._small:
            if (mark := _mark_of(node)) != self._saved.get(node, (None,))[0]:
                self._saved[node] = mark, copies.copy_of(node)

    def copy_the_rest(self, *, with_weights: bool = True) -> None:
        """Before code that has never run. Its writes to `.data` would not show in a large tensor, or on a card."""
        for node, version in zip(self._tensors, self._versions, strict=True):
            is_covered = node in self._rest or (node in self._saved and not node.obj.is_cuda)
            is_wanted = with_weights or not isinstance(node.obj, torch.nn.Parameter)
            if is_wanted and not is_covered and version_of(node.obj) == version:
                self._rest[node] = copies.copy_of(node, on_the_host=True)

    def _is_worth_a_walk(self, value: Any) -> bool:
        is_a_holder = walk.can_change(value) and kinds.kind_of(type(value)) is not Kind.ARRAY
        return is_a_holder and not is_seam(value) and id(value) not in self._seen

    def take_appended(self) -> dict[str, list[Any]]:
        """Takes the new entries out of the lists."""
        found = {}
        for container in self._containers:
            if len(container.obj) > len(container.copy) and (added := container.added()):
                found[container.node.name] = added
                for _ in added:
                    container.obj.pop()
        for log, count in self._written():  # a stand-in has noted them
            writes = log.writes[count:]
            if all(write.method in ("append", "extend") and not write.keys for write in writes):
                runs = (write.args[0] if write.method == "extend" else write.args for write in writes)
                found[log.node.name] = list(chain.from_iterable(runs))
                log.rewind(count)
        return found

    def _written(self) -> list[tuple[stand_ins.Log, int]]:
        counts = ((log, self._writes.get(log, 0)) for log in self._watch.logs)
        return [(log, count) for log, count in counts if len(log.writes) > count]

    def append(self, entries: dict[str, list[Any]]) -> None:
        if entries:
            lists: dict[str, Any] = {each.node.name: each.obj for each in self._containers if each.is_a_list}
            lists |= {log.node.name: stand_ins.make(log.node, log) for log in self._watch.logs}
            for name, added in entries.items():
                lists[name].extend(added)

    def changes(self) -> list[record.Change]:
        """Since `take`."""
        return [each for each in self._changes_with_handles() if not each.is_of_a_handle]

    def _changes_with_handles(self) -> list[record.Change]:
        found, values = list[record.Change](), self._all_values()
        if not (len(values) == len(self._values) and _begin_alike(values, self._values)):
            for node, before in zip(self._tables, self._copies, strict=True):
                if not (len(before) == len(node.obj) and _begin_alike(dict.values(node.obj), before.values())):
                    found += record.changes_in(node, Node(before, node.parent, node.key).read(), node.read())
        for node in [*self._holders, *(each.node for each in self._classes if not each.is_as_it_was())]:
            found += record.changes_in(node, node.content, node.read())
        found += [
            record.Change(each.node, record.WHOLE, each.copy, each.obj)
            for each in self._containers
            if each.added() != []
        ]
        changed = [node for node, old in zip(self._tensors, self._versions, strict=True) if version_of(node.obj) != old]
        changed += [node for node in self._small if _mark_of(node) != self._saved[node][0]]
        changed += [node for node, saved in self._rest.items() if not saved.holds_for(node)]
        for node in dict.fromkeys(changed):
            saved = self._rest.get(node) or self._saved.get(node, (None, copies.Saved()))[1]
            found.append(record.Change(node, record.STATE, saved, node.obj))
        found += [record.Change(log.node, record.WHOLE, None, log.node.obj) for log, _ in self._written()]
        return found

    def undo(self) -> list[str]:
        """Returns the names of what has changed and cannot be put back."""
        for log, count in self._written():
            log.rewind(count)
        return record.put_all_back(self._changes_with_handles())


def _is_a_table(node: Node) -> bool:
    """A dict whose values are all compared, in one pass with those of the others."""
    return (
        node.is_namespace
        or (node.is_of_every_module and node.kind is Kind.MAPPING)
        or (node.parent is None and type(node.obj) is dict)
    )


def _has_slots(node: Node) -> bool:
    if node.kind is Kind.OBJECT:
        return bool(kinds.slots_of(type(node.obj)))
    return node.kind is Kind.CELL and node.key != "__class__"


def _mark_of(node: Node) -> object:
    """A tensor on a card is not read, since the host would wait for it."""
    return version_of(node.obj) if getattr(node.obj, "is_cuda", False) else copies.mark_of(node).mark


def _begin_alike(one: Iterable[Any], other: Iterable[Any]) -> bool:
    return all(map(operator.is_, one, other))
