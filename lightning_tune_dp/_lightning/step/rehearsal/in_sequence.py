"""The last resort under "auto", for a step that changes state and needs too much memory outside its layers.

Its pieces may run one after another on the same rank, if that leaves what the whole batch leaves. A sum over samples
does, and a count of steps does not.
"""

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
    before: Any = None


def state_left(record: Record, settings: list[walk.Node]) -> dict[str, Left]:
    """It outlasts the record's `undo`. The record leaves out the `settings` of optimizers and schedulers."""
    left: dict[str, Left] = {}
    for table in settings:
        marks = left.setdefault(table.name, Left([])).value
        marks.append(digest([each for each in table.obj.values() if walk.is_constant(each)]))
    for change in record.results():
        if not change.is_of_batch_norm:
            value = copies.copy_of(change.node).copy if change.key is STATE else real_of(change.new)
            left[change.place.name] = Left(_summary_of(value), change.old.copy if change.key is STATE else change.old)
    for log in record.logs:
        if log.writes:
            left[log.node.name] = Left(len(log.writes) if log.node.kind is Kind.ITERATOR else _summary_of(log.node.obj))
    return left


def _summary_of(value: Any) -> Any:
    """Fractions are kept, since a part's are rounded otherwise than the whole's."""
    if rules.is_numeric(value) or walk.is_constant(value):
        return value
    entries = trees.children(value) if isinstance(value, list | tuple | dict) else None
    if entries and all(type(each) is float for each in entries.values()):
        return digest(list(entries)), np.array(list(entries.values()))
    return digest(value)


def compare(
    whole: dict[str, Left],
    first_part: dict[str, Left],
    parts: dict[str, Left],
    tolerance: float,
    moves: dict[str, float],
) -> None:
    """`moves` are the largest so far. A slow average, or a large total, stays close however often it is updated."""
    for name in whole | parts:
        before = (whole | parts)[name].before
        values = [each[name].value if name in each else before for each in (whole, parts, first_part)]
        are_alike = all(rules.is_numeric(each) and np.shape(each) == np.shape(before) for each in (before, *values))
        if are_alike and (precision := _precision_of(values[0])):
            start, wanted, found, first = (rules.as_doubles(each).cpu() for each in (before, *values))
            moves[name] = max(moves.get(name, 0), *(rules.largest_in(each - start) for each in (wanted, first)))
            slack = max(tolerance, rules.tolerance_for(values)) * moves[name]
            is_kept = torch.allclose(found, wanted, _ROUNDINGS * precision, slack, equal_nan=True)
        else:
            is_kept = rules.are_close(values[0], values[1], tolerance)
        if not is_kept:
            raise Objection(f"it changes `{name}`")


def _precision_of(value: Any) -> float:
    kind = (value if isinstance(value, torch.Tensor) else torch.tensor(np.array(value))).dtype
    return torch.finfo(kind).eps / 2 if kind.is_floating_point else 0
