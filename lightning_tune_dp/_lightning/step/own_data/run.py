"""The steps between two validations, or up to the end of an epoch. Then what they have left is put together."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from lightning_tune_dp._lightning.effects.of_training import OfTraining
from lightning_tune_dp._lightning.internals import sending
from lightning_tune_dp._lightning.step import batch_norm
from lightning_tune_dp._lightning.step.calls.calls import Calls
from lightning_tune_dp._lightning.step.gradients import Gradients
from lightning_tune_dp._lightning.step.own_data.buffers import Buffers
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.team import Team
from lightning_tune_dp._ranks.internals import torch_internals


class OwnRun:
    def __init__(self, parts: Parts, gradients: Gradients) -> None:
        self._parts, module = parts, parts.trainer.lightning_module
        parts.collectives.ranks_are_alike, has_others = False, parts.call.world_size > 1
        gradients.is_stale(thoroughly=True)
        self.collected = OfTraining(reach := parts.reach("train"), parts.hooks, parts.metrics, parts.channel)
        self.calls = Calls(parts, reach, Team(parts.call, alone=True))
        is_shared = has_others and parts.trainer.strategy.broadcasts_buffers and not parts.sharded  # type: ignore[attr-defined]
        self.buffers = Buffers(module, shared=is_shared)
        self.lazy = list(module.parameters())
        """Those that get their shape and their random values in a step."""
        layers = batch_norm.layers_among(module.modules())
        is_synced = any(isinstance(layer, nn.SyncBatchNorm) for layer in layers)
        self.needs_every_rank = has_others and (parts.sharded or is_synced)
        """Whether there are collectives in the passes, which no rank can then leave out."""
        if parts.split_batches and has_others:
            self._tell(has_batch_norm=bool(layers) and not is_synced)
        if parts.sharded and not module.automatic_optimization and "backward" in parts.hooks.in_steps("train").names:
            parts.notices.warn(
                "plain backward",
                "`training_step` calls `backward`, which under sharding gives slices of unequal size the same weight. "
                "Call `self.manual_backward(loss)` instead.",
            )

    def _tell(self, *, has_batch_norm: bool) -> None:
        parts = self._parts
        cause = "the code is written for DDP" if parts.hooks.train_as_under_ddp else "the loader shards itself"
        parts.notices.say("own data", f"Each rank trains on its own samples and averages gradients, since {cause}.")
        if has_batch_norm and parts.hooks.train_as_under_ddp and not sending.only_finds_learning_rate(parts.trainer):
            parts.notices.warn(
                "BatchNorm",
                "The model has BatchNorm, which in code that is written for DDP sees only one rank's slice of each "
                "batch. On GPUs, pass `Trainer(sync_batchnorm=True)`.",
            )

    @contextmanager
    def counting_collectives(self) -> Iterator[None]:
        """Around a step, until one has shown that the code is written for DDP."""
        parts = self._parts
        if parts.has_gathered_in_a_step or parts.call.world_size == 1:
            yield
            return
        before = torch_internals.collectives_so_far()
        yield
        parts.has_gathered_in_a_step = torch_internals.collectives_so_far() != before

    def merge(self) -> None:
        """Every rank calls this."""
        parts, collected = self._parts, self.collected
        buffers = parts.channel.gather(self.buffers.differing(), "comparing buffers")
        parts.notices.warn_of(
            sorted(set(collected.compare()).union(*buffers)),
            "The training steps change {}, but each rank sees only its own samples, and such changes cannot be "
            "merged. You get rank 0's value, which differs from one device's. Append to a list, use a torchmetrics "
            "object, or update from `self.all_gather` of the samples.",
        )
        collected.merge()
        self.close()
        parts.notices.warn_of(
            collected.by_slice,
            "{} holds an entry for each rank's slice, where one device would have one for the batch. The entries "
            "cannot be merged, because they could be either sums or means. Append the loss, or values with a row for "
            "each sample.",
        )
        parts.gathering.after_steps("train", collected)

    def close(self) -> None:
        self.collected.reach.close()
