"""Bad arguments get one message: what was asked, what was found, what to type."""

import argparse
import copy
from dataclasses import asdict
from datetime import timedelta
from functools import partial

import pytest
from lightning.pytorch.plugins.environments import SLURMEnvironment
from ray import tune
from torch import nn

import lightning_tune_dp
from hydra_plugins.tune_dp_launcher import TuneDPLauncherConf
from lightning_tune_dp import (
    OptunaPruningCallback,
    TuneDDPStrategy,
    TuneFSDPStrategy,
    TuneReportCallback,
    report,
    run_on_ranks,
    with_devices,
)
from lightning_tune_dp._cli import sweep
from lightning_tune_dp._tune.request import Request


def train(config):
    return config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": 0}, r"1 or more, but got `devices=0`. Pass, for example, `devices=2`"),
        ({"devices": 1.5}, r"got `devices=1.5`.*`gpu_fraction=0.5`"),
        ({"devices": True}, r"got `devices=True`"),
        ({"devices": "all"}, r"got `devices='all'`"),
        ({"accelerator": "tpu"}, r'"auto", "gpu" or "cpu", but got `accelerator=\'tpu\'`. Pass `accelerator="auto"`'),
        ({"num_nodes": 0}, r"got `num_nodes=0`"),
        ({"cpus_per_device": -1}, r"above 0, but got `cpus_per_device=-1`"),
        ({"gpu_fraction": 1.5}, r"at most 1, but got `gpu_fraction=1.5`"),
        ({"gpu_fraction": float("nan")}, r"got `gpu_fraction=nan`"),
        ({"gpu_memory_gb": "8GB"}, r"got `gpu_memory_gb='8GB'`"),
        ({"accelerator_type": 100}, r'`accelerator_type="A100"`'),
        ({"gpu_fraction": 0.5, "accelerator": "cpu"}, "are about GPUs"),
        ({"gpu_fraction": 0.5, "num_nodes": 2}, "Pass `num_nodes=1`"),
    ],
)
def test_with_devices(arguments, message):
    with pytest.raises(ValueError, match=message):
        with_devices(train, **{"devices": 2} | arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: with_devices(tune.Trainable, 2), "takes a function of the config"),
        (lambda: with_devices(2, train), "takes a function of the config, but got 2"),
        (lambda: TuneDDPStrategy(split_batches="yes"), "True or False"),
        (lambda: TuneDDPStrategy(micro_batch_size=0), 'a whole number, 1 or more, or "auto", but got 0'),
        (lambda: TuneDDPStrategy(micro_batch_size=True), "but got True"),
        (lambda: TuneFSDPStrategy(micro_batch_size="Auto"), "but got 'Auto'"),
        (lambda: TuneDDPStrategy(micro_batch_size=4, static_graph=True), "one backward pass in each step"),
        (lambda: TuneDDPStrategy(loss_weight=0.5), "a function of a batch"),
        (lambda: TuneDDPStrategy(timeout=60), r"timedelta\(seconds=60\)"),
        (lambda: TuneDDPStrategy(split_batch=True), "got `split_batch`.*Did you mean `split_batches`"),
        (lambda: TuneDDPStrategy(cluster_environment=SLURMEnvironment()), "Leave it out"),
        (lambda: TuneFSDPStrategy(cpu_offload=True), "got `cpu_offload`.*offload_policy"),
        (lambda: TuneFSDPStrategy(auto_wrap_policy=nn.Linear), "a set of classes"),
        (lambda: TuneReportCallback(on="on_validation_end"), 'the hooks are .* `on="validation_end"`'),
        (lambda: TuneReportCallback(metrics=3), "a name, a list of names or a dict"),
        (lambda: TuneReportCallback(filename=""), "`filename` must be a name"),
        (lambda: TuneReportCallback(checkpoint_every=0), "`checkpoint_every=0`"),
        (lambda: OptunaPruningCallback("val_loss", None), "optuna.Trial"),
        (lambda: run_on_ranks(None), "takes a function"),
        (lambda: run_on_ranks(print, devices=0), "`devices=0`"),
        (lambda: report(0.5), "a dict of metrics"),
    ],
)
def test_the_other_names(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("taker", [TuneDDPStrategy, TuneFSDPStrategy, partial(run_on_ranks, print)])
@pytest.mark.parametrize("timeout", [timedelta(0), timedelta(seconds=-1), timedelta(microseconds=1), timedelta.max])
def test_a_timeout_that_torch_cannot_keep(taker, timeout):
    with pytest.raises(ValueError, match=r"`timeout` must be from a millisecond to 100 years, but got .* s\. Pass"):
        taker(timeout=timeout)


def test_with_devices_leaves_the_function_alone_and_can_be_called_directly():
    wrapped = with_devices(train, 2)
    assert vars(train) == {}
    assert wrapped.__name__ == "train"
    assert wrapped({"lr": 1}) == {"lr": 1}


def test_only_the_documented_names_are_public():
    names = "OptunaPruningCallback TuneDDPStrategy TuneFSDPStrategy TuneReportCallback"
    names += " compare_devices optimize report run_on_ranks with_devices"
    assert dir(lightning_tune_dp) == names.split()
    assert not [name for name in vars(lightning_tune_dp) if not name.startswith("_")]


def test_micro_batch_size_turns_on_split_batches_and_travels_with_a_copy():
    strategy = TuneDDPStrategy(split_batches=False)
    assert repr(strategy) == "TuneDDPStrategy(split_batches=False)"
    strategy.micro_batch_size = 4
    copied = copy.deepcopy(strategy)
    assert (copied.split_batches, copied.micro_batch_size) == (True, 4)


def test_the_launcher_and_the_sweep_have_every_option_of_with_devices():
    options = asdict(Request("auto"))
    assert {name: value for name, value in asdict(TuneDPLauncherConf()).items() if name != "_target_"} == options
    sweep.add_arguments(parser := argparse.ArgumentParser())
    assert options.keys() <= vars(parser.parse_args([])).keys()
