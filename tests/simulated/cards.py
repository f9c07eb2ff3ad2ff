"""What the simulated machine has logged. It has 8 cards of 16 GB; others hold 14 GB of card 0 and 10 GB of card 3."""

import os

from tests.fake_gpus import log


def touched(pid):
    """The physical cards on which that process has made a context."""
    return log.cards_by_pid(os.environ["FAKE_GPUS_LOG"]).get(pid, set())


def events(kind, pids):
    return [event for event in log.events(os.environ["FAKE_GPUS_LOG"], kind) if event["pid"] in pids]


def one_card_each(pids):
    cards = [touched(pid) for pid in pids]
    assert all(len(each) == 1 for each in cards), cards
    return [each.pop() for each in cards]
