"""No wait is without a deadline."""

import os
import signal
import threading
import time
from datetime import timedelta

import lightning.pytorch as pl
import psutil
import pytest
import ray
import torch
from lightning.pytorch.loggers import CSVLogger
from ray import tune
from torch.utils.data import DataLoader, TensorDataset

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy, TuneReportCallback, run_on_ranks, with_devices
from lightning_tune_dp._ranks import joining, leader, pool
from lightning_tune_dp._ranks.failures import monitor
from lightning_tune_dp._ranks.process.layout import Layout, Node, first_devices
from lightning_tune_dp._ranks.transport import group
from tests.faults import Faulty
from tests.models import QUIET, build, from_every_rank, loader, rows, trainer_for
from tests.one_device import needs_sharding
from tests.searches import assert_no_errors, first_time, is_running, note, notes, search, wait_until, write_script

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
SHORT = timedelta(seconds=2)


def pids():
    return from_every_rank(os.getpid())


def test_a_rank_that_is_stuck_in_unpickling_is_named_with_the_users_frame(caplog, monkeypatch):
    class Stuck(TensorDataset):
        def __setstate__(self, state):
            time.sleep(600)

    monkeypatch.setattr(monitor, "SECONDS_UNTIL_A_WAIT_IS_SAID", 1)
    trainer_for(pl, 2, max_epochs=1).fit(build(pl), loader(4, 2))
    with pytest.raises(TimeoutError, match=r"(?s)2 s for rank 1.*in __setstate__"):
        trainer_for(pl, 2, strategy=TuneDDPStrategy(timeout=SHORT)).fit(build(pl), DataLoader(Stuck(*rows(4).tensors)))
    assert "Rank 0 has waited for 1 s: rank 1 (node" in caplog.text


def test_a_stopped_rank_is_named_and_ended():
    stopped = run_on_ranks(pids, devices=2)[1]
    os.kill(stopped, signal.SIGSTOP)
    with pytest.raises(TimeoutError, match="rank 1 does not answer"):
        run_on_ranks(pids, devices=2, timeout=SHORT)
    wait_until(lambda: not is_running(stopped), seconds=10)


@pytest.mark.slow
@pytest.mark.parametrize("freeze", ["os.kill(os.getpid(), signal.SIGSTOP)", "time.sleep(600)"])
@pytest.mark.parametrize("when", ["importing", "unpickling"])
def test_a_new_rank_that_freezes_gets_no_time_for_imports(when, freeze, tmp_path, monkeypatch):
    code = f"import os, signal, time\nopen({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))\n{freeze}"

    class Freezing:
        def __reduce__(self):
            return exec, (code, {})

    monkeypatch.setattr(joining, "_SECONDS_FOR_IMPORTS", 86_400)
    pool.dismiss()
    if when == "importing":
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(pool, "_heavy_modules", lambda: [write_script(code, "freezing.py").removesuffix(".py")])
    with pytest.raises(TimeoutError, match="rank 1 does no work" if when == "importing" else "2 s for rank 1"):
        run_on_ranks(print, Freezing(), devices=2, timeout=SHORT)
    wait_until(lambda: not is_running(notes("pid")[0]), seconds=10)


@pytest.mark.slow
def test_a_new_rank_may_work_for_longer_than_the_timeout():
    class Slow:
        def __reduce__(self):
            work = "import time\nwhile time.time() < end: sum(range(10**6)), time.sleep(0.2)"
            compiler = f"import time; end = time.time() + 4; exec({work!r})"
            return exec, (
                f"{compiler}; import subprocess, sys; subprocess.run([sys.executable, '-c', {compiler!r}])",
                {},
            )

    pool.dismiss()
    assert len(run_on_ranks(lambda _: pids(), Slow(), devices=2, timeout=SHORT)) == 2


@pytest.mark.parametrize("fails", [False, True])
def test_a_group_that_does_not_end(fails, monkeypatch):
    def work():
        if fails:
            raise KeyError

    may_end, destroy = threading.Event(), torch.distributed.destroy_process_group
    with monkeypatch.context() as patch:
        patch.setattr(group, "_SECONDS_TO_LEAVE", 0)
        patch.setattr(torch.distributed, "destroy_process_group", lambda: may_end.wait(60) and destroy())
        try:
            with pytest.raises(KeyError if fails else TimeoutError):
                run_on_ranks(work, devices=1, timeout=timedelta(seconds=0.5))
            with pytest.raises(RuntimeError, match="not managed to end a call's process group"):
                run_on_ranks(work, devices=1)
        finally:
            may_end.set()
            wait_until(lambda: not torch.distributed.is_initialized() and not group.is_stuck())
    assert run_on_ranks(pids, devices=1) == [os.getpid()]


def test_on_one_machine_no_name_server_is_waited_for():
    """A TCPStore would ask one."""

    def store():
        found = torch.distributed.distributed_c10d._get_default_store()
        while isinstance(found, torch.distributed.PrefixStore):
            found = found.underlying_store
        return from_every_rank((type(found).__name__, getattr(found, "path", None)))

    first, second = run_on_ranks(store, devices=2)
    assert first == second == ("FileStore", first[1])
    assert not os.path.exists(first[1])


def test_a_rank_that_is_never_scheduled(monkeypatch):
    monkeypatch.setattr(joining, "_SECONDS_FOR_A_PROCESS", 0)
    pool.dismiss()
    never = ray.remote(resources={"nowhere": 1})(pool.FollowerActor)
    monkeypatch.setattr(pool, "_start", lambda *args: never.remote(1, {}, None, None))
    with pytest.raises(TimeoutError, match="rank 1 has not been given a process by Ray"):
        leader.run(print, {}, Layout((Node(first_devices(2, gpu=False)),)), timeout=SHORT)


@pytest.mark.slow
@needs_sharding
@pytest.mark.parametrize("rank", [0, 1])
def test_a_hang_under_sharding_is_named_with_the_users_frame(rank):
    def sleep_for_ever():
        while True:
            time.sleep(0.1)

    trainer = trainer_for(pl, 2, strategy=TuneFSDPStrategy(timeout=timedelta(seconds=4)))
    with pytest.raises(TimeoutError, match=rf"(?s)4 s for rank {rank}\. .*in sleep_for_ever"):
        trainer.fit(build(pl, Faulty, "step", rank, sleep_for_ever, os.path.abspath("struck")), loader(24, 2))


def test_a_module_that_trains_as_it_is_imported(tmp_path, monkeypatch):
    source = """
        import os
        from lightning_tune_dp import run_on_ranks
        os.environ["DEPTH"] += "+"
        assert len(os.environ["DEPTH"]) < 4, "a chain of ranks"
        def work(): pass
        run_on_ranks(work, devices=2)
    """
    write_script(source, "trains_at_once.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("DEPTH", "")
    with pytest.raises(RuntimeError, match=r'`trains_at_once` trains as it is imported.*__name__ == "__main__"'):
        import trains_at_once  # noqa: F401


@pytest.mark.slow
def test_a_slow_teardown_does_not_fail_the_next_trial():
    class Slow(CSVLogger):
        def finalize(self, status):
            time.sleep(3)

    def train(config):
        trainer = pl.Trainer(strategy="tune_ddp", callbacks=[TuneReportCallback()], **QUIET | {"logger": Slow(".")})
        trainer.fit(build(pl), loader(4, 2), loader(2, 2))

    results = search(with_devices(train, 1), num_samples=2, max_concurrent_trials=1, stop={"training_iteration": 1})
    assert_no_errors(results)
    assert results[0].metrics["pid"] == results[1].metrics["pid"]


@pytest.mark.slow
def test_tune_does_not_retry_the_trial_whose_actor_dies_between_two_and_restore_does():
    """Plain Tune. Once it does retry, the manual and the soak can drop their word on this."""

    def train(config):
        try:
            tune.report({"score": 1})
        finally:
            if first_time(marker):
                os.kill(os.getpid(), signal.SIGKILL)

    marker = os.path.abspath("once")
    results = search(train, num_samples=2, max_concurrent_trials=1, stop={"training_iteration": 1}, failures=3)
    assert [type(result.error) for result in results] == [type(None), ray.exceptions.ActorDiedError]
    results = tune.Tuner.restore(results.experiment_path, train, restart_errored=True).fit()
    assert [(result.error, result.metrics["score"]) for result in results] == [(None, 1)] * 2


@pytest.mark.slow
def test_a_trial_whose_own_process_is_stopped_is_ended_and_retried(tmp_path):
    def train(config):
        note(tmp_path / "attempts", run_on_ranks(lambda: os.getpid(), timeout=SHORT))
        if first_time(tmp_path / "once"):
            os.kill(os.getpid(), signal.SIGSTOP)

    assert_no_errors(search(with_devices(train, 2), failures=1))
    assert len(set(notes("attempts"))) == 2


@pytest.mark.slow
def test_a_stopped_loader_worker_ends_the_call_and_is_ended(tmp_path):
    def stop_a_worker():
        (worker,) = (child for child in psutil.Process().children() if child.cmdline() == psutil.Process().cmdline())
        note(tmp_path / "worker", worker.pid)
        worker.suspend()

    trainer = trainer_for(pl, 2, strategy=TuneDDPStrategy(timeout=SHORT))
    with pytest.raises((TimeoutError, RuntimeError), match=r"for rank 0|DataLoader worker"):
        trainer.fit(build(pl, Faulty, "step", 0, stop_a_worker, tmp_path / "struck"), loader(48, 2, num_workers=1))
    wait_until(lambda: not is_running(notes("worker")[0]), seconds=10)
