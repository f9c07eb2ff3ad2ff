"""A collective counts unless it cannot run. Each program is also run, to see whether it does."""

import random
import textwrap
from argparse import Namespace
from dataclasses import dataclass
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torch import nn

from lightning_tune_dp._lightning.effects.hooks import Hooks


@dataclass(slots=True)
class Settings:
    on: bool


class Gathering(nn.Module):
    def __init__(self, on):
        super().__init__()
        self.on = on

    def forward(self, x):
        if self.on:
            dist.all_reduce(x)
        return x

    def turn_on(self):
        self.on = True


class Told(nn.Module):
    def forward(self, x, on=False):
        return gather(x, on)


class Meter:
    def __init__(self, on):
        self.syncs = on

    def __call__(self, x):
        return gather(x, self.syncs)

    def __enter__(self):
        self.is_open = True

    def __exit__(self, *_):
        self.is_open = False


class GatherLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return gather(x, True)


@torch.no_grad()
def sinkhorn(x, ranks):
    return gather(x, ranks > 1)


def gather(x, on=False):
    if not on:
        return x
    dist.all_reduce(x)
    return x


def gather_down(x, depth):
    return gather_down(x, depth - 1) if depth else gather(x, True)


class Base(pl.LightningModule):
    def __init__(self, on):
        super().__init__()
        self.save_hyperparameters()
        self.on, self.off, self.ranks, self.mode = on, not on, 1 + on, "ddp" if on else "single"
        self.pool, self.outputs, self.count, self.table = object() if on else None, [], 0, {"on": on, "count": 0}
        self.args, self.settings, self.config = Namespace(on=on), Settings(on), OmegaConf.create({"loss": {"on": on}})
        self.local, self.criterion = Gathering(False), nn.Sequential(Gathering(on))
        self.told, self.listed, self.meter, self.meters = Told(), [Gathering(on)], Meter(False), {"all": Meter(on)}
        self.meter.is_open = False

    @property
    def is_late(self):
        return len(self.outputs) > 1

    def gather(self, x, *, on=True):
        return gather(x, on)


def hooks_with(body, on, start=""):
    """Also whether three steps come to the collective."""
    source = (
        f"def make(enclosed):\n  class Model(Base):\n    def on_train_batch_end(self, *_):\n      {start or 'pass'}\n"
        f"    def training_step(self, x, index):\n{textwrap.indent(body, ' ' * 6)}\n  return Model"
    )
    exec(source, scope := globals() | {"ON": on})
    (trainer := pl.Trainer(logger=False, accelerator="cpu")).strategy.connect(model := scope["make"](on)(on))
    hooks = Hooks(trainer)
    hooks.in_steps("train")
    with mock.patch.object(dist, "all_reduce") as collective:
        for index in range(3):
            model.training_step(torch.ones(2), index)
            model.on_train_batch_end()
    return hooks, collective.called


CONDITIONS = [
    *("self.on", "not self.off", "self.ranks > 1", "self.ranks != 1", "self.mode == 'ddp'", "self.pool is not None"),
    *("self.mode in ('ddp', 'fsdp')", "self.hparams.on", "self.hparams['on']", "self.hparams.get('on')", "ON"),
    *("self.table.get('other', self.on)", "getattr(self, 'on', False)", "getattr(self, 'other', self.on)", "enclosed"),
    *("self.args.on", "self.settings.on", "self.config.loss.on", "self.on is True", "self.training and self.on"),
    *(
        "'dd' in self.mode",
        "self.ranks * self.ranks > 1",
        "self.on and index >= 0",
        "self.criterion_is_on if False else self.on",
    ),
]
SWITCHED = [
    *(f"if {each}:\n  dist.all_reduce(x)" for each in CONDITIONS),
    "if self.off:\n  return x\ndist.all_reduce(x)",
    "wanted = self.on and len(x) > 1\nif wanted:\n  dist.all_reduce(x)",
    "config = self.config.loss\nfor each in [x, x]:\n  if config.on:\n    dist.all_reduce(each)",
    "if self.on:\n  with torch.no_grad():\n    x = x + 1\n  dist.all_reduce(x)",
    "if self.on:\n  [dist.all_reduce(each) for each in (x, x)]",
    "sizes = [self.ranks for _ in x]\nif self.on:\n  dist.all_reduce(x)",
    "try:\n  raise KeyError\nexcept KeyError:\n  if self.on:\n    dist.all_reduce(x)",
    "x = gather(x, True) if self.on else x",
    "gather(x * 2, self.on)",
    "gather(x), gather(x.sum(), on=self.hparams.on)",
    "self.gather(x if index else -x, on=self.on)",
    "self.criterion(self.local(x))",
    "self.told(x), self.told(x, on=self.on)",
    "sinkhorn(x, self.ranks)",
    "if self.on:\n  GatherLayer.apply(x)",
    "self.local(x)\nfor each in self.listed:\n  each(x)",
    "self.meter(x), self.meters['all'](x)",
]
IN_DOUBT = [
    ("if index == 2:\n  dist.all_reduce(x)", ""),
    ("if self.training:\n  dist.all_reduce(x)", ""),
    ("self.count += 1\nif self.count > 2:\n  dist.all_reduce(x)", ""),
    ("self.table['count'] += 1\nif self.table['count'] > 2:\n  dist.all_reduce(x)", ""),
    ("if self.outputs:\n  dist.all_reduce(x)", "self.outputs.append(1)"),
    ("if self.is_late:\n  dist.all_reduce(x)", "self.outputs.append(1)"),
    ("if self.on:\n  dist.all_reduce(x)", "self.on = True"),
    ("if self.on:\n  dist.all_reduce(x)", "setattr(self, 'on', True)"),
    ("if self.hparams.on:\n  dist.all_reduce(x)", "self.hparams['on'] = True"),
    ("if ON:\n  dist.all_reduce(x)", "global ON; ON = True"),
    ("if enclosed:\n  dist.all_reduce(x)", "nonlocal enclosed; enclosed = True"),
    ("self.criterion(x)", "self.criterion[0].on = True"),
    ("on = self.on\nfor _ in x:\n  if on:\n    dist.all_reduce(x)\n  on = True", ""),
    ("on = self.on\ndef turn():\n  nonlocal on\n  on = True\nturn()\nif on:\n  dist.all_reduce(x)", ""),
    ("on = self.on\ntry:\n  on = True\n  raise KeyError\nexcept KeyError:\n  gather(x, on)", ""),
    ("gather(x), gather(x, index > 1)", ""),
    ("gather(x), gather(*[x, True])", ""),
    ("gather(x), gather(x, **{'on': True})", ""),
    ("gather(x), list(map(gather, [x], [True]))", ""),
    ("first, second = self.on, True\nfirst, second = second, first\ngather(x, first)", ""),
    ("self.gather(x, on=self.on), self.gather(x)", ""),
    ("self.local(x)", "self.local = Gathering(True)"),
    ("self.criterion(x)", "self.criterion.append(Gathering(True))"),
    ("self.criterion(x)", "[each.turn_on() for each in self.criterion]"),
    ("self.local(x), Gathering(True)(x)", ""),
    ("gather(x, self.hparams.on)", "self.hparams.update({'on': True})"),
    ("gather(x, self.table['count'] > 1)", "key = 'count'; self.table[key] += 1"),
    ("with self.meter:\n  gather(x, self.meter.is_open)", ""),
    ("gather(x), gather_down(x, 2)", ""),
]


@pytest.mark.parametrize("on", [False, True])
@pytest.mark.parametrize("body", SWITCHED)
def test_the_flag_decides(body, on):
    hooks, has_run = hooks_with(body, on)
    assert hooks.train_as_under_ddp == has_run == on
    hooks.check_flags()


@pytest.mark.parametrize(("body", "start"), IN_DOUBT)
def test_a_collective_that_may_come_later_counts(body, start):
    hooks, has_run = hooks_with(body, False, start)
    assert has_run
    assert hooks.train_as_under_ddp


def test_a_flag_that_changes_out_of_sight_is_an_error():
    hooks, has_run = hooks_with("if self.on:\n  dist.all_reduce(x)", False, "vars(self).update(on=True)")
    assert has_run
    with pytest.raises(RuntimeError, match="`on` has changed during this call"):
        hooks.check_flags()


def random_block(chance, depth):
    def condition(depth=2):
        if depth and chance.random() < 0.4:
            form = chance.choice(["({} and {})", "({} or {})", "(not {})", "({} if {} else {})", "({} == {})"])
            return form.format(*(condition(depth - 1) for _ in range(3)))
        return chance.choice(["self.on", "self.on", "self.off", "a", "b", "index == 1", "self.count > 1", "ON"])

    def block():
        return textwrap.indent(random_block(chance, depth - 1), "  ")

    simple = [
        lambda: f"{chance.choice('ab')} = {condition()}",
        lambda: "a, b = b, a",
        lambda: f"gather(x, {condition()})",
        lambda: f"if {condition()}:\n  dist.all_reduce(x)",
        lambda: f"if {condition()}:\n  return x",
    ]
    nested = [
        lambda: f"if {condition()}:\n{block()}\nelse:\n{block()}",
        lambda: f"for _ in x:\n{block()}\n  if {condition()}:\n    {chance.choice(['break', 'continue'])}",
        lambda: f"try:\n{block()}\n  x[index]\n{block()}\nexcept IndexError:\n{block()}",
        lambda: f"with torch.no_grad():\n{block()}",
    ]
    return "\n".join(chance.choice(simple + nested * depth)() for _ in range(chance.randint(1, 2)))


def test_no_random_program_runs_a_collective_that_was_taken_to_be_off():
    bodies = [f"a = b = self.on\n{random_block(random.Random(seed), 2)}" for seed in range(200)]
    found = [
        (body, *hooks_with(body, False, "self.count += 1")) for body in bodies if "dist" in body or "gather" in body
    ]
    assert [body for body, hooks, has_run in found if has_run and not hooks.train_as_under_ddp] == []
    assert sum(not hooks.train_as_under_ddp for _, hooks, _ in found) > 10
