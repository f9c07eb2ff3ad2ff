"""What the training and the evaluation of one call have in common, on one rank."""

from collections import Counter, defaultdict
from contextlib import closing
from functools import cached_property
from weakref import WeakSet

from torch.nn import BatchNorm1d, LazyBatchNorm1d

from lightning_tune_dp._lightning.data.dealing import Dealer
from lightning_tune_dp._lightning.data.noise import Noise
from lightning_tune_dp._lightning.data.piece_size import PieceSize
from lightning_tune_dp._lightning.effects.hooks import Hooks
from lightning_tune_dp._lightning.effects.metric_objects import MetricObjects
from lightning_tune_dp._lightning.effects.reach import Habits, Reach
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.internals.training import TrainingLoop
from lightning_tune_dp._lightning.notices import Notices
from lightning_tune_dp._lightning.step.boundary import Boundary
from lightning_tune_dp._lightning.step.collectives import Collectives
from lightning_tune_dp._lightning.step.drift import Drift
from lightning_tune_dp._lightning.step.gathering import Gathering
from lightning_tune_dp._lightning.step.logged.logged_values import LoggedValues
from lightning_tune_dp._lightning.step.loss_weight import LossWeight
from lightning_tune_dp._lightning.step.outlines import Outlines
from lightning_tune_dp._lightning.step.plan import Plan
from lightning_tune_dp._lightning.step.sameness import Sameness
from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.internals import cudnn_dropout

_differing_models: WeakSet[type] = WeakSet()
"""The classes of those for which a fit in this process has found that the ranks hold different values."""


class Parts:
    def __init__(
        self,
        trainer: Trainer,
        call: Call,
        *,
        split_batches: bool,
        sharded: bool,
        piece_size: PieceSize | None,
        loss_weight: LossWeight | None,
        may_grow: bool,
    ) -> None:
        self.trainer, self.call, self.channel = trainer, call, call.channel
        self.split_batches, self.sharded, self.may_grow = split_batches, sharded, may_grow
        self.piece_size, self.loss_weight = piece_size, loss_weight
        self.has_imposed_pieces = piece_size is not None and piece_size.is_imposed
        self.divides = call.world_size > 1 or piece_size is not None
        """Otherwise Lightning runs as it does on one device."""
        self.needs_every_rank = sharded and call.world_size > 1
        """In each forward and backward pass."""
        self.plans: defaultdict[str, Plan] = defaultdict(Plan)
        self.outlines: defaultdict[str, Outlines] = defaultdict(Outlines)
        self.steps_so_far: Counter[str] = Counter()
        self.habits: defaultdict[str, Habits] = defaultdict(Habits)
        self.usual_batch = 2 * call.world_size
        """The training loader's `batch_size`, if it has one."""
        self.has_gathered_in_a_step: bool | None = None
        """None until a step has run on this rank's own samples."""
        self.piece_that_failed: int | None = None
        self.writes_held_back: list[str] | None = None
        """While a step runs on a part of its batch: the sharded weights that it has tried to change."""
        self.no_way_out = ""
        """Why an out-of-memory error has not led to smaller pieces."""
        self.loop = TrainingLoop(trainer)
        self.notices = Notices(call.rank)
        self.noise = Noise(call, self._clock, by_piece=piece_size is not None)
        self.boundary = Boundary(trainer, self.loop, call, self.noise, self.notices, piece_size)
        self.logged = LoggedValues(trainer, call.channel)
        self.metrics = MetricObjects(call)
        self.collectives = Collectives(call)
        self.gathering = Gathering(call.channel, self.collectives, self.notices)
        self.drift = Drift(trainer, call.channel, self.notices)
        self.sameness = Sameness(call)

    @property
    def ranks_differ(self) -> bool:
        return any(plan.ranks_differ for plan in self.plans.values())

    def note_that_ranks_differ(self, plan: Plan) -> None:
        plan.ranks_differ = True
        _differing_models.add(type(self.trainer.lightning_module))

    @cached_property
    def ranks_have_differed(self) -> bool:
        """Every rank asks this. An evaluation has no loss to compare, but runs the same `setup` as an earlier fit."""
        is_known = type(self.trainer.lightning_module) in _differing_models
        return self.trainer.state.fn != "fit" and self.channel.broadcast(is_known, "starting an evaluation")

    def _clock(self) -> tuple[int, int]:
        return self.trainer.current_epoch, self.trainer.fit_loop.epoch_loop.total_batch_idx

    def smallest_piece(self) -> int:
        """BatchNorm1d cannot train on one sample of plain features."""
        layers = self.trainer.lightning_module.modules()
        return 2 if any(isinstance(layer, BatchNorm1d | LazyBatchNorm1d) and layer.training for layer in layers) else 1

    @cached_property
    def _smallest_piece(self) -> int:
        return self.smallest_piece()

    def dealer(self, ranks: int, *, training: bool = True) -> Dealer:
        """Code that is used to several samples, as with `squeeze()`, must not meet a slice of one."""
        smallest = 1 if training and self.usual_batch < 2 * ranks else 2
        return Dealer(
            ranks, split_batches=True, smallest=smallest, smallest_piece=self._smallest_piece if training else 1
        )

    def spans(self, samples: int, ranks: int, *, training: bool) -> list[list[range]]:
        """The pieces of a batch, for each rank."""
        size = self.piece_size.size(training=training) if self.piece_size else None
        return self.dealer(ranks, training=training).pieces(samples, size)

    @cached_property
    def hooks(self) -> Hooks:
        """Not to be asked for before Lightning has attached the model's own callbacks."""
        return Hooks(self.trainer)

    def reach(self, stage: str) -> Reach:
        """Until it is closed, no metric object that the steps come to syncs by itself."""
        self.habits[stage].appended = self.hooks.in_steps(stage).appended
        reach = Reach(self.trainer, stage, self.habits[stage])
        reach.after_waking = lambda: self.metrics.adopt(reach.metrics)
        reach.after_waking()
        cudnn_dropout.follow(reach.layers.values())
        return reach

    def look_over(self, stage: str, *, quietly: bool = False) -> None:
        """Every rank calls this. Afterwards they hold one model."""
        self.hooks.check_flags()
        with closing(self.reach(stage)) as reach:
            if self.call.world_size > 1:
                self.drift.check(reach, quietly=quietly or self.ranks_differ)
