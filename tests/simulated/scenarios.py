"""What the trials of `test_placement` do on their two cards. Each compares itself with one device."""

import os

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from torch import nn

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy, TuneReportCallback
from tests.gpu.test_pieces import Cramped, Wide
from tests.integration.test_evaluation import Measured
from tests.integration.test_training import Branches, Noisy
from tests.models import QUIET, Regression, Witness, assert_same_weights, build, from_every_rank, loader, trainer_for


def on_cards(pl, strategy=None, **options):
    return pl.Trainer(strategy=strategy or TuneDDPStrategy(split_batches=True), **QUIET | {"max_epochs": 3} | options)


class Reducing(Witness):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(1, dtype=torch.float64)

    def validation_step(self, batch, batch_idx):
        assert batch[0].device == torch.device("cuda", self.local_rank) or self.trainer.world_size == 1
        self.log("on the cpu", batch[2].double().mean().cpu(), sync_dist=True)
        self.log("val_loss", self.loss(batch) * self.scale.to(self.device), sync_dist=True)

    def on_train_epoch_end(self):
        for device in ("cpu", self.device):
            assert (
                self.trainer.strategy.reduce(torch.ones(5000, device=device), reduce_op="sum")[0]
                == self.trainer.world_size
            )


def a_model_that_is_already_on_the_card():
    expected = trainer_for(pytorch_lightning, None)
    expected.fit(alone := build(pytorch_lightning, Reducing), loader(29, 7, shuffle=True), loader(11, 3))
    model = build(pytorch_lightning, Reducing).cuda()
    model.scale = model.scale.cuda()
    trainer = on_cards(pytorch_lightning, callbacks=[TuneReportCallback()])
    trainer.fit(model, loader(29, 7, shuffle=True, pin_memory=True), loader(11, 3))
    assert model.steps == alone.steps
    assert_same_weights(model, alone)
    torch.testing.assert_close(trainer.callback_metrics, expected.callback_metrics, rtol=0, atol=1e-9)


def evaluation_prediction_and_checkpoints():
    outcomes = []
    for trainer in (trainer_for(pl, None), on_cards(pl)):
        model, data = build(pl, Measured), [loader(23, 5), loader(2, 5)]
        outcomes.append((trainer.validate(model, data, verbose=False), trainer.predict(model, data)))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=0, atol=1e-6)
    stopping = pl.callbacks.EarlyStopping("val_loss", min_delta=10, patience=1)
    trainer = on_cards(pl, enable_checkpointing=True, callbacks=[stopping])
    trainer.fit(build(pl), loader(29, 7), loader(11, 3))
    assert trainer.current_epoch == 2
    assert trainer.test(dataloaders=loader(11, 3), ckpt_path="best", verbose=False)[0]["test_loss"] > 0


def unused_parameters_seeds_lr_find_and_precision():
    trainer_for(pl, None).fit(alone := build(pl, Branches), loader(23, 6))
    for backend in (None, "gloo"):
        on_cards(pl, TuneDDPStrategy(split_batches=True, process_group_backend=backend)).fit(
            model := build(pl, Branches), loader(23, 6)
        )
        assert_same_weights(model, alone)
    runs = []
    for _ in range(2):
        pl.seed_everything(3)
        on_cards(pl, TuneDDPStrategy()).fit(model := build(pl, Noisy))
        runs.append(model)
    assert_same_weights(*runs, tolerance=0)
    rates = [
        pl.tuner.Tuner(trainer).lr_find(build(pl), loader(29, 7), num_training=20).suggestion()
        for trainer in (trainer_for(pl, None), on_cards(pl))
    ]
    assert rates[0] == rates[1]

    class Skipping(Witness):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 0 else self.net(batch[0].float()).square().mean()

    on_cards(pl, precision="16-mixed").fit(model := build(pl, Skipping).float(), loader(29, 7))
    torch.testing.assert_close(*model.weights, rtol=0, atol=0)


class Deep(Regression):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 64), *(nn.Linear(64, 64) for _ in range(8)), nn.Linear(64, 1)).double()

    def on_fit_start(self):
        self.after_setup = from_every_rank(torch.cuda.max_memory_allocated() if self.device.type == "cuda" else 0)

    def on_train_end(self):
        self.homes = from_every_rank({str(value.device) for value in self.parameters()})
        self.peaks = from_every_rank(torch.cuda.max_memory_allocated() if self.device.type == "cuda" else 0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def sharding_and_even_load():
    trainer_for(pl, None).fit(alone := build(pl, Deep), loader(29, 7), loader(11, 3))
    on_cards(pl, TuneFSDPStrategy(split_batches=True)).fit(model := build(pl, Deep), loader(29, 7), loader(11, 3))
    assert model.homes == [{"cuda:0"}, {"cuda:1"}]
    assert max(model.after_setup) < 0.8 * sum(value.nbytes for value in alone.parameters())
    assert {value.device.type for value in model.parameters()} == {"cpu"}
    assert_same_weights(model, alone)
    on_cards(pl).fit(model := build(pl, Deep), loader(32, 8))
    assert model.peaks[0] == pytest.approx(model.peaks[1], rel=0.05)


def a_batch_16_times_too_large():
    """On both cards. `tests/gpu` has it on one."""
    trainer_for(pl, None, max_epochs=1).fit(roomy := build(pl, Wide), loader(256, 256), loader(256, 256))
    trainer = on_cards(pl, TuneDDPStrategy(micro_batch_size="auto"), max_epochs=1)
    trainer.fit(model := build(pl, Cramped), loader(256, 256), loader(256, 256))
    assert_same_weights(model, roomy)


def habits_of_one_card(path):
    class Loading(Regression):
        def setup(self, stage):
            self.scale = torch.load(path)

        def loss(self, batch):
            return super().loss([batch[0] * self.scale + torch.zeros(4), batch[1]])

    class Naming(Regression):
        def loss(self, batch):
            return super().loss([batch[0].to("cuda:0"), batch[1]])

    torch.save(torch.full((4,), 2.0).cuda(), path)
    models, data = [build(pl, Loading), build(pl, Loading)], loader(16, 8)
    with torch.device("cuda"):
        trainer_for(pl, None, accelerator="gpu", max_epochs=3).fit(models[0], data)
        on_cards(pl).fit(models[1], data)
    assert_same_weights(*models)
    return lambda: on_cards(pl).fit(build(pl, Naming), data)


def running_out_of_memory():
    class Greedy(Regression):
        def training_step(self, batch, batch_idx):
            self.hoard = torch.empty(1 if self.global_rank else 2**28, dtype=torch.uint8, device=self.device)
            return super().training_step(batch, batch_idx)

    torch.cuda.set_per_process_memory_fraction(0.01)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        on_cards(pl, TuneDDPStrategy()).fit(build(pl, Greedy), loader(16, 4))
    card = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0]
    others = {"0": 14, "3": 10}.get(card, 0)
    for part in (
        f"Out of memory on rank 0 (node 127.0.0.1, gpu{card}, pid",
        "a batch of 2 on each rank",
        "this trial holds 0.00 GB",
        f"hold {others}.00 GB",
        "limits the trial to 0.16 GB",
        "Even two samples do not fit",
        "`TuneFSDPStrategy`",
    ):
        assert part in str(caught.value)


ALL = [
    a_model_that_is_already_on_the_card,
    evaluation_prediction_and_checkpoints,
    unused_parameters_seeds_lr_find_and_precision,
    sharding_and_even_load,
]
