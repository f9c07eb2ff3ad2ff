"""Which of the user's code counts as a branch that a step has taken."""

import gc

from lightning_tune_dp._lightning.effects.branches import Branches


class Garbage:
    ended = 0

    def __init__(self):
        self.cycle = self

    def __del__(self):
        Garbage.ended += 1


def allocate():
    return [[] for _ in range(10 * gc.get_threshold()[0])]


def test_the_finalizer_of_earlier_garbage_is_no_branch_of_a_step():
    gc.collect()
    with Branches().entered() as alone:
        allocate()

    ended = Garbage.ended
    branches = Branches()
    gc.collect(0)
    Garbage()
    with branches.entered() as beside_garbage:
        allocate()
    allocate()

    assert Garbage.ended == ended + 1
    assert alone
    assert beside_garbage == alone
