"""The attributes of a loader's dataset, transforms and `collate_fn`, which hooks may set and loading may move on.

One device loads a batch when Lightning fetches it. Here that waits until the step has chosen its pieces, which is after
some hooks, and an evaluation may have to be read twice.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import IOBase
from itertools import islice
from queue import Queue
from typing import Any

from torch import nn

from lightning_tune_dp._lightning.data.collating import makers_of_batches
from lightning_tune_dp._lightning.effects import copies, record, walk
from lightning_tune_dp._lightning.effects.kinds import is_a_file_to_read
from lightning_tune_dp._lightning.effects.walk import Node

_MOST_NODES, _MOST_OWNERS = 512, 32
"""The walk is breadth first, so settings come before the samples that a dataset may hold as objects."""
Moment = list[dict[str, Any]]


class Attributes:
    def __init__(self, loader: Any) -> None:
        roots = walk.roots({"": makers_of_batches(loader)})
        nodes = walk.walk(roots, {}, lambda node: walk.is_code(node) or walk.is_long(node))
        found = list(islice(nodes, _MOST_NODES))
        self._tables = [node for node in found if node.key is walk.VARS][:_MOST_OWNERS]
        files = [Node(each, None, "") for table in self.now() for each in table.values() if is_a_file_to_read(each)]
        self.has_an_iterator = any(node.kind is walk.Kind.ITERATOR for node in found)
        self.has_an_iterator |= None in map(copies.state_of, files)  # one that is iterated over tells no position
        self._before_loading: dict[tuple[Node, str], Any] = {}
        """The first values of those that loading has changed."""

    @property
    def has_a_file_or_a_queue(self) -> bool:
        return any(isinstance(each, IOBase | Queue) for table in self.now() for each in table.values())

    def now(self) -> Moment:
        return [_settings_in(table) for table in self._tables]

    def _changed_since(self, then: Moment) -> Iterator[record.Change]:
        for table, old, new in zip(self._tables, then, self.now(), strict=True):
            yield from record.changes_in(table, old, new)

    def load_as_at(self, then: Moment, load: Callable[..., Any], *args: Any) -> Any:
        set_since = [each for each in self._changed_since(then) if (each.node, each.key) not in self._before_loading]
        try:
            for table, name, was, _ in set_since:
                table.put(name, was)
            with self.loading():
                return load(*args)
        finally:
            for table, name, _, value in set_since:
                table.put(name, value)

    @contextmanager
    def loading(self) -> Iterator[None]:
        before = self.now()
        yield
        for table, name, was, _ in self._changed_since(before):
            self._before_loading.setdefault((table, name), was)

    def rewind(self) -> None:
        for (table, name), was in self._before_loading.items():
            table.put(name, was)


def _settings_in(table: Node) -> dict[str, Any]:
    """Of a layer, or a model whose method collates, only the plain values."""
    assert table.parent is not None
    content: dict[str, Any] = table.read()
    if isinstance(table.parent.obj, nn.Module):
        return {name: each for name, each in content.items() if type(each) in (bool, int, float, str, type(None))}
    return content
