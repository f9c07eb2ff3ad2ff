"""Entries that the steps add to lists, dicts and sets: noting in which batch, and putting all ranks' in order."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from lightning_tune_dp._lightning.effects import snapshot
from lightning_tune_dp._lightning.effects.inventory import CONTAINERS, Path
from lightning_tune_dp._ranks.transport.digests import digest


@dataclass
class Added:
    """What one rank has added to one container."""

    empty: Any
    """A container of that kind, for a rank that has none."""
    batches: dict[int, list[Any]]
    """By the batch's position. A dict's entries are pairs, whose value is an `Added` if it is a new container."""


@dataclass
class _Watched:
    container: Any
    before: Any
    batches: dict[int, list[Any]] = field(default_factory=dict)
    children: dict[Any, "_Watched"] = field(default_factory=dict)
    in_sets: set[Any] = field(default_factory=set)

    def newest(self, count: int) -> list[Any]:
        """Items, or for a dict keys."""
        if isinstance(self.container, set):
            return list(self.container - self.before - self.in_sets)
        return list(islice(reversed(self.container), count))[::-1]

    def added(self) -> Added | None:
        """None if its new entries were not simply left there."""
        container, noted = self.container, [entry for entries in self.batches.values() for entry in entries]
        if len(container) != len(self.before) + len(noted):
            return None
        if not isinstance(container, set) and not snapshot.holds(self.newest(len(noted)), noted):
            return None
        empty = copy.copy(container)
        empty.clear()
        if not isinstance(container, dict):
            return Added(empty, self.batches)
        values = {key: container[key] for key in noted}
        for key, child in self.children.items():
            if child.container is values[key] and (grown := child.added()) is not None:
                values[key] = grown
        return Added(empty, {at: [(key, values[key]) for key in keys] for at, keys in self.batches.items()})


class Journal:
    def __init__(self, before: snapshot.Snapshot) -> None:
        containers = before.inventory.containers
        self._roots = {path: _Watched(containers[path], content) for path, content in before.contents.items()}
        self._watched = list(self._roots.values())
        self._containers = [each.container for each in self._watched]
        self._lengths = list(map(len, self._containers))

    def _grown(self) -> Iterator[tuple[int, _Watched, int]]:
        if list(map(len, self._containers)) != self._lengths:
            for index, watched in enumerate(self._watched):  # also those that are appended meanwhile
                if count := len(watched.container) - self._lengths[index]:
                    yield index, watched, count

    def note(self, position: int) -> bool:
        """After each batch. Returns whether it has added anything."""
        any_grown = False
        for index, watched, count in self._grown():
            any_grown, self._lengths[index] = True, len(watched.container)
            entries = watched.batches[position] = watched.newest(max(count, 0))
            if isinstance(watched.container, set):
                watched.in_sets.update(entries)
            for key in entries if isinstance(watched.container, dict) else ():
                if isinstance(value := watched.container[key], CONTAINERS):
                    watched.children[key] = _Watched(value, set() if isinstance(value, set) else [])
                    self._watched.append(watched.children[key])
                    self._containers.append(value)
                    self._lengths.append(0)
        return any_grown

    def undo(self) -> None:
        """In place of `note`, after a stand-in batch."""
        for _, watched, count in self._grown():
            container = watched.container
            for entry in watched.newest(max(count, 0)):
                if isinstance(container, dict):
                    del container[entry]
                elif isinstance(container, set):
                    container.remove(entry)
                else:
                    container.pop()

    def added(self) -> dict[Path, Added | None]:
        return {path: watched.added() for path, watched in self._roots.items() if watched.batches}


Fuse = Callable[[dict[int, dict[int, list[Any]]]], list[Any]]
"""From each position's items, by rank, to the items of one device."""


def in_order(by_position: dict[int, dict[int, list[Any]]]) -> list[Any]:
    return [item for by_rank in by_position.values() for items in by_rank.values() for item in items]


def _by_position(parts: dict[int, Added]) -> dict[int, dict[int, list[Any]]]:
    positions = sorted({position for part in parts.values() for position in part.batches})
    return {at: {rank: part.batches[at] for rank, part in parts.items() if at in part.batches} for at in positions}


def _by_key(parts: dict[int, Added]) -> dict[Any, dict[int, Any]]:
    values: dict[Any, dict[int, Any]] = {}
    for by_rank in _by_position(parts).values():
        for rank, entries in by_rank.items():
            for key, value in entries:
                values.setdefault(key, {})[rank] = value
    return values


def can_merge(parts: dict[int, Added], *, in_training: bool) -> bool:
    """Not if two ranks have put a value under the same key, unless both did so in one training step, and alike."""
    if not isinstance(next(iter(parts.values())).empty, dict):
        return True
    for by_rank in _by_key(parts).values():
        values = list(by_rank.values())
        if all(isinstance(value, Added) and type(value.empty) is type(values[0].empty) for value in values):
            if not can_merge(by_rank, in_training=in_training):
                return False
        elif len(values) > 1 and not (in_training and type(values[0]) is not int and _all_equal(values)):
            return False
    return True


def _all_equal(values: Sequence[Any]) -> bool:
    return len(set(map(digest, values))) == 1


@dataclass(frozen=True)
class Merged:
    """A container that now holds the entries of all ranks."""

    container: Any
    whole: Any
    own: Any
    """What it would hold under plain DDP. Entries from before the steps count as rank 0's."""
    example: list[Any]
    """The entries of one batch, for a rank that has none."""


def merge(container: Any, before: Any, parts: dict[int, Added], rank: int, fuse: Fuse) -> Iterator[Merged]:
    """Changes the container in place, since the user's code may refer to it in several ways."""
    by_position = _by_position(parts)
    if isinstance(container, dict):
        whole, own = dict(before), dict(before)
        for key, by_rank in _by_key(parts).items():
            whole[key] = first = by_rank.get(rank, next(iter(by_rank.values())))
            if isinstance(first, Added):
                whole[key] = container[key] if rank in by_rank else copy.copy(first.empty)
                yield from merge(whole[key], snapshot.content_of(first.empty), by_rank, rank, fuse)
            if isinstance(first, Added) or rank in by_rank:
                own[key] = whole[key]
        snapshot.fill(container, whole)
        yield Merged(container, whole, own, [])
        return
    added_here = in_order(_by_position({rank: parts[rank]})) if rank in parts else []
    is_set = isinstance(container, set)
    snapshot.fill(container, [*before, *(in_order if is_set else fuse)(by_position)])
    own_items = [*([] if rank else before), *added_here]
    example = [] if is_set or not by_position else next(iter(next(iter(by_position.values())).values()))
    yield Merged(container, snapshot.content_of(container), set(own_items) if is_set else own_items, example)
