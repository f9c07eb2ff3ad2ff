"""Whatever a rank does, the call ends with the right error and the next one works."""

import gc
import logging
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import lightning.pytorch
import pytest
import torch
from ray import tune

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, run_on_ranks, with_devices
from tests.faults import STAGES, Faulty, close_the_sockets, die_unnoticed, kill_self
from tests.models import Regression, Witness, build, from_every_rank, loader, trainer_for
from tests.searches import (
    assert_no_errors,
    first_time,
    is_running,
    note,
    notes,
    search,
    threads_of_process_groups,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("cluster")
PL = lightning.pytorch
SOON = 15
"""Seconds from a fault to its error. Far above the usual one or two, and far below every timeout in play."""


def fail(stage, rank, fault, kind, *, ranks=2, strategy=None, workers=0):
    marker = os.path.abspath("struck")
    trainer = trainer_for(PL, ranks, strategy=strategy, enable_checkpointing=True)
    with pytest.raises(kind) as caught:
        trainer.fit(build(PL, Faulty, stage, rank, fault, marker), loader(24, 2, num_workers=workers), loader(8, 2))
    assert time.time() - notes(marker)[0]["time"] < SOON
    assert not torch.distributed.is_initialized()
    return caught.value


class NeedsTwoError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raise_own():
    raise NeedsTwoError("this", "that")


@pytest.mark.parametrize("stage", STAGES)
def test_an_exception_keeps_its_type_and_names_its_rank(stage):
    message = str(fail(stage, 1, raise_own, NeedsTwoError))
    assert message.startswith("this and that\n\nRaised on rank 1 (node 127.0.0.1, cpu, pid")
    assert "in raise_own" in message


def test_an_error_that_is_kept_from_before_the_group_keeps_no_port():
    gc.collect()
    before = threads_of_process_groups()
    error = fail("unpickling", 1, raise_own, NeedsTwoError)
    wait_until(lambda: len(threads_of_process_groups()) <= len(before), seconds=10)
    assert error.__traceback__ is not None


def test_the_first_failure_is_reported_and_not_its_echoes():
    class DefinedHereError(ValueError):
        pass

    def fault():
        raise DefinedHereError("bad")

    message = str(fail("step", 2, fault, DefinedHereError, ranks=3))
    assert "rank 2" in message
    assert "onnection" not in message


def test_a_killed_rank_takes_its_loader_workers_along():
    assert "rank 1 (node 127.0.0.1, cpu" in str(fail("step", 1, kill_self, RuntimeError, workers=1))
    children = notes("struck")[0]["children"]
    assert children
    wait_until(lambda: not any(map(is_running, children)), seconds=10)


@pytest.mark.slow
def test_an_exit_on_another_rank_is_an_error():
    assert "SystemExit: 0" in str(fail("setup", 1, lambda: sys.exit(0), RuntimeError))


@pytest.mark.parametrize("stage", ["step", "validation"])
def test_an_error_on_rank_0_leaves_the_others_warm(stage):
    before = run_on_ranks(lambda: from_every_rank(os.getpid()), devices=2)
    assert "Raised on rank 0" in str(fail(stage, 0, raise_own, NeedsTwoError))
    trainer_for(PL, 2).fit(model := build(PL, Witness), loader(8, 2))
    assert model.pids == before


def test_a_rank_that_died_while_idle_is_replaced():
    before = run_on_ranks(lambda: from_every_rank(os.getpid()), devices=2)
    os.kill(before[1], signal.SIGKILL)
    assert run_on_ranks(lambda: from_every_rank(os.getpid()), devices=2)[1] != before[1]


def sleep_for_ever():
    while True:
        time.sleep(0.1)


@pytest.mark.parametrize(("stage", "rank"), [("step", 1), ("validation", 1), ("validation", 0)])
@pytest.mark.slow
def test_a_rank_that_hangs_is_named_at_the_timeout(stage, rank):
    strategy = TuneDDPStrategy(timeout=timedelta(seconds=4))
    message = str(fail(stage, rank, sleep_for_ever, TimeoutError, strategy=strategy))
    assert f"timeout of 4 s for rank {rank}. " in message
    assert "in sleep_for_ever" in message


@pytest.mark.parametrize("savers", [(0,), (1,), (0, 1)])
def test_any_ranks_may_save_and_ask_for_the_log_dir(pl, savers):
    class Model(Regression):
        def on_train_epoch_end(self):
            if self.global_rank in savers:
                self.trainer.save_checkpoint(path := f"{self.trainer.log_dir}/{self.current_epoch}.ckpt")
                assert 0 not in savers or torch.load(path)["global_step"] == self.global_step

    trainer = trainer_for(pl, 2, max_epochs=2, logger=pl.loggers.CSVLogger("logs"))
    trainer.fit(build(pl, Model), loader(8, 4))
    assert len(list(Path("logs/lightning_logs/version_0").glob("*.ckpt"))) == (2 if 0 in savers else 0)


def test_a_collective_on_one_rank_only_is_an_error():
    class Model(Regression):
        def on_train_batch_end(self, *args):
            if self.global_rank == 0:
                self.all_gather(1.0)

    with pytest.raises(RuntimeError, match="different collectives: rank 0 in all_gather"):
        trainer_for(PL, 2).fit(build(PL, Model), loader(8, 2))


def test_what_cannot_be_pickled_is_named_by_its_path():
    model = build(PL)
    model.door_lock = threading.Lock()
    with pytest.raises(TypeError, match=r"`model.door_lock` \(lock\).*setup\(\).*run_on_ranks"):
        trainer_for(PL, 2).fit(model, loader(8, 2))
    del model.door_lock
    (data := loader(8, 2)).dataset.files = {"log": [threading.Lock()]}
    with pytest.raises(TypeError, match=r"`train_dataloaders.dataset.files\['log'\]\[0\]`"):
        trainer_for(PL, 2).fit(model, data)


def test_warm_ranks_hold_no_model_or_data():
    def leftovers():
        kinds = (PL.LightningModule, PL.Trainer, torch.utils.data.TensorDataset)
        gc.unfreeze()
        found = sum(issubclass(type(each), kinds) for each in gc.get_objects())
        gc.freeze()  # or each later call would wait half a second for this rank's garbage collection
        return from_every_rank(found)

    trainer_for(PL, 2).fit(build(PL), loader(8, 2))
    fail("validation", 0, raise_own, NeedsTwoError)
    gc.collect()  # this process freezes too, and would keep the groups in earlier errors' tracebacks for good
    assert run_on_ranks(leftovers, devices=2)[1] == 0


@pytest.mark.slow
def test_a_rank_0_that_stays_blocked_in_a_collective_is_ended_and_retried(tmp_path):
    def function():
        torch.distributed.barrier()
        if torch.distributed.get_rank() == 1 and first_time(tmp_path / "once"):
            die_unnoticed(tmp_path / "death")
        torch.distributed.all_reduce(total := torch.ones(()))
        return total.item()

    def train(config):
        logging.getLogger("lightning_tune_dp").addHandler(logging.FileHandler(tmp_path / "said"))
        note(tmp_path / "attempts", os.getpid())
        return {"total": run_on_ranks(function)}

    try:
        results = search(with_devices(train, 2), failures=1)
        assert is_running(notes("death")[0]["holder"])
    finally:
        close_the_sockets("death")
    assert_no_errors(results)
    assert results[0].metrics["total"] == 2
    assert len(set(notes("attempts"))) == 2
    said = (tmp_path / "said").read_text()
    assert "the trial's process ends. The cause was" in said
    assert "ProcessDiedError: The process of rank 1" in said


@pytest.mark.slow
def test_a_failed_trial_keeps_its_error_and_the_search_goes_on(tmp_path):
    def train(config):
        model = build(PL, Faulty, "step", config["rank"], lambda: 1 / 0, tmp_path / "struck")
        PL.Trainer(strategy="tune_ddp", max_epochs=1, callbacks=[TuneReportCallback(on="train_epoch_end")]).fit(
            model, loader(8, 2)
        )

    results = search(with_devices(train, 2, cpus_per_device=4), {"rank": tune.grid_search([1, None])})
    failed, finished = sorted(results, key=lambda result: result.error is None)
    assert isinstance(failed.error, ZeroDivisionError)
    assert "Raised on rank 1" in str(failed.error)
    assert finished.error is None
    assert finished.metrics["training_iteration"] == 1


def test_a_traceback_leads_with_the_users_own_line():
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (1 / (1 - self.global_rank))

    with pytest.raises(ZeroDivisionError) as caught:
        trainer_for(PL, 2).fit(build(PL, Model), loader(8, 2))
    where = f"{__file__}:{Model.training_step.__code__.co_firstlineno + 1} in training_step"
    assert f"), at {where}:" in str(caught.value)
    assert str(caught.value).count('File "') == 1
