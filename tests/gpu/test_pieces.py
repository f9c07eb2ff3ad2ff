"""Pieces on cards: their random numbers, and memory that really runs out."""

from functools import partial

import pytest
import torch
from torch import nn

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy
from tests.gpu.ranks import on_cards
from tests.integration.test_piece_noise import noisy
from tests.models import Regression, loader
from tests.one_device import assert_warns, fitting, run

pytestmark = pytest.mark.usefixtures("two_ranks")
MB = 2**20
ON_CARDS = {"accelerator": "gpu", "devices": 1}


def strategy_on(ranks, kind=TuneDDPStrategy, **arguments):
    return partial(kind, **arguments) if ranks == 1 else partial(on_cards, kind, **arguments)


@pytest.mark.parametrize("kind", [TuneDDPStrategy, TuneFSDPStrategy])
def test_dropout_and_batchnorm_give_one_answer(kind):
    (expected, _), (actual, said) = (
        run(noisy(), ranks, strategy_on(ranks, kind, micro_batch_size=3), **ON_CARDS) for ranks in (1, 2)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9, check_device=False)
    assert_warns(said)


class Wide(Regression):
    """A sample takes about 4 MB on its way through."""

    room = None

    def __init__(self):
        super().__init__()
        self.register_buffer("grid", torch.linspace(0, 1, MB // 8, dtype=torch.float64))
        self.net = nn.Linear(4, 1).double()

    def forward(self, x):
        return (self.net(x) * self.grid).tanh().sin().mean(1, keepdim=True)

    def on_fit_start(self):
        if self.room is not None and self.global_rank == self.trainer.world_size - 1:
            self(torch.zeros(2, 4, dtype=torch.float64, device=self.device)).sum().backward()  # cuBLAS's workspaces
            self.zero_grad()
            torch.cuda.empty_cache()
            allowed = torch.cuda.memory_reserved(self.device) + self.room
            total = torch.cuda.get_device_properties(self.device).total_memory
            torch.cuda.set_per_process_memory_fraction(allowed / total, self.device)

    def teardown(self, stage):
        if self.room is not None:
            torch.cuda.set_per_process_memory_fraction(1.0, self.trainer.strategy.root_device)


class Cramped(Wide):
    room = 4 * 16 * MB


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_batch_16_times_too_large_trains_to_the_weights_of_a_roomy_run(ranks):
    def program(mixin):
        return fitting(mixin, lambda: loader(512, 256), lambda: loader(256, 256), max_epochs=1, num_sanity_val_steps=0)

    expected, _ = run(program(Wide), None, **ON_CARDS)
    actual, said = run(program(Cramped), ranks, strategy_on(ranks, micro_batch_size="auto"), **ON_CARDS)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9, check_device=False)
    assert any(f"in pieces of {size} samples" in said[-1] for size in (16, 8, 4)), said
