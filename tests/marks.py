"""Keeping `.ci/run` within its time."""

import pytest


def slow_after(count, cases):
    """For `parametrize`: the first ones stand for a feature, and its other variants are left to `make test-slow`."""
    cases = [each if type(each) is tuple else (each,) for each in cases]
    return [pytest.param(*each, marks=[pytest.mark.slow] * (at >= count)) for at, each in enumerate(cases)]
