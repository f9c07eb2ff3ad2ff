"""`gpu_fraction` and `gpu_memory_gb`."""

import os
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import optuna
import pytest
import ray
import torch
from ray import tune

from lightning_tune_dp import optimize, run_on_ranks, with_devices
from lightning_tune_dp._tune import broker, capacity
from lightning_tune_dp._tune.request import Request
from tests.models import from_every_rank
from tests.searches import assert_no_errors, first_time, meet, note, notes, run_example, run_python, search, wait_until
from tests.simulated import cards

pytestmark = pytest.mark.broad
GB = 2**30


@pytest.mark.slow
def test_shares_are_spread_capped_reused_and_given_back(no_cluster, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,2,7,1")
    ray.init(num_cpus=32, include_dashboard=False)
    stranger = ray.util.placement_group([{"GPU": 1}])
    ask = ray.remote(num_cpus=0, num_gpus=1)(lambda: int(ray.get_gpu_ids()[0]))
    taken = ray.get(
        ask.options(
            scheduling_strategy=ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(stranger)
        ).remote()
    )

    def function(number):
        torch.distributed.all_reduce(torch.ones(1).cuda())
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(int(7.5 * GB), dtype=torch.uint8, device="cuda")
        torch.empty(int(6.9 * GB), dtype=torch.uint8, device="cuda")
        return from_every_rank(os.getpid())

    def train(config):
        torch.zeros(1).cuda()
        note(tmp_path / "trials", {"pids": run_on_ranks(function, config["number"])})
        meet(tmp_path / "met", 3)
        if config["number"] == 0:
            assert not ray.available_resources().get("GPU")
        if first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        meet(tmp_path / "met", 4)  # the fourth can start only on the shares of the one that was killed

    results = search(with_devices(train, 2, gpu_fraction=0.5), {"number": tune.grid_search(list(range(6)))})
    assert results.num_errors == 1
    trials = notes(tmp_path / "trials")
    held = [cards.one_card_each(trial["pids"]) for trial in trials]
    assert len(held) == 6
    assert all(len(set(trial)) == 2 for trial in held)
    assert Counter(card for trial in held[:3] for card in trial) == dict.fromkeys({6, 2, 7, 1} - {taken}, 2)
    assert taken not in {card for trial in held for card in trial}
    assert len({trial["pids"][0] for trial in trials}) < 6
    assert "4 GPUs; each trial runs on 2 and takes 50% of each: 4 trials at a time." in caplog.text
    wait_until(lambda: ray.available_resources().get("GPU") == 3, seconds=10)


def test_the_advice_for_tiny_shares_knows_the_cards_and_the_host(cluster):
    plan = capacity.plan_for(Request(1, cpus_per_device=16, gpu_fraction=0.01), 1)
    trials = int(re.search(r"would let (\d+) run\. More would run out of memory", plan.describe())[1])
    assert plan.card_gb == 16
    assert 2 < trials <= ray.cluster_resources()["memory"] / (0.6 * GB)


@pytest.mark.slow
def test_trials_avoid_busy_cards_and_wait_for_room(cluster, tmp_path):
    def worker_logs():
        logs = Path(os.environ["RAY_TMPDIR"], "ray/session_latest/logs")
        return "".join(path.read_text() for path in logs.glob("worker-*.err"))

    def train(config):
        torch.zeros(1).cuda()
        note(tmp_path / "pids", os.getpid())
        wait_until(lambda: "Waiting for 1 GPU with 8 GB free" in worker_logs())
        meet(tmp_path / "met", 6)

    assert_no_errors(search(with_devices(train, 1, gpu_memory_gb=8), num_samples=7, reuse_actors=False))
    held = cards.one_card_each(notes(tmp_path / "pids"))
    assert sorted(held[:6]) == [1, 2, 4, 5, 6, 7]
    assert held[6] in held[:6]
    assert "gpu0 is busy, with 2.0 of 16.0 GB free" in worker_logs()
    assert not cards.touched(os.getpid())


def test_two_peoples_searches_share_one_broker_and_hold_only_the_cards_in_use(cluster, tmp_path):
    def objective(trial):
        note(tmp_path / "cards", os.environ["CUDA_VISIBLE_DEVICES"])
        meet(tmp_path / "met", 2)
        wait_until(lambda: ray.available_resources().get("GPU") == 8 - len(set(notes(tmp_path / "cards"))))
        meet(tmp_path / "counted", 2)
        return 0

    def person():
        optimize(study := optuna.create_study(), objective, n_trials=1, gpu_memory_gb=4)
        return study.trials[0].state.name

    Path("person").write_bytes(ray.cloudpickle.dumps(person))
    program = "import pickle, ray, sys; ray.init(sys.argv[1]); print(pickle.load(open('person', 'rb'))())"
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(run_python, "-c", program, ray.get_runtime_context().gcs_address)
        assert person() == "COMPLETE"
        assert "COMPLETE" in other.result()
    wait_until(lambda: ray.available_resources().get("GPU") == 8, seconds=10)


def test_trials_end_with_their_broker_and_do_not_wait_for_their_own_memory(cluster, tmp_path):
    def objective(trial):
        if trial.number == 0:
            ray.kill(broker.of_this_node())
            time.sleep(600)
        if trial.number == 1:  # as a cache or a global would keep it
            run_on_ranks(lambda: setattr(torch, "kept", torch.empty(9 * GB, dtype=torch.uint8, device="cuda")))
        return os.getpid()

    optimize(study := optuna.create_study(), objective, 2, n_trials=3, n_jobs=1, gpu_memory_gb=10, timeout=200)
    assert [trial.state.name for trial in study.trials] == ["FAIL", "COMPLETE", "COMPLETE"]
    assert study.trials[1].value == study.trials[2].value
    wait_until(lambda: ray.available_resources().get("GPU") == 8, seconds=10)


def test_a_lease_after_cuda_has_started_is_an_error(cluster):
    class StartsCuda:
        def __reduce__(self):
            return torch.cuda.init, ()

    trainable = tune.with_parameters(with_devices(lambda config, data: None, 1, gpu_memory_gb=8), data=StartsCuda())
    (error,) = search(trainable).errors
    assert "CUDA was started in this trial's process before the trial had leased its cards" in str(error)
    wait_until(lambda: ray.available_resources().get("GPU") == 8, seconds=10)


def test_more_memory_than_any_card_has_is_refused(cluster):
    with pytest.raises(ValueError, match=r"`gpu_memory_gb=17`, but the largest card has 16 GB"):
        search(with_devices(lambda config: None, 1, gpu_memory_gb=17))
    with pytest.raises(ValueError, match=r"asks for 10 GPUs on a node, but the largest node has 8"):
        search(with_devices(lambda config: None, 10))


@pytest.mark.slow
def test_the_example(cluster, capfd):
    run_example("shared_gpus.py", "--devices", 2, "--trials", 1, "--memory-gb", 3)
    assert "on 127.0.0.1/gpu1,127.0.0.1/gpu2" in capfd.readouterr().out
    wait_until(lambda: ray.available_resources().get("GPU") == 8, seconds=10)
