"""The examples for other libraries, on cards."""

import os
import runpy

import pytest
from ray import tune

from lightning_tune_dp import with_devices
from tests.loopback import ROOT
from tests.searches import assert_no_errors, meet, search
from tests.simulated import cards

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


def test_eight_darts_trials_run_at_once_on_a_card_each(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/darts_search.py"))

    def train(config, series):
        meet(tmp_path / "met", 8)
        example["train"](config, *series)

    trainable = tune.with_parameters(with_devices(train, 1), series=example["monthly_changes"]())
    results = search(trainable, {"hidden_dim": 4, "layers": 1, "epochs": 1}, num_samples=8, time_budget_s=350)
    assert_no_errors(results)
    assert sorted(cards.one_card_each([result.metrics["pid"] for result in results])) == list(range(8))
    assert all(result.metrics["val_loss"] > 0 for result in results)
    assert not cards.touched(os.getpid())
