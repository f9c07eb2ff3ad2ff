"""`make soak` runs many more of these."""

import pytest

from tests import differential


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_gives_the_one_device_answer(cluster, seed):
    differential.check(seed)
