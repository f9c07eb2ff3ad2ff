"""Whether the batches of an evaluation are dealt out, and what the user is told if they are not."""

import math
from typing import Any

from torch.nn.parameter import is_lazy

from lightning_tune_dp._lightning.data import in_order
from lightning_tune_dp._lightning.effects.of_evaluation import OfEvaluation
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.effects.watch import held_by
from lightning_tune_dp._lightning.notices import listed
from lightning_tune_dp._lightning.step import attributes
from lightning_tune_dp._lightning.step.evaluating.by_calls import ByCalls, is_worth_dividing
from lightning_tune_dp._lightning.step.parts import Parts

_FIRST_FEW = 8
"""Pictures are usually made of the first batches only."""
_TO_DIVIDE = " To divide them, let the steps only call `self.log`, update torchmetrics objects and append to lists."
_OF_A_SET = " The usual causes are a generator without a seed, and the order of a set of strings, which `sorted` mends."


class Dividing:
    """For the passes of one of Lightning's loops. It is the same on all ranks."""

    def __init__(self, parts: Parts, stage: str) -> None:
        self._ranks_differ = False
        self.sets_up_the_training = False
        """A step that asks how long the fit is, before that has its loader, makes it get one. That cannot be undone."""
        self._parts, self._stage = parts, stage
        self._has_stopped, self._has_lazy_layers = parts.call.world_size == 1, False

    @property
    def batches_to_share(self) -> float:
        """How many of a loader's first batches every rank runs."""
        is_undivided = self._has_stopped or self._has_lazy_layers or self.sets_up_the_training
        return math.inf if is_undivided else self._parts.habits[self._stage].shared_batches

    @property
    def only_rank_0_counts(self) -> bool:
        """After batches that every rank has run. Code under `is_global_zero` may have left the others different."""
        return self._ranks_differ or not self._parts.hooks.gather_by_hand

    def calls_for(self, reach: Reach, samples: int) -> ByCalls | None:
        """Every rank calls this, for batches that all of them run."""
        parts = self._parts
        is_plain = parts.call.world_size > 1 and not parts.sharded and parts.piece_size is None
        are_alike = not (
            parts.ranks_differ or self._ranks_differ or parts.hooks.in_steps(self._stage).is_written_for_ddp
        )
        if not (is_plain and are_alike and self._has_stopped) or self._has_lazy_layers:
            return None
        return ByCalls(parts, reach) if is_worth_dividing(parts.trainer.lightning_module, samples) else None

    def look_ahead(self, loaders: list[Any]) -> None:
        """Every rank calls this, before a pass. Some things cannot be left to a try that is undone."""
        parts, code = self._parts, self._parts.hooks.in_steps(self._stage)
        self._has_stopped |= parts.ranks_differ
        self._has_lazy_layers = any(map(is_lazy, parts.trainer.lightning_module.parameters()))
        self.sets_up_the_training = (
            "estimated_stepping_batches" in code.names and parts.trainer.train_dataloader is None
        )
        if parts.ranks_have_differed:
            self._leave_it_to_rank_0("the ranks have held different values in an earlier fit")
        elif code.names & {"backward", "manual_backward"}:
            self._stop("they compute gradients, which add up from batch to batch")
        elif code.makes_metrics_that_sync and code.is_written_for_ddp:
            self._stop(
                "they make a torchmetrics object, whose `compute` waits for all ranks",
                " A sum or a count in that object is too large, though. Pass it `sync_on_compute=False`.",
            )
        elif names := self._counts_while_it_writes():
            self._stop(f"they change {listed(names)}, and a prediction writer must get each batch only once")
        elif not self._has_stopped and any(each.differs_between_ranks for each in loaders):
            self._leave_it_to_rank_0("the ranks load different samples for the same indices", _OF_A_SET)
        elif not self._has_stopped and (reason := max(parts.channel.gather(self._obstacle_in(loaders), "loaders"))):
            self._stop(reason)

    def _obstacle_in(self, loaders: list[Any]) -> str:
        if any(each.is_used_up_by_reading for each in loaders) and not self._parts.hooks.gather_by_hand:
            return (
                "the loader is an iterator or reads from one, which cannot be read a second time if a divided run has "
                "to be repeated"
            )
        return in_order.REASON if any(each.must_be_read_in_order for each in loaders) else ""

    def _counts_while_it_writes(self) -> list[str]:
        """What a prediction writer has written cannot be taken back, so such steps get no try."""
        parts = self._parts
        if self._stage != "predict" or not parts.hooks.write_each_prediction or parts.hooks.gather_by_hand:
            return []
        code, holders = parts.hooks.in_steps(self._stage), held_by(parts.trainer).items()
        names = () if code.is_written_for_ddp else sorted(code.assigned)
        return [f"{path}.{name}" for path, each in holders for name in names if name in getattr(each, "__dict__", ())]

    def look_for_a_guard(self, collected: OfEvaluation) -> str | None:
        """Every rank calls this, after a comparison. What only rank 0 keeps would lack the others' batches."""
        parts = self._parts
        if not parts.hooks.in_steps(self._stage).tells_rank_0_apart:
            return None
        keys = set() if self._stage == "predict" else parts.logged.keys_so_far()
        (own, _), (other, has_run) = parts.channel.gather((keys, collected.samples > 0), "comparing logged names")[:2]
        names = [key.partition(".")[2] for key in own - other] + collected.left_by_rank_0_alone()
        if not (names and has_run):
            return None
        self._stop(reason := f"they keep or log {listed(sorted(names))} on rank 0 alone", " Leave out that guard.")
        return reason

    def leave_to_rank_0s_logger(self, position: int) -> None:
        """Of the last batch that has found no working logger on its rank."""
        if position < _FIRST_FEW:
            self._parts.habits[self._stage].shared_batches = _FIRST_FEW
        else:
            self._stop("they write to a logger directly, which only rank 0 can do")

    def compare_ranks(self, reach: Reach) -> str | None:
        """Every rank calls this, after the hooks that start a pass. Returns what stands in the way."""
        code = self._parts.hooks.in_steps(self._stage)
        if not (differing := attributes.differing(self._parts.channel, reach, code)):
            return None
        self._leave_it_to_rank_0(reason := f"they use {listed(differing)}, which differs between the ranks")
        return reason

    def give_up(self, changed: list[str], error: str | None) -> None:
        """After a try that cannot go better. With neither cause, the steps have drawn random numbers."""
        if changed or error:
            self._stop(f"they change or read {listed(changed)}" if changed else str(error), _TO_DIVIDE)
            return
        self._has_stopped = True
        self._parts.notices.say(
            f"undivided {self._stage}",
            f"Every rank runs every batch of the {self._stage} steps, so that they draw the same random numbers as on "
            "one device. At most the calls of the layers are divided. To divide the batches, draw from "
            "`torch.Generator(self.device).manual_seed(batch_idx)`.",
        )

    def _leave_it_to_rank_0(self, reason: str, cure: str = "") -> None:
        self._ranks_differ = True
        self._stop(reason, f" Only the values of rank 0 count.{cure}")

    def _stop(self, reason: str, cure: str = "") -> None:
        self._has_stopped = True
        if self._parts.call.world_size > 1:
            self._parts.notices.warn(
                f"undivided {self._stage}",
                f"Every rank runs every batch of the {self._stage} steps, because {reason}. The result is right, but "
                f"at most the calls of the layers are divided.{cure}",
            )
