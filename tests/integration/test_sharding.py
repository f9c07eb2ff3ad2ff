"""`TuneFSDPStrategy` on CPU ranks."""

import copy
import gc

import lightning.pytorch
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from lightning_tune_dp import TuneFSDPStrategy, run_on_ranks
from tests.models import Regression, Witness, assert_same_weights, build, from_every_rank, loader, trainer_for
from tests.one_device import assert_one_answer, needs_sharding
from tests.searches import threads_of_process_groups, wait_until

pytestmark = [pytest.mark.usefixtures("cluster"), needs_sharding]
PL = lightning.pytorch


def sharded(pl, ranks, policy=None, **options):
    strategy = TuneFSDPStrategy(split_batches=True, auto_wrap_policy=policy)
    return trainer_for(pl, ranks, strategy=strategy, **options)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_one_device_answer_and_an_ordinary_model_afterwards(pl, ranks, tmp_path):
    outcomes = []
    for devices in (None, ranks):
        model, trainer = build(pl, Witness), sharded(pl, devices, accumulate_grad_batches=2, gradient_clip_val=0.5)
        trainer.fit(model, loader(29, 7, shuffle=True), loader(11, 3))
        metrics, state = dict(trainer.callback_metrics), trainer.optimizers[0].state_dict()["state"]
        tested = trainer.test(model, loader(3, 5), verbose=False)
        outcomes.append((model.state_dict(), metrics, state, tested, trainer.predict(model, loader(11, 3))))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=0, atol=1e-9)
    assert type(model.net[0]) is nn.Linear
    assert type(model.net[0].weight) is nn.Parameter
    assert copy.deepcopy(model)(torch.zeros(1, 4, dtype=torch.float64)).shape == (1, 1)


def test_checkpoints_load_on_one_device_and_resume_on_any_number(tmp_path):
    trainer_for(PL, None, max_epochs=4).fit(unbroken := build(PL), loader(29, 7))
    saving = PL.callbacks.ModelCheckpoint(tmp_path)
    sharded(PL, 3, max_epochs=2, callbacks=[saving], enable_checkpointing=True).fit(model := build(PL), loader(29, 7))
    assert_same_weights(type(model).load_from_checkpoint(saving.best_model_path), model, tolerance=0)
    for ranks in (None, 2):
        sharded(PL, ranks, max_epochs=4).fit(
            model := build(PL, seed=9), loader(29, 7), ckpt_path=saving.best_model_path
        )
        assert_same_weights(model, unbroken)


def test_lr_find():
    found = []
    for ranks in (None, 2):
        finder = PL.tuner.Tuner(sharded(PL, ranks)).lr_find(model := build(PL), loader(29, 7), num_training=20)
        assert_same_weights(model, build(PL), tolerance=0)
        found.append(finder.suggestion())
    assert found[0] == found[1]


class Tied(Regression):
    def __init__(self):
        super().__init__()
        block = [nn.Linear(4, 4), nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 1, 8, dropout=0), nn.Linear(4, 1)]
        block[1].weight = block[0].weight
        self.net = nn.Sequential(*block).double()

    def forward(self, x):
        return self.net(x[None])[0]

    def on_train_start(self):
        self.units = [name for name, module in self.named_modules() if isinstance(module, FSDPModule)]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


@pytest.mark.parametrize(
    ("policy", "units"),
    [
        (None, ["", "net.2"]),
        ({nn.MultiheadAttention}, ["", "net.2.self_attn"]),
        (lambda module: getattr(module, "out_features", 0) == 1, ["", "net.3"]),
    ],
)
def test_policies_and_tied_weights(policy, units):
    trainer_for(PL, None).fit(alone := build(PL, Tied), loader(9, 4))
    sharded(PL, 2, policy).fit(together := build(PL, Tied), loader(9, 4))
    assert together.units == units
    assert together.net[0].weight is together.net[1].weight
    assert_same_weights(together, alone)


class Late(Regression):
    def __init__(self, how):
        super().__init__()
        self.how, self.net = how, None

    def configure_model(self):
        if self.net is None:
            with torch.device("meta" if self.how == "meta" else "cpu"):
                layers = (nn.Linear(4, size, dtype=torch.float64) for size in (4, 4, 1))
                self.net = nn.Sequential(*(fully_shard(each) if self.how == "by hand" else each for each in layers))


@pytest.mark.parametrize("how", ["plain", "meta", "by hand"])
def test_configure_model(how):
    trainer_for(PL, None).fit(alone := build(PL, Late, "plain"), loader(9, 4))
    sharded(PL, 2).fit(together := build(PL, Late, how), loader(9, 4))
    assert_same_weights(together, alone)


def test_a_step_that_returns_none_on_one_rank_is_skipped_by_all():
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            return None if batch_idx == 1 and self.global_rank == self.trainer.world_size - 1 else loss

    trainer_for(PL, None).fit(alone := build(PL, Model), loader(12, 4))
    sharded(PL, 2).fit(together := build(PL, Model), loader(12, 4))
    assert_same_weights(together, alone)


def test_each_rank_holds_its_part_and_all_hold_the_same():
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 4)).double()

        def on_train_batch_end(self, *args):
            state = self.optimizers().state
            tensors = [each for value in self.parameters() for each in (value, value.grad, state[value]["exp_avg"])]
            self.held = from_every_rank(sum(each.to_local().numel() for each in tensors))

    sharded(PL, 4).fit(model := build(PL, Model), loader(8, 4))
    assert model.held == [3 * sum(value.numel() for value in model.parameters()) / 4] * 4


def test_inside_run_on_ranks_every_rank_starts_from_rank_0s_weights():
    def train():
        model = build(PL, seed=torch.distributed.get_rank())
        sharded(PL, 1).fit(model, loader(9, 4))
        return from_every_rank(model.state_dict())

    trainer_for(PL, None).fit(alone := build(PL), loader(9, 4))
    for state in run_on_ranks(train, devices=2):
        assert_same_weights(state, alone)


def test_validating_a_recurrent_layer_which_caches_its_weights():
    class Recurrent(Regression):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(4, 4).double()

        def forward(self, x):
            return self.net(self.rnn(x[None])[0][0])

    def program(make_trainer):
        return make_trainer().validate(build(PL, Recurrent), loader(24, 3), verbose=False)

    assert_one_answer(program, strategy=TuneFSDPStrategy, tolerance=1e-6)


def test_validation_uses_the_running_statistics_of_the_checkpoint():
    class Normed(Regression):
        def __init__(self):
            super().__init__()
            self.net.insert(1, nn.BatchNorm1d(8).double())

    trainer = sharded(PL, 2)
    trainer.fit(model := build(PL, Normed), loader(16, 8), loader(11, 3))
    alone = trainer_for(PL, None).validate(model, loader(11, 3), verbose=False)[0]["val_loss"]
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(alone, abs=1e-9)


def test_sync_batchnorm_is_put_in_for_the_fit_and_taken_out_again():
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4).double()

        def on_fit_start(self):
            self.synced = from_every_rank(isinstance(self.norm, nn.SyncBatchNorm))

    trainer = trainer_for(PL, 2, strategy=TuneFSDPStrategy(), sync_batchnorm=True, limit_train_batches=0)
    trainer.fit(model := build(PL, Model), loader(8, 4))  # no step, since that layer trains only on real cards
    assert model.synced == [True, True]
    assert not isinstance(model.norm, nn.SyncBatchNorm)
    assert model.norm.weight.tolist() == [1] * 4


def test_copies_of_sharded_tensors_do_not_keep_the_group():
    class Averaging(Regression):
        def on_train_end(self):
            self.average = [copy.deepcopy(value.detach()) / 2 for value in self.parameters()]
            self.threads = threads_of_process_groups()

    gc.collect()  # tracebacks of earlier tests' errors may still hold their groups
    sharded(PL, 2).fit(model := build(PL, Averaging), loader(8, 4))
    assert model.threads
    wait_until(lambda: not threads_of_process_groups(), seconds=10)


@pytest.mark.parametrize("shape", [(2,), (1, 2)])
def test_the_users_own_mesh_does_not_keep_its_groups(shape):
    def train():
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        model = fully_shard(nn.Linear(5, 3), mesh=mesh)
        model(torch.ones(1, 5)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        return threads_of_process_groups()

    gc.collect()
    assert run_on_ranks(train, devices=2)
    wait_until(lambda: not threads_of_process_groups(), seconds=10)
