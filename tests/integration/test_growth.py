"""`max_devices`, with real Tune, `optimize` and Ray. test_regrouping.py has the one answer for many programs."""

import os
import re
import signal

import lightning.pytorch as pl
import optuna
import pytest
import ray
from ray import tune

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy, TuneReportCallback, optimize, with_devices
from lightning_tune_dp._cli.search_log import read_search
from lightning_tune_dp._tune.growth import borrower
from tests import growth
from tests.growth import Log, meanwhile, sizes, stop, until_size
from tests.models import QUIET, build, loader
from tests.searches import assert_no_errors, history, is_running, notes, search, wait_until

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
FOUR_DEVICES = {"cpus_per_device": 2}


def all_is_free():
    return ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]


def test_a_trial_grows_gives_back_to_a_task_and_has_the_one_answer(tmp_path):
    path, said = tmp_path / "ranks", tmp_path / "said"

    def train(config):
        return growth.fit([Log(path), TuneReportCallback()], said=said)

    def story():
        until_size(path, 4)
        assert not ray.available_resources().get("CPU")
        task = ray.remote(num_cpus=4)(lambda: wait_until(lambda: sizes(path)[-1] == 2))
        assert ray.get(task.remote(), timeout=60)
        stop(path)
        assert not any(map(is_running, notes(path)[1][2:]))

    with meanwhile(story, path):
        results = search(with_devices(train, 1, max_devices=8, **FOUR_DEVICES))
    assert_no_errors(results)
    assert sizes(path)[:3] == [1, 4, 2]
    assert len({pids[0] for pids in notes(path)}) == 1
    growth.assert_as_on_one_rank(results[0].metrics)
    *reports, last = history(results[0])
    assert [each["training_iteration"] for each in reports] == list(range(1, last["epochs"] + 1))
    assert (reports[0]["ranks/world_size"], reports[-1]["ranks/world_size"]) == (1, 2)
    assert re.findall(r"(\w+ from \d to \d) devices at step", said.read_text())[:2] == [
        "grows from 1 to 4",
        "shrinks from 4 to 2",
    ]
    assert len(read_search(tmp_path).trials[0].attempts[0].loans) == 3
    wait_until(all_is_free)


@pytest.mark.slow
def test_survivors_of_a_study_share_what_is_free_and_the_last_takes_all(tmp_path):
    first, second = paths = tmp_path / "0", tmp_path / "1"

    def objective(trial):
        outcome = growth.fit([Log(tmp_path / str(trial.number))])
        trial.set_user_attr("outcome", outcome)
        return outcome["loss"]

    def story():
        wait_until(lambda: sizes(first)[-1:] == sizes(second)[-1:] == [2], 150)
        stop(first)
        until_size(second, 4)

    with meanwhile(story, *paths):
        optimize(study := optuna.create_study(), objective, n_trials=2, max_devices=4, **FOUR_DEVICES)
    for trial in study.trials:
        growth.assert_as_on_one_rank(trial.user_attrs["outcome"])


@pytest.mark.slow
def test_no_trial_grows_while_others_wait_and_a_reused_actor_does_later(tmp_path):
    def train(config):
        path = tmp_path / str(config["number"])
        return growth.fit([Log(path)], batch=4, epochs=10_000 if config["number"] == 2 else 12)

    with meanwhile(lambda: until_size(tmp_path / "2", 2), tmp_path / "2"):
        space = {"number": tune.grid_search([0, 1, 2])}
        assert_no_errors(search(with_devices(train, 1, max_devices=8, cpus_per_device=4), space))
    assert [sizes(tmp_path / name) for name in "012"] == [[1], [1], [1, 2]]
    assert notes(tmp_path / "2")[0] in (notes(tmp_path / "0")[0], notes(tmp_path / "1")[0])


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_costs_one_retry_and_no_device(tmp_path, rank):
    path = tmp_path / "ranks"

    def train(config):
        return growth.fit([Log(path), TuneReportCallback()], batch=4)

    def story():
        until_size(path, 2)
        os.kill(notes(path)[-1][rank], signal.SIGKILL)
        wait_until(lambda: sizes(path) == [1, 2, 1, 2], 120)

    with meanwhile(story, path):
        results = search(with_devices(train, 1, max_devices=8, **FOUR_DEVICES), failures=1)
    assert_no_errors(results)
    growth.assert_as_on_one_rank(results[0].metrics, batch=4)
    wait_until(all_is_free)


class DiesOnArrival(pl.Callback):
    def __init__(self):
        self.pid = os.getpid()

    def __setstate__(self, state):
        vars(self).update(state)
        if self.pid != os.getpid():
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_rank_that_is_killed_in_the_middle_of_a_change_costs_no_retry(tmp_path):
    path, said = tmp_path / "ranks", tmp_path / "said"

    def train(config):
        return growth.fit([Log(path), DiesOnArrival()], said=said)

    def story():
        wait_until(lambda: said.exists() and "could not be moved" in said.read_text(), 120)
        wait_until(lambda: ray.available_resources().get("CPU") == 6)

    with meanwhile(story, path):
        results = search(with_devices(train, 1, max_devices=2, **FOUR_DEVICES))
    assert_no_errors(results)
    assert sizes(path) == [1]
    growth.assert_as_on_one_rank(results[0].metrics)


@pytest.mark.slow
def test_a_model_that_does_not_gain_shrinks_for_good(tmp_path):
    path, said = tmp_path / "ranks", tmp_path / "said"

    def train(config):
        return growth.fit([Log(path)], said=said, seconds=0.005, seconds_for_each_rank=0.1)

    with meanwhile(lambda: wait_until(lambda: sizes(path) == [1, 2, 1], 120), path):
        assert_no_errors(search(with_devices(train, 1, max_devices=2)))
    assert re.search(r"shrinks from 2 to 1 device at step \d+, for good", said.read_text())


class ScalesItsRate(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] = 0.003 * trainer.world_size


@pytest.mark.slow
def test_a_fit_that_scales_by_its_ranks_does_not_grow(tmp_path):
    path, said = tmp_path / "ranks", tmp_path / "said"

    def train(config):
        return growth.fit([Log(path), ScalesItsRate()], epochs=25, said=said)

    results = search(with_devices(train, 1, max_devices=2, **FOUR_DEVICES))
    assert_no_errors(results)
    assert sizes(path) == [1]
    assert "runs on one device" in said.read_text()


class WaitsForATask(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.world_size == 2 and trainer.is_global_zero:
            ray.get(ray.remote(num_cpus=4, scheduling_strategy="DEFAULT")(lambda: None).remote(), timeout=100)


@pytest.mark.slow
def test_a_fit_that_waits_for_a_task_that_waits_for_its_loan_goes_on(tmp_path):
    path, said = tmp_path / "ranks", tmp_path / "said"

    def train(config):
        borrower._SECONDS_UNTIL_STUCK = 1
        return growth.fit([Log(path), WaitsForATask()], said=said)

    with meanwhile(lambda: wait_until(lambda: sizes(path)[:3] == [1, 2, 1], 150), path):
        assert_no_errors(search(with_devices(train, 1, max_devices=2, cpus_per_device=4)))
    assert "has run no batch for" in said.read_text()


@pytest.mark.slow
def test_strategies_that_cannot_grow_are_refused():
    def train(config):
        strategy = {"whole": TuneDDPStrategy(split_batches=False), "sharded": TuneFSDPStrategy()}[config["kind"]]
        pl.Trainer(strategy=strategy, max_epochs=1, **QUIET).fit(build(pl), loader(8, 4))

    results = search(with_devices(train, 1, max_devices=2), {"kind": tune.grid_search(["whole", "sharded"])})
    errors = {result.config["kind"]: str(result.error) for result in results}
    assert "with `split_batches=False` the batch would change" in errors["whole"]
    assert "`TuneFSDPStrategy` cannot go with `max_devices`" in errors["sharded"]
