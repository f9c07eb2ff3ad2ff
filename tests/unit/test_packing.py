"""The policy of `devices="auto"`, on measurements that are made up."""

import logging
from dataclasses import replace

import optuna
import pytest

from lightning_tune_dp import optimize, with_devices
from lightning_tune_dp._tune.packing.findings import Findings
from lightning_tune_dp._tune.packing.measurements import Device, Node, Pace, Report, Search, Seat
from lightning_tune_dp._tune.packing.policy import Policy, gain
from lightning_tune_dp._tune.packing.steps import Steps
from tests.packing_model import Simulation, Trial, under_asha

WORKING = Report(1.0, "a", 20, 1.0, 1.0, True, card_gb=2.0, host_gb=1.0, cores=1.0, card_free_gb=14.0)


def search_with(*rooms, report=WORKING, node=None, **fields):
    """One trial works on the first card."""
    node = node or Node(16, 64)
    search = Search(devices=[Device(node, 16, room, room) for room in rooms], **{"waiting": 5} | fields)
    search.devices[0].seats.append(seat := Seat(search.devices[0]))
    search.hear(seat, report)
    return search


def alike(count, busy, gb=2.0, seconds=60.0):
    return [Trial(str(number), busy, gb, seconds) for number in range(count)]


@pytest.mark.parametrize(("busy", "trials"), [(0.24, 4), (0.5, 2), (0.95, 1)])
def test_a_card_takes_trials_until_it_is_busy(busy, trials):
    done = Simulation(alike(30, busy), 1, switching=1, noise=0).run()
    assert len(Policy(done.search).work) == trials
    assert done.most_at_once in (trials + 1, trials + 2)  # a process that is one too many pauses after its first step
    assert done.now < 1.15 * Simulation(alike(30, busy), 1, trials, switching=1).run().now


def test_trials_that_hinder_each_other_lose_only_the_time_of_one_measurement():
    ours, fixed = (Simulation(alike(12, 1.0), 1, each, switching=0.63).run().now for each in (None, 1))
    assert fixed < ours < fixed + 15


def test_a_trial_is_compared_with_its_own_pace_and_not_with_that_of_another_config():
    search = search_with(16)
    first, (device,) = search.seats[0], search.devices
    for now in range(2, 6):
        search.hear(first, replace(WORKING, at=now, steps=20 * now, seconds=now, last_step_at=now))
    search.add(second := Seat(device))
    for now in range(6, 12):
        times = {"at": now, "last_step_at": now, "seconds": now}
        search.hear(first, replace(WORKING, steps=100 + 15 * (now - 5), **times))
        search.hear(second, replace(WORKING, trial="slow", steps=now, **times))
    assert gain(search, 2) == pytest.approx(2 * 15 / 20)


def test_no_trial_is_lost_or_started_more_than_twice_when_their_memory_differs_tenfold():
    trials = under_asha(200, [(6, (0.05, 0.1), (1, 1)), (1, (0.05, 0.1), (19, 19))], seed=0, epoch=10)
    done = Simulation(trials, 4).run()
    assert sorted(done.ended, key=trials.index) == trials
    assert max(each.restarts for each in trials) == 1


@pytest.mark.parametrize(
    ("changes", "node", "obstacle"),
    [
        ({}, None, ""),
        ({"card_gb": 8.0, "card_free_gb": 8.0}, None, "the card's memory"),
        ({"card_free_gb": 1.5}, None, "the card's memory"),  # others have come since
        ({"host_free_gb": 0.5}, None, "the host's memory"),
        ({}, Node(16, 1.5), "the host's memory"),
        ({"idle_cores": 0.3}, None, "the host's cores"),
        ({}, Node(1, 64), "the host's cores"),
        ({"ranks": 2}, None, "its trial needs it alone"),
        ({"steps": 0}, None, "its pace is unknown"),
    ],
)
def test_a_second_trial_needs_room(changes, node, obstacle):
    search = search_with(16, report=replace(WORKING, **changes), node=node)
    assert Policy(search).obstacle(search.devices[0], starting=0) == obstacle
    assert (Policy(search).next_seat() is None) == bool(obstacle)


def test_an_empty_card_comes_first_unless_others_have_filled_it():
    search = search_with(16, 1, 16)
    assert Policy(search).next_seat().device is search.devices[2]
    search.devices.pop()
    assert Policy(search).next_seat().device is search.devices[0]
    assert Policy(search_with(16, 1, least_gb=10)).next_seat() is None


def test_the_emptiest_card_is_cleared_for_a_trial_that_has_run_out():
    search = search_with(16, 6, waiting_to_be_alone=1)
    assert not Policy(search).keeps(search.seats[0])
    assert Policy(search).next_seat().device is search.devices[1]
    assert Policy(search).next_seat(expects_devices=True) is None  # others use that card, and a better one may come
    search.remove(search.seats[0])
    seat = Policy(search).next_seat()
    assert (seat.device, seat.is_exclusive) == (search.devices[0], True)
    search.add(seat)
    assert Policy(search).orders()[seat].is_exclusive


def test_cards_beyond_its_half_go_to_other_work():
    search = search_with(16, 16, most_devices=1)
    policy = Policy(search)
    assert list(map(policy.is_needed, search.devices)) == [True, False]
    assert policy.next_seat().device is search.devices[0]


def test_a_slowed_trial_moves_to_a_card_that_has_fallen_idle():
    trials = [Trial(str(each), 0.8, 2, seconds, epoch=5) for each, seconds in enumerate([600, 60, 600, 60])]
    done = Simulation(trials, 2).run()
    assert [each.restarts for each in trials] == [0, 0, 1, 0]
    assert done.now < 750


def test_the_finding_is_told_once_in_plain_words(caplog):
    search, findings = search_with(16), Findings(on_cards=True)
    for trials, steps in {2: 100, 3: 90, 4: 86, 5: 80}.items():
        search.comparisons[trials]["a"] = Pace(100, 5), Pace(steps, 5)
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            findings.note(search, Policy(search))
        findings.conclude()
    assert caplog.messages == ["4 trials on each card do 3.1 times the work of one; a fifth gained nothing."]


def test_a_pace_leaves_out_the_first_steps_and_validations():
    steps, now = Steps(), 1.0
    for gap in [0, 9, 2, 1, 1, 1, 1, 1, 60, 1]:
        steps.note(now := now + gap)
    assert steps.counted == (5, 5, now)


@pytest.mark.parametrize("option", [{"gpu_fraction": 0.5}, {"num_nodes": 2}])
def test_what_would_fix_a_trials_share_is_refused(option):
    with pytest.raises(ValueError, match=f"the search chooses .* but got `{next(iter(option))}="):
        with_devices(print, "auto", **option)
    with pytest.raises(ValueError, match="the search chooses"):
        optimize(optuna.create_study(), print, "auto", **option)
