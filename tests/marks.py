"""Which tests run: `.ci/run` must keep within its time, and torch drops features."""

import pytest
import torch

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


def slow_after(count, cases):
    """For `parametrize`: the first ones stand for a feature, and its other variants are left to `make test-slow`."""
    cases = [each if type(each) is tuple else (each,) for each in cases]
    return [pytest.param(*each, marks=[pytest.mark.slow] * (at >= count)) for at, each in enumerate(cases)]
