"""All ranks rehearse the same samples. If those or their losses differ, only what rank 0 holds counts."""

import math
from collections.abc import Sequence
from typing import Any

from lightning_tune_dp._lightning.data.pieces import Piece
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.notices import listed
from lightning_tune_dp._lightning.step import attributes
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.plan import Plan
from lightning_tune_dp._lightning.step.rehearsal import rules, trees
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport.digests import digest

_RANKS_DIFFER = "the ranks load different values, or get different losses for the same samples"
_CAUSES = (
    "The usual causes are the order of a set of strings in `setup`, which `sorted` mends, and an attribute that a hook "
    "changes under `is_global_zero`."
)
Message = dict[int, tuple[bytes, float]]
"""By their number: a digest of the few samples that were tried, and their loss."""


class Losses:
    def __init__(self, parts: Parts, reach: Reach) -> None:
        self.own: dict[int, float] = {}
        self._parts, self._reach, self._samples = parts, reach, dict[int, bytes]()

    def note_samples(self, piece: Piece) -> None:
        self._samples[piece.samples] = digest(trees.tensors(piece.batch))

    def message(self) -> Message:
        return {rows: (each, self.own[rows]) for rows, each in self._samples.items() if rows in self.own}

    def differ(self, everyone: Sequence[Message], *, is_repeatable: bool) -> bool:
        """If loading `is_repeatable` under a seed, the ranks should have had the same samples too.

        Their losses need not show that, as where a layer starts at zero.
        """
        if _may_differ(self._parts):
            return False
        if (rows := max(set(everyone[0]).intersection(*everyone), default=None)) is None:
            return False
        samples, losses = zip(*(theirs[rows] for theirs in everyone), strict=True)
        tolerance = 10 * rules.tolerance_for(self._reach.parameters.values())
        finite = list(filter(math.isfinite, losses))
        are_close = all(math.isclose(each, finite[0], rel_tol=tolerance, abs_tol=tolerance / 1000) for each in finite)
        return is_repeatable if len(set(samples)) > 1 else not are_close


def compare_tables(parts: Parts, reach: Reach) -> None:
    """Every rank calls this. Not every step has losses to compare, as under manual optimization."""
    if parts.call.world_size == 1 or parts.ranks_differ or _may_differ(parts):
        return
    if names := attributes.in_another_order(parts.channel, reach, parts.hooks.of_the_training_step):
        leave_it_to_rank_0(parts, parts.plans[reach.stage], f"each rank has {listed(names)} in another order")


def _may_differ(parts: Parts) -> bool:
    trainer: Any = parts.trainer
    return bool(trainer.strategy.lets_weights_differ or torch_internals.ignored_by_ddp(trainer.lightning_module))


def leave_the_drawing_to_rank_0(parts: Parts, plan: Plan) -> None:
    cause = "it draws random numbers on cards of different kinds, which get different ones from the same seed"
    leave_it_to_rank_0(parts, plan, cause, "Give the trial cards of one kind, or draw the numbers on the CPU.")


def leave_it_to_rank_0(parts: Parts, plan: Plan, cause: str = _RANKS_DIFFER, advice: str = _CAUSES) -> None:
    if parts.needs_every_rank:
        raise RuntimeError(f"A sharded model cannot be trained, since {cause}. {advice}")
    so_far = "The steps since the last rehearsal may have mixed their values. " * bool(plan.signatures)
    plan.give_up(cause)
    parts.note_that_ranks_differ(plan)
    parts.notices.warn(
        "nothing",
        f"Every rank runs the whole training step, and only rank 0 counts, since {cause}. That is no faster than on "
        f"one device. {so_far}{advice}",
    )
