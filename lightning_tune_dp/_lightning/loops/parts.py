"""What the training and the evaluation of one call have in common, on one rank."""

from functools import cached_property

from lightning_tune_dp._lightning.data.noise import Noise
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.internals.training import TrainingLoop
from lightning_tune_dp._lightning.loops.boundary import Boundary
from lightning_tune_dp._lightning.loops.collectives import Collectives
from lightning_tune_dp._lightning.loops.copies import Copies
from lightning_tune_dp._lightning.loops.gathering import Gathering
from lightning_tune_dp._lightning.metrics.logged_values import LoggedValues
from lightning_tune_dp._lightning.metrics.metric_objects import MetricObjects
from lightning_tune_dp._lightning.notices import Notices
from lightning_tune_dp._lightning.state.hooks import Hooks
from lightning_tune_dp._lightning.state.inventory import Inventory
from lightning_tune_dp._ranks.call import Call


class Parts:
    def __init__(self, trainer: Trainer, call: Call, *, split_batches: bool, sharded: bool) -> None:
        self.trainer, self.call, self.channel = trainer, call, call.channel
        self.split_batches, self.sharded = split_batches, sharded
        self.loop = TrainingLoop(trainer)
        self.notices = Notices(call.rank)
        self.noise = Noise(call)
        self.boundary = Boundary(trainer, self.loop, call, self.noise, self.notices)
        self.logged = LoggedValues(trainer, call.channel)
        self.metrics = MetricObjects(call)
        self.collectives = Collectives(call)
        self.gathering = Gathering(call.channel, self.collectives, self.notices)
        self.copies = Copies(trainer, call.channel, self.notices)

    @cached_property
    def hooks(self) -> Hooks:
        """Not to be asked for before Lightning has attached the model's own callbacks."""
        return Hooks(self.trainer)

    def look_over(self, stage: str, *, quietly: bool = False) -> Inventory:
        """Every rank calls this. Afterwards they hold one model, and no metric object syncs by itself."""
        inventory = self.hooks.inventory(stage)
        self.metrics.adopt(inventory.metrics)
        self.copies.check(inventory, quietly=quietly)
        return inventory
