"""Who may borrow how many devices, and whether they help."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_tune_dp import with_devices
from lightning_tune_dp._ranks.process.layout import Layout, Node, first_devices
from lightning_tune_dp._tune.growth import borrower, shares
from lightning_tune_dp._tune.growth.pace import Pace
from lightning_tune_dp._tune.request import Request
from lightning_tune_dp._tune.reservation import Reservation
from lightning_tune_dp._tune.trial import Trial

CARD, NODE = {"CPU": 2, "GPU": 1}, {"CPU": 16, "GPU": 4}


@pytest.mark.parametrize(
    ("free", "waiting", "spare"),
    [
        ({"CPU": 14, "GPU": 3}, [], 3),
        ({"CPU": 3, "GPU": 3}, [], 1),
        ({"CPU": 14, "GPU": 1}, [({"GPU": 2}, 1)], -1),
        ({"CPU": 8}, [({"CPU": 1, "GPU": 1}, 3)], -3),
        ({"GPU": 2}, [({"CPU": 0.5}, 1)], -1),
        ({"CPU": 14, "GPU": 3}, [({"GPU": 8}, 1), ({"GPU": 1, "TPU": 1}, 1), ({"CPU_group_0_a1": 1}, 9)], 3),
    ],
)
def test_whoever_could_run_here_comes_first(free, waiting, spare):
    assert shares.spare_devices(CARD, NODE, free, waiting) == spare


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(-3, 12), st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), min_size=1, max_size=5))
def test_shares_are_even_leave_nothing_idle_and_stay_put(devices, trials):
    held, wanted = (dict(enumerate(column)) for column in zip(*trials, strict=True))
    given_out = shares.fair_shares(devices, held, wanted)
    assert sum(given_out.values()) == min(max(devices, 0), sum(wanted.values()))
    assert all(share == wanted[trial] or max(given_out.values()) <= share + 1 for trial, share in given_out.items())
    assert shares.fair_shares(devices, given_out, wanted) == given_out


def test_no_rank_is_taken_that_would_not_shorten_the_step():
    assert [shares.useful_ranks(ranks, 4) for ranks in range(1, 7)] == [1, 2, 2, 4, 4, 4]
    assert [shares.useful_ranks(ranks, 7) for ranks in range(1, 9)] == [1, 2, 3, 4, 4, 4, 7, 7]


def measured(pace, ranks, steps, group=1):
    pace.measure(ranks, group)
    for seconds in steps:
        if pace.is_measuring:
            pace.count(seconds)
    return pace.seconds[ranks]


def test_the_pace_leaves_out_the_first_steps_and_a_hiccup_and_counts_whole_accumulations():
    assert measured(Pace(), 2, [9, 9, 1, 1, 30, 1, 1]) == 1
    assert measured(Pace(), 2, [1, 1, 1, 5] * 6, group=4) == 2


def test_more_ranks_must_gain_a_tenth():
    pace = Pace()
    for ranks, seconds in {1: 1.0, 2: 0.6, 4: 0.58, 8: 0.3}.items():
        measured(pace, ranks, [seconds] * 9)
    assert [pace.best_up_to(ranks) for ranks in (1, 2, 4, 8)] == [1, 2, 2, 8]


@pytest.mark.parametrize(
    ("steps_left", "step", "pieces", "loans"),
    [(math.inf, 1.0, 8, 3), (100, 1.0, 2, 1), (3, 1.0, 8, 0), (100, 1.0, 1, 0), (math.inf, 0.005, 8, 1)],
)
def test_a_trial_borrows_only_what_it_has_work_for(monkeypatch, steps_left, step, pieces, loans):
    asked = []
    monkeypatch.setattr(borrower, "Market", lambda *_: SimpleNamespace(may_keep=3, may_have=3, spare=3))
    monkeypatch.setattr(
        borrower, "Loan", lambda device: asked.append(device) or SimpleNamespace(is_granted=False, is_lost=False)
    )
    monkeypatch.setattr(borrower, "_SECONDS_BETWEEN_REVIEWS", 0)
    reservation = Reservation.read([{"CPU": 2}], {}, Request(1, cpus_per_device=2, max_devices=8), leased=False)
    deciding = borrower.Borrower(Trial("trial", reservation, None), Layout((Node(first_devices(1, gpu=False)),)))
    fit = SimpleNamespace(pieces=pieces, steps_left=steps_left, steps_in_a_group=1, check=list)
    assert not any(deciding.wants_a_change(fit, step) for _ in range(200))
    assert asked == [{"CPU": 2}] * loans


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_devices": 1}, "Pass 2 or more"),
        ({"max_devices": 2.5}, "whole number"),
        ({"max_devices": 4, "gpu_fraction": 0.5}, "cannot go with `gpu_fraction`"),
        ({"max_devices": 4, "gpu_memory_gb": 3}, "cannot go with `gpu_fraction` or `gpu_memory_gb`"),
        ({"max_devices": 4, "num_nodes": 2}, "grows on its one node"),
    ],
)
def test_what_cannot_grow_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        with_devices(print, 2, **options)


def test_spare_processes_go_to_the_trials_that_will_outlast_the_others():
    def expected(devices, *seconds_left):
        posts = [shares.Post(1, 0, 7, seconds) for seconds in seconds_left]
        return [shares.to_expect(devices, own, posts) for own in posts]

    assert expected(4, 130, 14, 14, 14) == [3, 0, 0, 0]
    assert expected(8, 100, 120, 10) == [3, 3, 0]
    assert expected(3, 100, 110, 120) == [1, 1, 1]
    assert expected(1, 100) == [0]
