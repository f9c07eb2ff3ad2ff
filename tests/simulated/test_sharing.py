"""`gpu_fraction` and `gpu_memory_gb`."""

import os
import signal
from collections import Counter
from pathlib import Path

import pytest
import ray
import torch
from ray import tune

from lightning_tune_dp import run_on_ranks, with_devices
from tests.models import from_every_rank
from tests.searches import assert_no_errors, first_time, meet, note, notes, run_example, search, wait_until
from tests.simulated import cards

GB = 2**30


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
        entry = {"pids": run_on_ranks(function, config["number"]), "free": ray.available_resources().get("GPU", 0)}
        note(tmp_path / "trials", entry)
        meet(tmp_path / "met", 3)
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
    assert {trial["free"] for trial in trials} == {0}
    assert len({trial["pids"][0] for trial in trials}) < 6
    assert "4 GPUs, 0.5 of each of 2 for each trial: 4 trials at a time." in caplog.text
    wait_until(lambda: ray.available_resources().get("GPU") == 3, seconds=10)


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
