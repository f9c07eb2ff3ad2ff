"""The borders between a batch's real pieces, at which a `collate_fn` of the user's may give other rows than it should.

One that fills the place of a broken sample with a copy of the first passes any rehearsal on sound samples. So a piece
with something new in its outline is rehearsed together with each of its neighbours, and cut just where it really is.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from lightning_tune_dp._lightning.data.pieces import Piece
from lightning_tune_dp._lightning.step.plan import Plan

Outlines = dict[range, frozenset[str]]


class Border(NamedTuple):
    spans: list[range]
    """Both pieces together, and each by itself."""
    before: frozenset[str]
    after: frozenset[str]

    def is_new(self, plan: Plan) -> bool:
        return not (self.before.issubset(plan.tried_before_a_cut) and self.after.issubset(plan.tried_after_a_cut))

    def accept(self, plan: Plan) -> None:
        plan.tried_before_a_cut = sorted(self.before.union(plan.tried_before_a_cut))
        plan.tried_after_a_cut = sorted(self.after.union(plan.tried_after_a_cut))


def outlines_of(pieces: list[Piece]) -> Outlines:
    return {range(each.start, each.start + each.samples): each.outline for each in pieces if each.samples}


def between(of_each_rank: Iterable[Outlines]) -> list[Border]:
    outlines = {span: outline for theirs in of_each_rank for span, outline in theirs.items()}
    pairs = pairwise(sorted(outlines, key=lambda span: span.start))
    return [Border([range(one.start, other.stop), one, other], outlines[one], outlines[other]) for one, other in pairs]
