"""Under `micro_batch_size="auto"`, a step that changes state and then runs out of memory counts nothing twice.

Every change is a sum over samples, so that pieces give a plain Trainer's value.
"""

import io
import itertools
from functools import cache

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from lightning_tune_dp import TuneDDPStrategy
from tests.models import Regression, build, loader
from tests.one_device import in_pieces, run

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
SAMPLES, BATCH, FITS = 60, 12, 3
LONG_ROW = 45
"""In the second half of the fourth batch. So one try fails at once, and the next after a piece that has worked."""
samples_seen = 0


class Counting(Regression):
    """Subclasses change their state in `count`, and give the totals in `totals`."""

    is_cramped = True

    def training_step(self, batch, batch_idx):
        rows = batch[2].tolist()
        self.count(rows)
        is_ours = isinstance(self.trainer.strategy, TuneDDPStrategy)
        if is_ours and self.is_cramped and LONG_ROW in rows and len(rows) > FITS:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return self.loss(batch)


class Slotted:
    __slots__ = ("samples",)

    def __init__(self):
        self.samples = 0


class OnTheModel(Counting):
    def __init__(self):
        super().__init__()
        self.register_buffer("codebook", torch.zeros(300, 100))
        self.frozen = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.tensors, self.dicts = [torch.zeros(2) for _ in range(4)], [{"samples": 0} for _ in range(4)]
        self.lists = {key: [] for key in range(300)}
        self.history, self.ids = list(torch.ones(500)), set(range(-5000, 0))
        self.slotted, self.array = Slotted(), np.zeros((3000, 3000))  # 72 MB
        self.text, self.weights = io.StringIO(), [0.5] * 2000
        self.frame = pd.DataFrame({"samples": [0, 0], "constant": [0.5, 1.5]})

    def count(self, rows):
        self.codebook.data[171, 37] += len(rows)
        self.frozen.data += len(rows)
        self.tensors[2].add_(len(rows))
        self.dicts[2]["samples"] += len(rows)
        self.lists[217].extend(rows)
        self.history.extend(torch.tensor(rows) + 2.0)
        assert torch.stack(self.history).shape == (len(self.history),)
        for _ in rows:
            self.ids.add(len(self.ids))
        self.text.write("x" * len(rows))
        assert torch.Tensor(self.weights).sum() == 1000  # C code, which reads a list past its methods
        self.slotted.samples += len(rows)
        self.array[217, 131] += len(rows)
        self.frame.loc[1, "samples"] += len(rows)

    def totals(self):
        return {
            "a large buffer": self.codebook.sum().item(),
            "a frozen parameter": self.frozen[1].item(),
            "a list of tensors": self.tensors[2][1].item(),
            "a list of dicts": self.dicts[2]["samples"],
            "a dict of 300 lists": sum(map(len, self.lists.values())),
            "a history that is stacked": len(self.history) - 500,
            "a large set": len(self.ids) - 5000,
            "a text buffer": len(self.text.getvalue()),
            "slots": self.slotted.samples,
            "a large array": self.array.sum(),
            "a DataFrame": self.frame["samples"].sum(),
        }


class Iterating(Counting):
    def on_train_start(self):
        self.over_a_list, self.counter = iter(list(range(200))), itertools.count()

    def count(self, rows):
        for _ in rows:
            next(self.over_a_list), next(self.counter)

    def totals(self):
        return {"an iterator over a list": next(self.over_a_list), "a count": next(self.counter)}


class Generating(Counting):
    def on_train_start(self):
        self.numbers = (number for number in range(200))

    def count(self, rows):
        for _ in rows:
            next(self.numbers)

    def totals(self):
        return {"a generator": next(self.numbers)}


def outside_the_model():
    global samples_seen
    samples_seen = enclosed = 0

    class Outside(Counting):
        on_the_class = 0

        def count(self, rows):
            global samples_seen
            nonlocal enclosed
            samples_seen += len(rows)
            enclosed += len(rows)
            Outside.on_the_class += len(rows)

        def totals(self):
            return {"a global": samples_seen, "a closure": enclosed, "a class attribute": Outside.on_the_class}

    return Outside


MIXINS = {
    "model": lambda: OnTheModel,
    "iterators": lambda: Iterating,
    "generator": lambda: Generating,
    "outside": outside_the_model,
}
KINDS = {
    **dict.fromkeys(["a large buffer", "a frozen parameter", "a large array", "a DataFrame", "slots"], "model"),
    **dict.fromkeys(["a list of tensors", "a list of dicts", "a dict of 300 lists"], "model"),
    **dict.fromkeys(["a history that is stacked", "a large set", "a text buffer"], "model"),
    **dict.fromkeys(["an iterator over a list", "a count"], "iterators"),
    "a generator": "generator",
    **dict.fromkeys(["a global", "a closure", "a class attribute"], "outside"),
}


@cache
def totals(mixin, ranks, *, is_cramped=True):
    """One fit serves the tests of all the kinds of state that its model has."""

    def program(make_trainer):
        model = build(pl, MIXINS[mixin]())
        model.is_cramped = is_cramped
        make_trainer(max_epochs=1, limit_val_batches=0).fit(model, loader(SAMPLES, BATCH))
        return model.totals()

    found, said = run(program, ranks, in_pieces("auto"))
    assert any("ran out of memory" in each for each in said) == bool(ranks and is_cramped)
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_is_counted_once(kind):
    assert totals(KINDS[kind], None)[kind] == SAMPLES
    assert totals(KINDS[kind], 1)[kind] == SAMPLES


def test_a_rank_that_had_enough_memory_undoes_its_try_too():
    assert totals("model", 2) == totals("model", 2, is_cramped=False)
