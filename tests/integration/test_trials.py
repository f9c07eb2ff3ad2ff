"""Searches with CPU ranks."""

import logging
import os
import pickle
import random
import re
import sys
import threading
import warnings

import lightning.pytorch
import optuna
import psutil
import pytest
import pytorch_lightning
import ray
import torch
from ray import tune
from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, optimize, report, run_on_ranks, with_devices
from lightning_tune_dp._tune.request import LONGEST_TIMEOUT
from tests.models import QUIET, Regression, Witness, build, class_of, from_every_rank, loader, rows, trainer_for
from tests.searches import assert_no_errors, history, is_running, note, notes, search, wait_until

pytestmark = pytest.mark.usefixtures("cluster")
PL = lightning.pytorch


def trainer_in_trial(pl=PL, callbacks=None, **options):
    callbacks = [TuneReportCallback()] if callbacks is None else callbacks
    return pl.Trainer(
        strategy=TuneDDPStrategy(split_batches=True), callbacks=callbacks, **QUIET | {"max_epochs": 3} | options
    )


@pytest.mark.slow
def test_ten_reused_trials_under_asha_and_optuna(tmp_path):
    def state():
        process = psutil.Process()
        files = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
        return {
            "variables": sorted(
                name for name in os.environ if any(word in name for word in ("SEED", "MASTER", "RANK", "NCCL"))
            ),
            "threads": sorted(thread.name for thread in threading.enumerate() if "lightning_tune_dp" in thread.name),
            "ports": sorted(each.laddr.port for each in process.net_connections() if each.status == "LISTEN"),
            "files": [name for name in files if "memfd" in name],
            "descriptors": len(files),
        }

    class Model(Regression):
        def on_train_start(self):
            own = {"pid": os.getpid(), "threads": torch.get_num_threads(), "directory": os.getcwd()}
            own["descriptors"] = psutil.Process().num_fds()
            ranks = from_every_rank(own)
            if self.global_rank == 0:
                note(tmp_path / "ranks", ranks)

    def train(config, data):
        note(tmp_path / "before", state() | {"draws": [random.random(), torch.rand(()).item()]})
        pl = (PL, pytorch_lightning)[len(notes(tmp_path / "before")) % 2]
        model = build(pl, Model, config["lr"])
        pl.seed_everything(1, workers=True)
        logger = [pl.loggers.CSVLogger(tmp_path, "runs"), pl.loggers.TensorBoardLogger(tmp_path, "boards")]
        trainer_in_trial(pl, max_epochs=4, logger=logger).fit(
            model, torch.utils.data.DataLoader(data, 7), loader(11, 3)
        )

    results = search(
        tune.with_parameters(with_devices(train, 2, cpus_per_device=4), data=rows(29)),
        {"lr": tune.loguniform(1e-4, 1e-1)},
        num_samples=10,
        metric="val_loss",
        mode="min",
        search_alg=OptunaSearch(seed=0),
        scheduler=ASHAScheduler(max_t=100, grace_period=1, reduction_factor=2),
    )
    assert_no_errors(results)
    lengths = [result.metrics["training_iteration"] for result in results]
    assert (min(lengths), max(lengths)) == (1, 4)
    ranks, before = notes(tmp_path / "ranks"), notes(tmp_path / "before")
    assert len(ranks) == 10
    for folder, name in (("runs", "metrics.csv"), ("boards", "events.*")):
        assert [len(list(run.glob(name))) for run in (tmp_path / folder).iterdir()] == [1] * 10
    assert len({tuple(rank["pid"] for rank in trial) for trial in ranks}) == 1
    assert {rank["threads"] for trial in ranks for rank in trial} == {4}
    assert all(first["directory"] == second["directory"] for first, second in ranks)
    assert len({first["directory"] for first, _ in ranks}) == 10
    assert len({draw for trial in before for draw in trial.pop("draws")}) == 20
    # Ray opens a connection now and then, so the count may move, but not with the trials.
    for counts in ([trial.pop("descriptors") for trial in before], [trial[1]["descriptors"] for trial in ranks]):
        assert counts[-1] - counts[2] < 4
    assert before == [before[0] | {"variables": ["NCCL_SOCKET_IFNAME"], "threads": [], "files": []}] * 10

    best = results.get_best_result()
    with best.checkpoint.as_directory() as directory:
        model = class_of(PL).load_from_checkpoint(os.path.join(directory, "checkpoint"), weights_only=True)
    score = trainer_for(PL, None).validate(model, loader(11, 3), verbose=False)[0]["val_loss"]
    assert best.metrics["val_loss"] == pytest.approx(score, abs=1e-9)

    table = results.get_dataframe()
    assert set(table["ranks/world_size"]) == {2}
    assert set(table["ranks/cards"]) == {"127.0.0.1/cpu,127.0.0.1/cpu"}
    assert (table[["ranks/peak_memory_gb/1", "ranks/samples_per_second/1"]] > 0).all(axis=None)
    assert "ray/tune/ranks/peak_memory_gb/1" in EventAccumulator(best.path).Reload().Tags()["scalars"]
    wait_until(lambda: not any(is_running(rank["pid"]) for rank in ranks[0]), seconds=10)
    wait_until(lambda: ray.available_resources().get("CPU") == 8, seconds=10)


@pytest.mark.slow
def test_the_device_count_as_a_tuned_parameter_with_tune_run(tmp_path, caplog):
    def train(config, data):
        trainer_in_trial().fit(build(PL), torch.utils.data.DataLoader(data, 7), loader(11, 3))

    trainable = with_devices(tune.with_parameters(train, data=rows(29)), lambda config: config["devices"])
    space = {"devices": tune.grid_search([1, 2, 99])}
    trials = tune.run(
        trainable, config=space, storage_path=str(tmp_path), verbose=0, raise_on_failed_trial=False
    ).trials
    one, two, too_many = trials
    assert [trial.last_result["ranks/world_size"] for trial in (one, two)] == [1, 2]
    assert [trial.last_result["training_iteration"] for trial in (one, two)] == [3, 3]
    assert two.last_result["val_loss"] == pytest.approx(one.last_result["val_loss"], abs=1e-9)
    assert "asks for 99 CPUs on a node (99 devices with 1 each), but the largest node has 8" in str(
        too_many.get_error()
    )
    assert caplog.text.count("8 CPUs, 2 for each trial (2 CPU ranks): 4 trials at a time.") == 1


def test_a_request_that_can_never_be_met_is_refused_at_once():
    with pytest.raises(ValueError, match="asks for 2 GPUs on a node, but the largest node has 0"):
        search(with_devices(lambda config: None, 2, accelerator="gpu"))


def test_the_longest_timeout_that_is_allowed_works():
    trainer = trainer_for(PL, 2, strategy=TuneDDPStrategy(timeout=LONGEST_TIMEOUT), max_epochs=1)
    trainer.fit(model := build(PL, Witness), loader(8, 4), loader(4, 2))
    assert len(set(model.pids)) == 2


def test_a_study_with_far_too_many_devices_is_told_a_number_that_fits():
    with pytest.raises(ValueError, match=r"but the largest node has 8\. Pass `devices=8` or fewer\.$"):
        optimize(optuna.create_study(), lambda trial: 0.0, devices=10_000, n_trials=1)


def stopped_by_rays_own_callback():
    trainer_in_trial(callbacks=[TuneReportCheckpointCallback()]).fit(build(PL), loader(8, 4), loader(4, 2))


def stopped_in_a_bare_report():
    class Model(Regression):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                tune.report({"epoch": self.current_epoch})

    trainer_in_trial(callbacks=[]).fit(build(PL, Model), loader(8, 4))


def stopped_in_a_hook_that_asks_tune_on_every_rank():
    class Model(Regression):
        def on_train_epoch_end(self):
            context = tune.get_context()
            first, second = from_every_rank((context.get_trial_id(), context.get_trial_dir(), tune.get_checkpoint()))
            assert first == second
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                tune.report({"epoch": self.current_epoch})

    trainer_in_trial(callbacks=[]).fit(build(PL, Model), loader(8, 4))


def stopped_in_a_function():
    def function():
        for step in range(5):
            total = torch.ones(())
            torch.distributed.all_reduce(total)
            os.makedirs("saved", exist_ok=True)
            torch.save(step, "saved/step")
            report({"total": total}, "saved")

    run_on_ranks(function)


def chosen_metrics_and_fewer_checkpoints():
    callback = TuneReportCallback({"loss": "val_loss", "other": "typo"}, "model.ckpt", checkpoint_every=2)
    trainer_in_trial(callbacks=[callback], val_check_interval=1).fit(build(PL), loader(12, 4), loader(4, 2))


def on_test_end():
    trainer = trainer_in_trial(callbacks=[TuneReportCallback("test_loss", on="test_end", save_checkpoints=False)])
    trainer.fit(model := build(PL), loader(8, 4), loader(4, 2))
    trainer.test(model, loader(4, 2), verbose=False)


def without_the_strategy():
    trainer_for(PL, None, callbacks=[TuneReportCallback()]).fit(build(PL), loader(8, 4), loader(4, 2))


def mistakes():
    with pytest.raises(
        ValueError, match=r"report 'val_los', but the model has logged .*'val_loss'.*self.log\('val_los'"
    ):
        trainer_in_trial(callbacks=[TuneReportCallback("val_los")]).fit(build(PL), loader(8, 4), loader(4, 2))
    with pytest.raises(ValueError, match=r"`devices=3`, but it runs on 2 devices"):
        trainer_in_trial(devices=3)
    with pytest.raises(ValueError, match=r"`num_nodes=2`, but it runs on 1 node"):
        trainer_in_trial(num_nodes=2)
    with pytest.raises(ValueError, match="only one of the ranks"):
        trainer_in_trial(callbacks=[TuneReportCallback(on="validation_batch_end")]).fit(build(PL), loader(8, 4))
    trainer_in_trial().fit(build(PL), loader(8, 4))


def folds(mean=False):
    scores = []
    for rate in (0.05, 1e-6):
        (trainer := trainer_in_trial(max_epochs=1)).fit(build(PL, Regression, rate), loader(8, 4), loader(4, 2))
        scores.append(trainer.callback_metrics["val_loss"].item())
    if mean:
        report({"val_loss": sum(scores) / 2})


def test_cross_validation_and_what_tune_prints(tmp_path, capfd, caplog):
    def train(config):
        logging.getLogger("lightning_tune_dp").handlers[1:] = [logging.FileHandler(tmp_path / str(config["mean"]))]
        folds(config["mean"])

    tuner = tune.Tuner(
        with_devices(train, 1),
        param_space={"mean": tune.grid_search([False, True])},
        tune_config=tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True, time_budget_s=200),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=2),
    )
    last, mean = tuner.fit()
    assert ["fitted 2 models" in (tmp_path / name).read_text() for name in ("False", "True")] == [True, False]
    first, second, both = mean.metrics_dataframe["val_loss"]
    assert (last.metrics["val_loss"], both) == pytest.approx((second, (first + second) / 2))
    assert mean.checkpoint is not None
    assert mean.metrics["ranks/cards"] == "127.0.0.1/cpu"
    assert b"lightning_tune_dp" not in pickle.dumps(mean.metrics)
    rows = re.findall(r"[│|] (val_loss|ranks/cards)  ", capfd.readouterr().out)
    assert rows[:2] == ["val_loss", "ranks/cards"]
    assert "1 trial at a time, by `max_concurrent_trials`. There is room for 8." in caplog.text


def under_an_outer_job():
    outer = {"SLURM_NTASKS": "7", "SLURM_PROCID": "5", "SLURM_JOB_NAME": "outer", "MASTER_PORT": "1", "RANK": "5"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (outer | {"LOCAL_RANK": "3", "WORLD_SIZE": "7", "TORCHELASTIC_RUN_ID": "x"}).items():
            patch.setenv(name, value)
        patch.setattr(PL.utilities.rank_zero_only, "rank", 5)
        trainer_in_trial(max_epochs=1).fit(model := build(PL, Witness), loader(8, 4), loader(4, 2))
        assert len(set(model.pids)) == 2
        assert os.environ["MASTER_PORT"] == "1"


def test_ways_to_report_and_to_be_stopped_keep_the_ranks_warm(tmp_path):
    cases = [
        *(stopped_by_rays_own_callback, stopped_in_a_bare_report, stopped_in_a_function),
        stopped_in_a_hook_that_asks_tune_on_every_rank,
        *(chosen_metrics_and_fewer_checkpoints, on_test_end, without_the_strategy, mistakes, under_an_outer_job),
    ]

    def train(config):
        case = cases[config["case"]]
        logging.getLogger("lightning_tune_dp").handlers[1:] = [logging.FileHandler(tmp_path / case.__name__)]
        if case is not without_the_strategy:
            note(tmp_path / "pids", run_on_ranks(lambda: from_every_rank(os.getpid())))
        case()

    space = {"case": tune.grid_search(list(range(len(cases))))}
    results = search(with_devices(train, 2, cpus_per_device=4), space, stop={"training_iteration": 2})
    assert_no_errors(results)
    by_case = {cases[result.config["case"]]: result for result in results}
    said = {case: (tmp_path / case.__name__).read_text() for case in cases}
    assert len({tuple(pids) for pids in notes(tmp_path / "pids")}) == 1
    assert [len(history(by_case[case])) for case in cases if case is not mistakes] == [2, 2, 2, 2, 2, 1, 2, 1]
    assert class_of(PL).load_from_checkpoint(f"{by_case[stopped_by_rays_own_callback].checkpoint.path}/checkpoint")
    assert by_case[stopped_in_a_function].metrics["total"] == 2
    assert torch.load(f"{by_case[stopped_in_a_function].checkpoint.path}/step") == 1
    chosen = by_case[chosen_metrics_and_fewer_checkpoints]
    assert [(row["checkpoint_dir_name"] is not None, "val_loss" in row, "loss" in row) for row in history(chosen)] == [
        (False, False, True),
        (True, False, True),
    ]
    assert "model.ckpt" in os.listdir(chosen.checkpoint.path)
    assert by_case[on_test_end].checkpoint is None
    assert by_case[on_test_end].metrics["test_loss"] > 0
    assert [case for case in cases if "without using them. Pass `strategy=TuneDDPStrategy()`" in said[case]] == [
        without_the_strategy
    ]
    assert 'needs `on="train_epoch_end"`' in said[mistakes]
    assert "DDP, 2 ranks over gloo" in said[on_test_end]


@pytest.mark.slow
def test_without_reuse_each_trial_has_its_own_ranks_and_one_hint_is_given(tmp_path):
    def train(config):
        logging.getLogger("lightning_tune_dp").addHandler(logging.FileHandler(tmp_path / "said"))
        trainer_in_trial().fit(model := build(PL, Witness), loader(8, 4), loader(4, 2))
        note(tmp_path / "pids", model.pids)

    assert_no_errors(search(with_devices(train, 2, cpus_per_device=4), num_samples=2, reuse_actors=False))
    pids = {pid for trial in notes(tmp_path / "pids") for pid in trial}
    assert len(pids) == 4
    assert (tmp_path / "said").read_text().count("reuse_actors=True") == 1
    wait_until(lambda: not any(map(is_running, pids)), seconds=10)


@pytest.mark.slow
def test_a_function_that_exits_is_not_told_to_pass_the_strategy(tmp_path):
    def train(config):
        logging.getLogger("lightning_tune_dp").addHandler(logging.FileHandler(tmp_path / "said"))
        sys.exit(config["status"])  # as argparse does, for --help and for a bad value

    assert search(with_devices(train, 2), {"status": tune.grid_search([0, 2])}).num_errors == 2
    assert "Pass `strategy" not in (tmp_path / "said").read_text()


def test_the_drivers_log_level_silences_trials_and_generators_work(caplog):
    def train(config):
        yield {"level": logging.getLogger("lightning_tune_dp").level}

    with caplog.at_level(logging.ERROR, "lightning_tune_dp"):
        results = search(with_devices(train, 1))
    assert results[0].metrics["level"] == logging.ERROR
    assert "at a time" not in caplog.text
