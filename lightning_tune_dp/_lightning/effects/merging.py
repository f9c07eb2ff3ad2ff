"""Doing on every rank what all ranks' steps have written to the containers, in one device's order."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_tune_dp._lightning.effects.record import Record
from lightning_tune_dp._lightning.effects.stand_ins import Write
from lightning_tune_dp._lightning.effects.walk import Address, Node

Writes = dict[Address, list[Write]]
Keys = tuple[Any, ...]


class Merged(NamedTuple):
    """A container that now holds the entries of all ranks."""

    container: Any
    whole: Any
    own: Any
    """What it would hold under plain DDP. Entries from before the steps count as rank 0's."""
    example: list[Any]
    """The entries of one batch, for a rank that has none."""


def in_order(everyone: list[Writes]) -> list[tuple[Address, Write]]:
    entries = [(address, write) for theirs in everyone for address, writes in theirs.items() for write in writes]
    return sorted(entries, key=lambda entry: entry[1].position)


def replay(record: Record, everyone: list[Writes], *, keeps_copies: bool) -> dict[Keys, tuple[Any, Any]]:
    """If it `keeps_copies`, it returns each container that was written, with what that held before."""
    tops = {address: record.find(address.keys) for theirs in everyone for address in theirs}
    written: dict[Keys, tuple[Any, Any]] = {}
    for address, write in in_order(everyone):
        node = tops[address]
        for key in write.keys:
            node = Node(node.obj[key], node, key)
        if keeps_copies and not node.holds_attributes and (keys := (*address.keys, *write.keys)) not in written:
            written[keys] = node.obj, copy.copy(node.obj)
        _apply(node.obj, write)
    return written


def shares(written: dict[Keys, tuple[Any, Any]], everyone: list[Writes], rank: int) -> Iterator[Merged]:
    own_writes, first_writes = _by_container([everyone[rank]]), _by_container(everyone)
    containers = {id(container) for container, _ in written.values()}
    for keys, (container, own) in written.items():
        own = type(own)() if rank and not isinstance(own, dict) else own
        example: list[Any] = []
        for write in own_writes[keys]:
            _apply(own, write)
        for write in first_writes[keys]:
            if write.position == first_writes[keys][0].position and write.method in ("append", "extend"):
                _apply(example, write)
        if isinstance(container, dict):
            dict.update(own, {key: value for key, value in container.items() if id(value) in containers})
        yield Merged(container, copy.copy(container), own, example)


def _by_container(everyone: list[Writes]) -> dict[Keys, list[Write]]:
    found = defaultdict(list)
    for address, write in in_order(everyone):
        found[(*address.keys, *write.keys)].append(write)
    return found


def _apply(container: Any, write: Write) -> None:
    getattr(container, write.method)(*write.args, **write.kwargs or {})
