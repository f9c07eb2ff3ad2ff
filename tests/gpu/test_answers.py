"""The one-device answer on cards."""

import threading
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import default_collate

from lightning_tune_dp import TuneFSDPStrategy
from lightning_tune_dp._ranks.transport import group
from tests import one_device
from tests.gpu.ranks import on_cards, trainer_on_cards
from tests.integration import test_collected, test_evaluation_noise, test_one_model
from tests.integration.test_step import events_of_a_step
from tests.integration.test_training import Branches
from tests.models import Regression, Witness, build, from_every_rank, loader, rows
from tests.one_device import evaluating, fitting

pytestmark = pytest.mark.usefixtures("two_ranks")
STRATEGIES = {
    "DDP over NCCL": on_cards,
    "DDP over gloo": partial(on_cards, process_group_backend="gloo"),
    "FSDP": partial(on_cards, TuneFSDPStrategy),
    "FSDP with offload": partial(on_cards, TuneFSDPStrategy, offload_policy=CPUOffloadPolicy()),
}
DATA = (lambda: loader(29, 7, shuffle=True, pin_memory=True), lambda: loader(11, 3))


def assert_one_answer(program, strategy=on_cards, **options):
    return one_device.assert_one_answer(
        program, strategy=strategy, accelerator="gpu", devices=1, max_epochs=2, **options
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_parity(strategy):
    program = fitting(test_collected.Remembering, *DATA, keep=["outputs", "losses"], gradient_clip_val=0.5)
    assert_one_answer(program, STRATEGIES[strategy])


@pytest.mark.parametrize("strategy", ["DDP over NCCL", "FSDP with offload"])
def test_resuming(strategy, tmp_path):
    def program(make_trainer):
        (trainer := make_trainer(max_epochs=1)).fit(build(pl), loader(29, 7))
        trainer.save_checkpoint(tmp_path / "saved.ckpt")
        make_trainer().fit(model := build(pl), loader(29, 7), ckpt_path=tmp_path / "saved.ckpt")
        return model.state_dict()

    assert_one_answer(program, STRATEGIES[strategy])


def test_offload_with_an_optimizer_that_starts_with_a_state_and_not_with_a_scaler():
    class Model(Regression):
        def configure_optimizers(self):
            return torch.optim.Adagrad(self.parameters(), lr=0.1, foreach=False)

    assert_one_answer(fitting(Model, DATA[0]), STRATEGIES["FSDP with offload"])
    with pytest.raises(ValueError, match='Pass `precision="bf16-mixed"`'):
        trainer_on_cards(STRATEGIES["FSDP with offload"](), precision="16-mixed").fit(build(pl), DATA[0]())


def on_the_card():
    """Without a generator, simulated cards draw from the CPU's."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    return {"generator": generator, "device": generator.device}


def test_a_collate_fn_that_draws_on_the_card():
    def collate(samples):
        x, y, _ = default_collate(samples)
        return x + torch.randn(x.shape, **on_the_card()).cpu(), y

    assert_one_answer(fitting(Regression, lambda: loader(32, 8, collate_fn=collate)))


def test_ranks_with_batches_of_their_own_share_a_shuffle_on_the_card():
    class Shuffled:
        def __len__(self):
            return 8

        def __iter__(self):
            return (rows(32)[chosen] for chosen in torch.randperm(32, **on_the_card()).cpu().split(4))

    trainer_on_cards(on_cards(split_batches=False), max_epochs=3).fit(model := build(pl, Witness), Shuffled())
    assert torch.tensor(model.steps).view(3, 32).sort().values.tolist() == [list(range(32))] * 3


def test_the_choice_of_attention_kernels_reaches_the_ranks():
    class Model(Regression):
        def on_train_end(self):
            self.may_flash = from_every_rank(torch.backends.cuda.flash_sdp_enabled())

    with sdpa_kernel(SDPBackend.MATH):
        trainer_on_cards().fit(model := build(pl, Model), loader(8, 4))
    assert model.may_flash == [False, False]


def test_collected_outputs_and_metrics():
    assert_one_answer(fitting(test_collected.Scored, *DATA, keep=["errors"]), tolerance=1e-5)
    assert_one_answer(evaluating("predict", test_collected.Counts, DATA[1], ["total"]), warns=["`model.total`"])


@pytest.mark.parametrize(
    "mixin",
    [
        Branches,
        test_one_model.Converted,
        test_one_model.PlainBackward,
        test_one_model.Sparse,
        test_one_model.OddBuffers,
    ],
)
def test_gradients(mixin):
    assert_one_answer(fitting(mixin, DATA[0]))


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision(precision):
    class Model(Witness):
        def __init__(self):
            super().__init__(lr=0.01)
            self.float()

        def loss(self, batch):
            return (self(batch[0].float()).float() - batch[1].float()).square().mean()

        def on_train_end(self):
            super().on_train_end()
            torch.testing.assert_close(self.weights[0], self.weights[-1], rtol=0, atol=0)
            assert not torch.equal(self.weights[0][0], build(pl).net[0].weight.float())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    assert_one_answer(fitting(Model, lambda: loader(112, 8), precision=precision), tolerance=0.05)


@pytest.mark.parametrize("strategy", [partial(on_cards, bucket_cap_mb=1e-5), STRATEGIES["FSDP"]], ids=["DDP", "FSDP"])
def test_sync_batchnorm(strategy):
    """The last batch leaves one rank with a stand-in, and one sample alone takes the branch."""

    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.net[1] = nn.Sequential(nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten(), nn.Tanh()).double()
            self.for_row_3 = nn.Linear(4, 1).double()

        def on_fit_start(self):
            self.branches = not getattr(self.trainer.strategy, "shards", False)
            if self.branches:
                self.net[0].weight.register_hook(lambda gradient: 1 * gradient)

        def loss(self, batch):
            x, y, row = batch
            extra = (row == 3)[:, None] * self.for_row_3(x) if (row == 3).any() or not self.branches else 0
            return (self(x) + extra - y).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    assert_one_answer(fitting(Model, *DATA, sync_batchnorm=True), strategy, tolerance=1e-7)


def test_a_backward_pass_runs_in_the_thread_of_its_step():
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            (loss := self.loss(batch)).register_hook(lambda _: self.note_thread())
            return loss

        def note_thread(self):
            assert threading.get_ident() == self.thread

        def setup(self, stage):
            self.thread = threading.get_ident()

    trainer_on_cards(max_epochs=1).fit(build(pl, Model), loader(8, 4))


def test_a_step_reads_nothing_from_the_card():
    events = events_of_a_step(5, reading=False, strategy=on_cards(), accelerator="gpu", devices=1)
    assert events == ["round trip", "backward"]


def test_evaluation_needs_no_communicator():
    class Model(test_collected.Collecting):
        def teardown(self, stage):
            self.collectives = max(from_every_rank(group.nccl_collectives() or 0))

    def program(make_trainer):
        make_trainer().validate(model := build(pl, Model), loader(11, 3), verbose=False)
        return model.collectives

    assert assert_one_answer(program) == 0


def test_an_evaluation_that_samples_on_the_card():
    assert_one_answer(fitting(test_evaluation_noise.Sampling, *DATA))
    assert_one_answer(evaluating("predict", test_evaluation_noise.Wide, lambda: loader(200, 64)))
