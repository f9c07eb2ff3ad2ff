"""A trial that borrows cards."""

import os

import lightning.pytorch as pl
import pytest
import ray
import torch

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, with_devices
from lightning_tune_dp._ranks import pool
from tests import growth
from tests.growth import Log, meanwhile, sizes, until_size
from tests.models import QUIET, build, loader
from tests.searches import assert_no_errors, history, is_running, note, notes, search, wait_until
from tests.simulated import cards

pytestmark = pytest.mark.broad


def test_each_new_rank_touches_its_own_card_alone_and_leaves_it_before_the_next_comes(cluster, tmp_path):
    path, seen = tmp_path / "ranks", {}

    def train(config):
        return growth.fit([Log(path), TuneReportCallback()])

    def take_six_cards():
        seen = list(map(is_running, notes(path)[1])), ray.get_gpu_ids()
        wait_until(lambda: sizes(path)[-1] == 2)
        growth.stop(path)
        return seen

    def story():
        until_size(path, 4)
        assert ray.available_resources()["GPU"] == 4
        seen["running"], seen["cards"] = ray.get(ray.remote(num_gpus=6)(take_six_cards).remote(), timeout=100)

    with meanwhile(story, path):
        results = search(with_devices(train, 1, max_devices=8))
    assert_no_errors(results)
    assert sizes(path)[:3] == [1, 4, 2]
    held = cards.one_card_each(pids := notes(path)[1])
    assert len(set(held)) == 4
    assert not cards.touched(os.getpid())
    assert {event["pid"] for event in cards.events("nccl", pids)} == set(pids)
    assert not cards.events("error", pids)
    assert seen["running"] == [True, True, False, False]
    assert sorted([*held[:2], *map(int, seen["cards"])]) == list(range(8))
    assert ",".join(f"127.0.0.1/gpu{card}" for card in held[:2]) == history(results[0])[-2]["ranks/cards"]
    outcome = results[0].metrics
    assert_no_errors(search(with_devices(lambda _: growth.assert_as_on_one_rank(outcome), 1)))  # the driver holds none


@pytest.mark.slow
def test_a_spare_process_touches_no_card_until_it_gets_its_own(cluster, tmp_path):
    class Spare(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.is_global_zero and pool.spares().get(1):
                note(tmp_path / "spare", ray.get(pool._spares[1].first_answer))

    def story():
        assert not cards.touched(wait_until(lambda: notes(tmp_path / "spare"), 100)[0])
        ray.kill(holder)
        until_size(path, 2)

    path = tmp_path / "ranks"
    holder = ray.remote(num_gpus=7)(type("Holder", (), {"cards": lambda self: ray.get_gpu_ids()})).remote()
    ray.get(holder.cards.remote(), timeout=100)
    with meanwhile(story, path):
        results = search(with_devices(lambda _: growth.fit([Log(path), Spare()]), 1, max_devices=2))
    assert_no_errors(results)
    pids = notes(path)[1]
    assert pids[1] == notes(tmp_path / "spare")[0]
    assert len(set(cards.one_card_each(pids))) == 2


@pytest.mark.slow
def test_a_try_that_ran_out_of_memory_does_not_make_idle_cards_look_too_small(cluster, tmp_path):
    class Hungry(growth.Sleepy):
        def training_step(self, batch, batch_idx):
            _activations = [torch.empty(2**30, dtype=torch.uint8, device=self.device) for _ in range(3 * len(batch[0]))]
            return super().training_step(batch, batch_idx)

    def train(config):
        strategy, callbacks = TuneDDPStrategy(micro_batch_size="auto"), [Log(path), TuneReportCallback()]
        trainer = pl.Trainer(strategy=strategy, callbacks=callbacks, max_epochs=10_000, **QUIET)
        trainer.fit(build(pl, Hungry), loader(40, 8), loader(6, 3))

    path = tmp_path / "ranks"
    wait_until(lambda: ray.available_resources().get("GPU") == 8)  # an earlier trial may still be giving its cards back
    holder = ray.remote(num_gpus=4)(type("Holder", (), {"cards": lambda self: ray.get_gpu_ids()})).remote()
    assert {0, 3} <= set(map(int, ray.get(holder.cards.remote(), timeout=100)))  # the trial's cards are empty ones
    with meanwhile(lambda: until_size(path, 2), path):
        results = search(with_devices(train, 1, max_devices=2))
    ray.kill(holder)
    assert_no_errors(results)
    first = history(results[0])[0]
    assert first["ranks/micro_batch_size"] == 4
    assert first["ranks/peak_memory_gb/0"] >= 15
