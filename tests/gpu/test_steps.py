"""The step benchmark at a small size. Its times are shown, and never judged."""

import os
from importlib.util import find_spec

import numpy as np
import pytest
import ray

from benchmarks import steps
from lightning_tune_dp._ranks import local_ray
from lightning_tune_dp._ranks.process import environment
from lightning_tune_dp._ranks.process.layout import Device
from lightning_tune_dp._tune import functions
from tests.gpu.ranks import ONE_CARD, SIMULATED

pytestmark = pytest.mark.usefixtures("two_ranks")


def give_cards(arm, masks):
    """Ray may hide them from an actor that has reserved none, and `run_on_ranks` refuses to put two ranks on one."""
    environment.write(masks)
    if ONE_CARD:
        os.environ["NCCL_HOSTID"] = "arm"
        functions._layout_outside_a_trial = lambda devices: local_ray.layout_for((Device(0),) * devices)


def give_model(arm, model):
    accelerator, setting = arm.setting
    arm.setting = accelerator, setting._replace(model=model)


@pytest.fixture(scope="module")
def arms(two_ranks):
    settings = [steps.Setting(ours, cards=(0, 0) if ONE_CARD else None, random_data=True) for ours in (None, {})]
    arms = [steps.Arm.remote("gpu", setting) for setting in settings]
    ray.get([arm.__ray_call__.remote(give_cards, environment.read(environment.MASKS)) for arm in arms])
    yield arms
    for arm in arms:
        ray.kill(arm)


@pytest.mark.parametrize(("model", "width"), [(None, 1024), ("two towers", 1024), ("GPT-2", 256)])
def test_a_step_against_stock_ddp(arms, model, width, record_property):
    if model == "GPT-2" and not find_spec("transformers"):
        pytest.skip("transformers is not installed")
    ray.get([arm.__ray_call__.remote(give_model, model) for arm in arms])
    hidden, turns = ((8,), 3) if SIMULATED else ((width, width), 12)
    times = steps.seconds_for_a_step(arms, hidden, np.random.default_rng(0), turns=turns, steps_in_a_turn=10)
    assert times.shape == (turns, 2)
    stock, ours = np.median(times[1:], axis=0)  # the first turn loads kernels, and holds most rehearsals
    record_property("a step", f"{1000 * ours:.2f} ms, {ours / stock:.2f} of stock DDP's")
