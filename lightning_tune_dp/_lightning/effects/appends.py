"""What each step adds at the end of lists and dicts, told from their lengths.

This is for steps that cannot be run again, and so cannot be given stand-ins.
"""

import operator
from collections.abc import Callable, Iterator
from itertools import compress, count, islice
from typing import Any

from lightning_tune_dp._lightning.effects import kinds, walk
from lightning_tune_dp._lightning.effects.kinds import Kind
from lightning_tune_dp._lightning.effects.walk import Node
from lightning_tune_dp._lightning.effects.watch import Watch


class Appends:
    def __init__(self, watch: Watch, is_append_only: Callable[[Node], bool]) -> None:
        """`is_append_only` says which long containers need not be looked into."""
        self.nodes: list[Node] = []
        self._containers: list[Any] = []
        self._lengths: list[int] = []
        self._watch, self._is_append_only = watch, is_append_only
        self._seen: dict[int, Node] = {}
        watch.followers.append(self._enter)
        self._enter(walk.roots(watch.roots))

    def _enter(self, start: list[Node]) -> None:
        for node in self._watch.walk(start, self._seen, self._passes_over):
            self._follow(node, is_new=False)

    def _passes_over(self, node: Node) -> bool:
        if node.kind not in kinds.CONTAINERS:
            return node.kind is Kind.ARRAY
        if (
            walk.is_long(node)
            and not node.is_metric_state
            and id(node.obj) not in self._seen
            and self._is_append_only(node)
        ):
            self._seen[id(node.obj)] = node
            self._follow(node, is_new=False)
        return node.is_metric_state

    def _follow(self, node: Node, *, is_new: bool) -> None:
        """The dicts in a list are records, of which there are too many to look at in each step."""
        is_a_record = node.kind is Kind.MAPPING and node.parent is not None and node.parent.kind is Kind.SEQUENCE
        if node.kind in kinds.CONTAINERS and not (node.is_namespace or node.is_of_every_module or is_a_record):
            self.nodes.append(node)
            self._containers.append(node.obj)
            self._lengths.append(0 if is_new else len(node.obj))

    def node_of(self, container: Any) -> Node | None:
        node = self._seen.get(id(container))
        return node if node and node.kind in kinds.CONTAINERS else None

    def take(self) -> Iterator[tuple[Node, list[Any]]]:
        """The entries that are new since the last time, and of a dict its new keys. A set's cannot be told."""
        for index in compress(
            count(), map(operator.ne, map(len, self._containers), self._lengths)
        ):  # those appended too
            node = self.nodes[index]
            added, self._lengths[index] = max(len(node.obj) - self._lengths[index], 0), len(node.obj)
            entries = [] if node.kind is Kind.SET else list(islice(reversed(node.obj), added))[::-1]
            for inner in (Node(node.obj[key], node, key) for key in entries if node.kind is Kind.MAPPING):
                if inner.kind in kinds.CONTAINERS and self._seen.setdefault(id(inner.obj), inner) is inner:
                    self._follow(inner, is_new=True)
            yield node, entries

    def skip(self) -> None:
        """The lengths count anew from here."""
        self._lengths = list(map(len, self._containers))
