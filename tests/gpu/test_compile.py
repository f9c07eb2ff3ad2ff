"""A compiled network, which takes too long to share a deadline with other tests."""

import pytest

from tests.gpu.ranks import SIMULATED
from tests.gpu.test_answers import assert_one_answer
from tests.models import Regression, loader
from tests.one_device import fitting

pytestmark = pytest.mark.usefixtures("two_ranks")


@pytest.mark.skipif(SIMULATED, reason="the compiler cannot trace simulated cards")
def test_torch_compile():
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.net.compile()

    assert_one_answer(fitting(Model, lambda: loader(32, 8)))
