"""The last resort under "auto", for a step that changes state and needs too much memory outside its layers.

Its pieces may run one after another on the same rank, if that leaves what the whole batch leaves. A sum over samples
does, and a count of steps does not.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_tune_dp._lightning.effects import copies, walk
from lightning_tune_dp._lightning.effects.kinds import Kind
from lightning_tune_dp._lightning.effects.record import STATE, Record
from lightning_tune_dp._lightning.effects.stand_ins import real_of
from lightning_tune_dp._lightning.step.rehearsal import rules, trees
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import Objection
from lightning_tune_dp._ranks.transport.digests import digest

_ROUNDINGS = 4


class Left(NamedTuple):
    value: Any
    before: Any


def state_left(record: Record, settings: list[walk.Node]) -> dict[str, Left]:
    """It outlasts the record's `undo`. The record leaves out the `settings` of optimizers and schedulers."""
    left: dict[str, Left] = {}
    for table in settings:
        marks = left.setdefault(table.name, Left([], [])).value
        marks.append(digest([each for each in table.obj.values() if walk.is_constant(each)]))
    for change in record.results():
        if not change.is_of_batch_norm:
            value = copies.copy_of(change.node).copy if change.key is STATE else real_of(change.new)
            left[change.place.name] = Left(_summary_of(value), change.old.copy if change.key is STATE else change.old)
    for log in record.logs:
        if log.writes:
            obj, is_an_iterator = log.node.obj, log.node.kind is Kind.ITERATOR
            left[log.node.name] = Left(len(log.writes), 0) if is_an_iterator else Left(_summary_of(obj), obj)
    return left


def _summary_of(value: Any, path: trees.Path = ()) -> Any:
    """Numbers are kept, since a part's are rounded otherwise than the whole's. Each container becomes a dict."""
    if rules.is_numeric(value) or walk.is_constant(value):
        return value
    if (entries := _entries_of(value)) is None or trees.is_too_deep(path):
        return digest(value)
    return {key: _summary_of(each, (*path, key)) for key, each in entries.items()}


def _entries_of(value: Any) -> dict[Any, Any] | None:
    return trees.children(value) if isinstance(value, list | tuple | dict) else None


def compare(
    whole: dict[str, Left],
    first_part: dict[str, Left],
    parts: dict[str, Left],
    tolerance: float,
    moves: dict[str, float],
) -> None:
    """Once all is undone. `moves` are the largest so far: a slow average, or a large total, always stays close."""
    for name in whole | parts:
        before = real_of((whole | parts)[name].before)
        values = (each[name].value if name in each else _summary_of(before) for each in (whole, parts, first_part))
        compared = list(_entry_by_entry(name, before, *values))
        for each in compared:
            if each.has_fractions:
                moves[each.name] = max(moves.get(each.name, 0), each.move)
        for each in compared:
            if not each.is_kept(tolerance, moves.get(each.name, 0)):
                raise Objection(f"it changes `{each.name}`")


class _Entry(NamedTuple):
    name: str
    before: Any
    wanted: Any
    found: Any
    after_the_first_part: Any

    @property
    def has_fractions(self) -> bool:
        are_alike = all(rules.is_numeric(each) and np.shape(each) == np.shape(self.wanted) for each in self[1:])
        return are_alike and bool(_precision_of(self.wanted))

    @property
    def move(self) -> float:
        start, wanted, _, first = (rules.as_doubles(each).cpu() for each in self[1:])
        return max(rules.largest_in(wanted - start), rules.largest_in(first - start))

    def is_kept(self, tolerance: float, largest_move: float) -> bool:
        if not self.has_fractions:
            return rules.are_close(self.wanted, self.found, tolerance)
        wanted, found = (rules.as_doubles(each).cpu() for each in (self.wanted, self.found))
        slack = max(tolerance, rules.tolerance_for(self[2:])) * largest_move
        return torch.allclose(found, wanted, _ROUNDINGS * _precision_of(self.wanted), slack, equal_nan=True)


def _entry_by_entry(name: str, before: Any, wanted: Any, found: Any, first: Any) -> Iterator[_Entry]:
    """A loss beside a count of tokens has its own scale. What is appended to a list shares one, and starts at zero."""
    if not (type(wanted) is type(found) is dict and list(wanted) == list(found)):
        yield _Entry(name, before, wanted, found, first)
        return
    earlier, midway = _entries_of(before) or {}, first if type(first) is dict else {}
    for key, each in wanted.items():
        if each is not found[key]:
            start = earlier.get(key, each * 0 if rules.is_numeric(each) else None)
            is_appended = key not in earlier and type(key) is int and not isinstance(before, dict)
            place = name if is_appended else f"{name}[{key!r}]"
            yield from _entry_by_entry(place, start, each, found[key], midway.get(key, start))


def _precision_of(value: Any) -> float:
    kind = (value if isinstance(value, torch.Tensor) else torch.tensor(np.array(value))).dtype
    return torch.finfo(kind).eps / 2 if kind.is_floating_point else 0
