"""`run_on_ranks`, and other ways in that do not start from a script's own Trainer."""

import os
import sys
import threading

import lightning.pytorch
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.cli import LightningCLI
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from lightning_tune_dp import report, run_on_ranks
from tests.models import QUIET, Witness, assert_same_weights, build, from_every_rank, loader, trainer_for

pytestmark = pytest.mark.usefixtures("cluster")


def test_it_looks_like_torchrun_and_puts_the_environment_back():
    def function(first, second):
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "LEFT_BEHIND")
        seen = from_every_rank([first + second, dist.get_rank(), *map(os.environ.get, names)])
        os.environ["LEFT_BEHIND"] = "yes"
        report({"outside a trial": 1})
        dist.destroy_process_group()
        return seen

    before = dict(os.environ)
    for _ in range(2):
        expected = [[3, rank, str(rank), str(rank), "2", "2", "127.0.0.1", None] for rank in range(2)]
        assert run_on_ranks(function, 1, 2, devices=2) == expected
    assert dict(os.environ) == before


def test_a_trainer_inside_uses_these_ranks_and_sends_nothing(pl):
    name = pl.__name__

    def function():
        pl = __import__(name, fromlist=["Trainer"])
        model, trainer = build(pl, Witness), trainer_for(pl, 1, split=True)
        model.lock = threading.Lock()
        trainer.fit(model, loader(29, 7))
        return model, from_every_rank(os.getpid()), len(trainer.predict(model, loader(9, 2)))

    model, pids, batches = run_on_ranks(function, devices=3)
    assert model.pids == pids
    assert len(set(pids)) == 3
    assert batches == 5
    trainer_for(pl, None).fit(alone := build(pl), loader(29, 7))
    assert_same_weights(model, alone)


def test_pipeline_parallelism():
    def function():
        torch.manual_seed(0)
        layers, x = [torch.nn.Linear(3, 3) for _ in range(2)], torch.randn(4, 3)
        stage = PipelineStage(layers[dist.get_rank()], dist.get_rank(), 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, n_microbatches=2)
        output = schedule.step(x) if dist.get_rank() == 0 else schedule.step()
        return from_every_rank(output)[1], layers[1](layers[0](x))

    torch.testing.assert_close(*run_on_ranks(function, devices=2))


class ForTheCommandLine(Witness, lightning.pytorch.LightningModule):
    def train_dataloader(self):
        return loader(8, 4)


def test_lightning_cli_takes_the_strategy_from_yaml(tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text(
        "trainer:\n"
        "  accelerator: cpu\n"
        "  devices: 2\n"
        "  max_epochs: 1\n"
        "  strategy:\n"
        "    class_path: lightning_tune_dp.TuneDDPStrategy\n"
        "    init_args:\n"
        "      split_batches: true\n"
        "      timeout: '0:05:00'\n"
        "  callbacks:\n"
        "    - class_path: lightning_tune_dp.TuneReportCallback\n"
    )
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "run.yaml"])
    cli = LightningCLI(ForTheCommandLine, trainer_defaults=QUIET)
    assert cli.model.slices == [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
    assert cli.trainer.strategy.timeout.total_seconds() == 300
    assert "lightning_tune_dp.TuneDDPStrategy" in (tmp_path / "config.yaml").read_text()


@pytest.mark.slow
def test_calls_that_end_with_a_collective_leave_their_group():
    """With torch 2.6, one would now and then hang if the group were simply destroyed."""
    assert {len(run_on_ranks(from_every_rank, 1, devices=2)) for _ in range(200)} == {2}
