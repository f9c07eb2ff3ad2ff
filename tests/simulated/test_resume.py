"""A trial on cards that fails and is retried."""

import pytest
import torch
from ray import tune
from ray.tune.schedulers import ResourceChangingScheduler
from torch import nn

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, with_devices
from tests.models import QUIET, Regression, assert_same_weights, build, loader, trainer_for
from tests.searches import assert_no_errors, first_time, history, note, notes, search


class Thawed(Regression):
    def __init__(self, failure):
        super().__init__()
        self.failure = failure
        self.net.insert(1, nn.Dropout(0.3))
        self.net[0].requires_grad_(False)

    def on_train_start(self):
        self.shadow = torch.zeros(5000, device=self.device)

    def on_train_epoch_start(self):
        self.shadow += 1
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)
        if self.current_epoch == 2 and self.global_rank == 1 and first_time(self.failure):
            raise RuntimeError("once")


@pytest.mark.slow
def test_a_retry_has_the_unbroken_weights_and_the_tensor_that_it_keeps(cluster, tmp_path):
    def train(config):
        import lightning.pytorch as pl

        strategy, callbacks = TuneDDPStrategy(split_batches=True), [TuneReportCallback()]
        trainer = trainer_for(pl, 2, accelerator="gpu", strategy=strategy, callbacks=callbacks, max_epochs=4)
        trainer.fit(model := build(pl, Thawed, tmp_path / config["name"]), loader(16, 8, shuffle=True), loader(4, 4))
        torch.save(model.state_dict(), tmp_path / f"{config['name']}.pt")
        note(tmp_path / "kept", [config["name"], [model.shadow.device.type, model.shadow.max().item()]])

    (tmp_path / "unbroken").touch()
    assert_no_errors(search(with_devices(train, 2), {"name": tune.grid_search(["unbroken", "retried"])}, failures=1))
    assert dict(notes(tmp_path / "kept")) == {"unbroken": ["cuda", 4], "retried": ["cuda", 4]}
    assert_same_weights(torch.load(tmp_path / "retried.pt"), torch.load(tmp_path / "unbroken.pt"))


@pytest.mark.slow
def test_a_device_that_the_model_keeps_is_each_ranks_own_on_more_cards(cluster):
    class Model(Regression):
        def on_train_epoch_start(self):
            self.card = getattr(self, "card", self.device)
            assert self.card == self.device

    def grow(controller, trial, result, scheduler):
        return tune.PlacementGroupFactory([{"CPU": 2, "GPU": 2}]) if result["training_iteration"] == 1 else None

    def train(config):
        import lightning.pytorch as pl

        options = QUIET | {"max_epochs": 2, "callbacks": [TuneReportCallback()]}
        pl.Trainer(strategy=TuneDDPStrategy(), **options).fit(build(pl, Model), loader(16, 8), loader(4, 4))

    scheduler = ResourceChangingScheduler(resources_allocation_function=grow)
    assert_no_errors(results := search(with_devices(train, 1), scheduler=scheduler, reuse_actors=False))
    assert [row["ranks/world_size"] for row in history(results[0])] == [1, 2]
