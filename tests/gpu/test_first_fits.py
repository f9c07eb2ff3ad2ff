"""The least that the package can do on cards."""

import pytest

from tests.gpu.ranks import on_cards
from tests.models import Regression, loader
from tests.one_device import assert_one_answer, fitting

PROGRAM = fitting(Regression, lambda: loader(29, 7), lambda: loader(11, 3), accelerator="gpu", devices=1)


def test_one_rank():
    assert_one_answer(PROGRAM, 1)


@pytest.mark.usefixtures("two_ranks")
def test_two_ranks():
    for _ in ("a new rank", "a warm one"):
        assert_one_answer(PROGRAM, 2, strategy=on_cards)
