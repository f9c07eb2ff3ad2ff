"""How many trials fit, what people are told, and which cards a trial gets."""

import json
import re
from collections import Counter
from dataclasses import replace

import pytest

from lightning_tune_dp._ranks.process.cards import GB, Card
from lightning_tune_dp._tune.ledger import Ledger, Need
from lightning_tune_dp._tune.plan import Plan
from lightning_tune_dp._tune.request import Request

SERVER = {"CPU": 64, "GPU": 8, "accelerator_type:A100": 1}


def plan(devices, nodes=(SERVER,), **options):
    defaults = {"accelerator": "auto", "num_nodes": 1, "cpus_per_device": 1, "accelerator_type": None}
    return Plan(Request(devices, **defaults | {"gpu_fraction": 1.0, "gpu_memory_gb": None} | options), devices, nodes)


@pytest.mark.parametrize(
    ("planned", "line"),
    [
        (plan(2), "8 GPUs, 2 for each trial: 4 trials at a time."),
        (plan(8, gpu_fraction=0.25), "8 GPUs; each trial runs on 8 and takes 25% of each: 4 trials at a time."),
        (plan(1, gpu_fraction=0.01), "8 GPUs; each trial takes 1% of one: 64 trials at a time."),
        (plan(2, [SERVER, {"CPU": 8, "GPU": 2}], num_nodes=2), "1 trial at a time. 6 GPUs will stand idle"),
        (plan(3), "2 trials at a time. 2 GPUs will stand idle: choose a `devices` that divides"),
        (
            plan(2, [SERVER | {"CPU": 4}]),
            "CPUs are the limit (4 in all, 2 for each trial): `cpus_per_device=0.5` would let 4 run.",
        ),
        (plan(2, [{"CPU": 4}]), "4 CPUs, 2 for each trial (2 CPU ranks): 2 trials at a time. The cluster has no GPU."),
    ],
)
def test_the_line_at_the_start_of_a_search(planned, line):
    assert line in planned.describe()


@pytest.mark.parametrize(
    ("planned", "reason"),
    [
        (plan(10), "asks for 10 GPUs on a node, but the largest node has 8. Pass `devices=8` or fewer"),
        (plan(10, gpu_fraction=0.1), "asks for 10 GPUs on a node, but the largest node has 8"),
        (
            plan(8, cpus_per_device=16),
            "asks for 128 CPUs on a node (8 devices with 16 each), but the largest node has 64",
        ),
        (plan(2, num_nodes=2), "2 nodes with 2 devices each, but the cluster has 1 such node"),
        (plan(2, accelerator_type="H100"), "`accelerator_type='H100'`, but the cluster has 'A100'"),
    ],
)
def test_refusals_have_both_numbers(planned, reason):
    assert planned.trials_at_once == 0
    assert reason in planned.shortfall()


@pytest.mark.parametrize(
    ("host_gb", "card_gb", "advice"),
    [
        (1000, 400, "`cpus_per_device=0.01` would let 200 run."),
        (23, 400, "`cpus_per_device=0.06` would let 33 run. More would run out of memory"),  # 38 have their imports
        (1000, 16, "`cpus_per_device=0.07` would let 28 run. More would run out of memory"),  # 14 contexts on a card
        (1.5, 16, "1 for each trial). More would run out of memory"),
    ],
)
def test_the_advice_on_cpus_counts_the_memory_of_host_and_cards(host_gb, card_gb, advice):
    line = replace(
        plan(1, [{"CPU": 2, "GPU": 2, "memory": host_gb * GB}], gpu_fraction=0.01), card_gb=card_gb
    ).describe()
    assert advice in line
    assert ("memory" in line) == ("memory" in advice)


def test_the_advice_on_cpus_fits_every_node_and_is_never_zero():
    nodes = [{"CPU": 8, "GPU": 2, "memory": 500 * GB}, {"CPU": 8, "GPU": 2, "memory": 10 * GB}]
    assert "`cpus_per_device=0.5` would let 32 run" in plan(1, nodes, gpu_fraction=0.01).describe()
    assert "`cpus_per_device=0.01` would let 200 run" in plan(1, [{"CPU": 2, "GPU": 8}], gpu_fraction=0.01).describe()


@pytest.mark.parametrize(
    ("devices", "cpus_per_device", "advice"),
    [
        (4, 1, "Pass `devices=2` or fewer, or `cpus_per_device=0.5`."),
        (100, 1, "Pass `devices=2` or fewer."),  # their imports would not fit
        (10_000, 1, "Pass `devices=2` or fewer."),
        (10_000, 0.01, "Pass `devices=38` or fewer."),
        (1, 4, "Pass `cpus_per_device=2`."),
        (10_000, 4, "Pass `devices=1` and `cpus_per_device=2`."),
    ],
)
def test_each_cure_for_too_few_cpus_makes_the_trial_fit(devices, cpus_per_device, advice):
    asked = {"devices": devices, "cpus_per_device": cpus_per_device, "nodes": [{"CPU": 2, "memory": 23 * GB}]}
    assert plan(**asked).shortfall().endswith(advice)
    for cure in advice.split(", or "):
        assert plan(
            **asked | {name: json.loads(value) for name, value in re.findall(r"`(\w+)=(.*?)`", cure)}
        ).trials_at_once


def grant(ledger, holder, need, among):
    if not isinstance(chosen := ledger.choose(need, among), str):
        ledger.leases[holder] = need, chosen
    return chosen


def cards(*free):
    return [Card(index, f"GPU-{index}", "card", 16, gb) for index, gb in enumerate(free)]


@pytest.mark.parametrize(("devices", "fraction", "trials"), [(8, 0.25, 4), (3, 0.5, 5), (1, 0.1, 80), (5, 1 / 3, 4)])
def test_shares_are_even_and_never_exceed_a_card(devices, fraction, trials):
    ledger, load = Ledger(), Counter()
    for holder in range(trials):
        chosen = grant(ledger, holder, Need(devices, fraction, None), cards(*[16] * 8))
        assert len({card.index for card in chosen}) == devices
        load.update(card.index for card in chosen)
        assert max(load.values()) - min(load[index] for index in range(8)) <= 1
    assert "leased to other trials" in grant(ledger, "one too many", Need(devices, fraction, None), cards(*[16] * 8))
    assert plan(devices, [SERVER | {"CPU": 999}], gpu_fraction=fraction).trials_at_once == trials
    assert int(1 / plan(devices, gpu_fraction=fraction).bundle["accelerator_type:A100"]) == trials


def test_promised_memory_counts_once_whether_or_not_it_is_in_use_yet():
    ledger, need = Ledger(), Need(1, 0.25, 4)
    assert [grant(ledger, holder, need, cards(9, 6, 3))[0].index for holder in "ab"] == [0, 1]
    assert grant(ledger, "c", need, cards(5, 2, 3))[0].index == 0  # a and b now use theirs
    assert grant(ledger, "d", need, cards(5, 2, 3)) == (
        "gpu0 is busy, with 1.0 of 16.0 GB free; gpu1 is busy, with 2.0 of 16.0 GB free; "
        "gpu2 is busy, with 3.0 of 16.0 GB free"
    )
