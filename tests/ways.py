"""Which way a fit has taken, and how much of the work rank 0 has done."""

import logging
from contextlib import contextmanager
from unittest import mock

import torch

from lightning_tune_dp import TuneDDPStrategy
from tests.one_device import assert_warns, run

STEP, CALLS, NOTHING = "Dividing the whole step", "Dividing the calls", "Every rank runs the whole training step"


@contextmanager
def ways_taken():
    """The lines that name a way, in order."""
    lines, handler, log = [], logging.Handler(logging.INFO), logging.getLogger("lightning_tune_dp")
    handler.emit = lambda record: lines.extend(
        each for each in [record.getMessage()] if each.startswith((STEP, CALLS, NOTHING))
    )
    log.addHandler(handler)
    try:
        yield lines
    finally:
        log.removeHandler(handler)


@contextmanager
def dense_layers_counted():
    """The elements that they have made in this process, three times if a backward pass is to follow."""
    made, linear = [], torch.nn.functional.linear

    def counting(*args, **kwargs):
        result = linear(*args, **kwargs)
        made.append(result.numel() * (3 if result.requires_grad else 1))
        return result

    with mock.patch.object(torch.nn.functional, "linear", counting):
        yield made


def assert_exact(
    program, way, ranks=2, strategy=TuneDDPStrategy, *, because="", warns=(), most_work=None, tolerance=1e-9
):
    """A plain Trainer's result, in a fit that has taken that way, and none that divides less."""
    with dense_layers_counted() as whole:
        expected, _ = run(program, None)
    with dense_layers_counted() as own, ways_taken() as lines:
        actual, said = run(program, ranks, strategy)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_device=False)
    assert_warns(said, *warns, *[NOTHING] * (way == NOTHING))
    least = max(lines, key=lambda line: [*map(line.startswith, (NOTHING, CALLS))])
    assert least.startswith(way), lines
    assert because in least, lines
    assert most_work is None or sum(own) < most_work * sum(whole)
