"""Running one program on one device and on several, and comparing what it gives."""

import logging
import random
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch

from lightning_tune_dp import TuneDDPStrategy
from tests.models import CAN_SHARD, SHARE_A_CARD, build, trainer_for

needs_sharding = pytest.mark.skipif(not CAN_SHARD, reason="this torch cannot shard over CPU ranks")
needs_a_device_for_each_rank = pytest.mark.skipif(SHARE_A_CARD, reason="only a strategy object can name a card twice")


@contextmanager
def warnings_said():
    said, handler, log = [], logging.Handler(logging.WARNING), logging.getLogger("lightning_tune_dp")
    handler.emit = lambda record: said.append(record.getMessage())
    log.addHandler(handler)
    try:
        yield said
    finally:
        log.removeHandler(handler)


def in_pieces(size, strategy=TuneDDPStrategy, **arguments):
    """For the `strategy` of `run`."""
    return partial(strategy, micro_batch_size=size, **arguments)


def run(program, ranks, strategy=TuneDDPStrategy, **settings):
    """`program` is given a function that makes its Trainers. Returns its result and our warnings."""

    def make_trainer(**options):
        ours = ranks and strategy(timeout=timedelta(seconds=60))
        return trainer_for(pl, ranks, strategy=ours, **settings | options)

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    with warnings_said() as said:
        return program(make_trainer), said


def assert_warns(said, *about):
    """Exactly one warning for each of those pieces of text."""
    assert len(said) == len(about), said
    assert all(text in message for text, message in zip(about, said, strict=True)), said


def assert_one_answer(program, ranks=2, *, warns=(), tolerance=1e-9, strategy=TuneDDPStrategy, **settings):
    expected, _ = run(program, None, **settings)
    actual, said = run(program, ranks, strategy, **settings)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_device=False)
    assert_warns(said, *warns)
    return actual


def fitting(mixin, *data, keep=(), **options):
    """A program whose result is the step count, the weights, the logged values and the attributes in `keep`."""

    def program(make_trainer):
        model = build(pl, mixin)
        trainer = make_trainer(**{name: value() if callable(value) else value for name, value in options.items()})
        trainer.fit(model, *(each() for each in data))
        kept = [getattr(model, name) for name in keep]
        return trainer.global_step, model.state_dict(), dict(trainer.callback_metrics), kept

    return program


def evaluating(method, mixin, data, keep=(), **options):
    def program(make_trainer):
        model = build(pl, mixin)
        result = getattr(make_trainer(**options), method)(
            model, data(), **{} if method == "predict" else {"verbose": False}
        )
        return result, [getattr(model, name) for name in keep]

    return program
