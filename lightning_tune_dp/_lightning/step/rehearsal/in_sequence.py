"""The last resort under "auto", for a step that changes state and needs too much memory outside its layers.

Its pieces may run one after another on the same rank, if that leaves what the whole batch leaves. A sum over samples
does, and a count of steps does not.
"""

from typing import Any

from lightning_tune_dp._lightning.effects import copies, walk
from lightning_tune_dp._lightning.effects.kinds import Kind
from lightning_tune_dp._lightning.effects.record import STATE, Record
from lightning_tune_dp._lightning.effects.stand_ins import real_of
from lightning_tune_dp._lightning.step.rehearsal import rules
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import Objection
from lightning_tune_dp._ranks.transport.digests import digest


def state_left(record: Record, settings: list[walk.Node]) -> dict[str, Any]:
    """It outlasts the record's `undo`. The record leaves out the `settings` of optimizers and schedulers."""
    left: dict[str, Any] = {}
    for table in settings:
        left.setdefault(table.name, []).append(digest([each for each in table.obj.values() if walk.is_constant(each)]))
    for change in record.results():
        if not change.is_of_batch_norm:
            value = copies.copy_of(change.node).copy if change.key is STATE else real_of(change.new)
            left[change.place.name] = value if rules.is_numeric(value) or walk.is_constant(value) else digest(value)
    for log in record.logs:
        if log.writes:
            left[log.node.name] = len(log.writes) if log.node.kind is Kind.ITERATOR else digest(log.node.obj)
    return left


def compare(of_the_whole: dict[str, Any], of_the_parts: dict[str, Any], tolerance: float) -> None:
    for name in of_the_whole | of_the_parts:
        if not rules.are_close(of_the_whole.get(name), of_the_parts.get(name), tolerance):
            raise Objection(f"it changes `{name}`")
