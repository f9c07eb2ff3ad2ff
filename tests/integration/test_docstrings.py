"""The example in each public name's docstring runs as a script, and does what its comments say."""

import inspect
import runpy
import textwrap

import pytest
from torch import nn

import lightning_tune_dp
from tests.models import CAN_SHARD
from tests.searches import write_script

pytestmark = pytest.mark.broad
# What each example leaves in its variables, and what that must be.
OUTCOMES = {
    "OptunaPruningCallback": (
        lambda study, **_: [(trial.state.name, list(trial.intermediate_values)) for trial in study.trials],
        [("PRUNED", [0])],
    ),
    "TuneDDPStrategy": (lambda trainer, **_: (trainer.global_step, trainer.num_devices), (4, 2)),
    "TuneFSDPStrategy": (
        lambda trainer, model, **_: (trainer.global_step, type(model.layer.weight), model.layer.weight.shape),
        (4, nn.Parameter, (2, 32)),
    ),
    "TuneReportCallback": (
        lambda result, **_: (result.metrics["training_iteration"], "loss" in result.metrics, bool(result.checkpoint)),
        (2, True, True),
    ),
    "compare_devices": (lambda comparison, **_: (comparison.same, comparison.compared > 0), (True, True)),
    "optimize": (lambda study, **_: [trial.state.name for trial in study.trials], ["COMPLETE"] * 4),
    "report": (
        lambda result, **_: [result.metrics[name] for name in ("training_iteration", "loss", "ranks/world_size")],
        [4, 0.25, 2],
    ),
    "run_on_ranks": (lambda total, **_: total, 21),
    "with_devices": (lambda ranks, **_: ranks, {"small": 1, "large": 2}),
}


def example_of(name):
    _, heading, code = inspect.cleandoc(getattr(lightning_tune_dp, name).__doc__).partition("\nExample::\n")
    assert heading, f"the docstring of {name} has no example"
    return textwrap.dedent(code)


def test_every_public_name_has_a_short_example_that_uses_it():
    assert sorted(OUTCOMES) == sorted(lightning_tune_dp.__all__)
    for name in lightning_tune_dp.__all__:
        assert f"{name}(" in example_of(name)
        assert len(example_of(name).splitlines()) <= 20


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("name", lightning_tune_dp.__all__)
def test_the_example_runs(name):
    if name == "TuneFSDPStrategy" and not CAN_SHARD:
        pytest.skip("this torch shards over GPUs only")
    outcome, expected = OUTCOMES[name]
    assert outcome(**runpy.run_path(write_script(example_of(name)), run_name="__main__")) == expected
