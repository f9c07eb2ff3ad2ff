"""How many devices each growing trial of a node may borrow. Plain values, with no Ray."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

Resources = Mapping[str, float]
_SLACK = 1e-6


class Post(NamedTuple):
    """What a growing trial tells the others of its node."""

    own: int
    held: int
    wanted: int
    seconds_left: float


def spare_devices(
    device: Resources, total: Resources, free: Resources, waiting: Iterable[tuple[Resources, int]]
) -> int:
    """Those that would be left if all who wait were served here. Below 0, so many are missing.

    Args:
        device: What one borrowed device takes.
        total: What the node has.
        free: What nobody holds of that.
        waiting: Each request in the cluster that waits, and how many there are of it.
    """
    fitting = [each for each in waiting if all(amount <= total.get(name, 0) for name, amount in each[0].items())]
    left = {name: free.get(name, 0) - sum(each.get(name, 0) * times for each, times in fitting) for name in device}
    return min(math.floor(left[name] / amount + _SLACK) for name, amount in device.items())


def fair_shares(devices: int, held: Mapping[int, int], wanted: Mapping[int, int]) -> dict[int, int]:
    """One each in turn, to those who want more. An odd one stays with whoever holds it."""
    shares = dict.fromkeys(wanted, 0)
    for _ in range(devices):
        if hungry := [trial for trial in shares if shares[trial] < wanted[trial]]:
            shares[min(hungry, key=lambda trial: (shares[trial], held[trial] <= shares[trial], trial))] += 1
    return shares


def to_expect(devices: int, own: Post, trials: Iterable[Post]) -> int:
    """A trial's share of the devices whose work will end well before its own. One, if that is anybody's guess."""
    lasting = [each for each in trials if each.wanted > each.held and 2 * each.seconds_left >= own.seconds_left]
    if own not in lasting or any(each.seconds_left > 2 * own.seconds_left for each in lasting):
        return 0
    others = devices - sum(each.own + each.held for each in lasting)
    return max(math.ceil(others / len(lasting)), int(len(lasting) > 1))


def useful_ranks(ranks: int, pieces: int) -> int:
    """The fewest that are as fast as `ranks`: with 4 pieces, a third rank still leaves one with two of them."""
    return math.ceil(pieces / math.ceil(pieces / ranks))
