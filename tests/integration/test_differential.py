"""`make soak` runs many more of these."""

import pytest

from tests import differential

pytestmark = pytest.mark.broad


@pytest.mark.parametrize("seed", [*range(30), 56, 200, 380])  # the last three zip loaders of different kinds
def test_a_random_program_gives_the_one_device_answer(cluster, seed):
    differential.check(seed)
