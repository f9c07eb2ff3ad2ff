"""Training steps and validations under several strategies, which take turns every few steps.

A shared machine's speed drifts by more than the 3% in question within seconds, so whole fits cannot be compared. Here
each strategy has its own processes, all are in mid-fit at once, and only one is let go at a time.
"""

import ctypes
import select
import socket
import time
from contextlib import ExitStack
from typing import NamedTuple

import lightning.pytorch as pl
import numpy as np
import ray
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import job, ways
from lightning_tune_dp import TuneDDPStrategy, run_on_ranks

_DEADLINE = 300
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Setting(NamedTuple):
    """Each rank runs `job.BATCH` samples at a time, `passes` times in a step."""

    ours: dict | None = None
    """The arguments of our strategy. None for stock DDP, which accumulates the passes."""
    passes: int = 1
    model: str | None = None
    """One of `ways.MODELS`, in the place of the classifier."""
    cards: tuple[int, ...] | None = None
    """The card of each rank, since the Trainer's `devices` cannot name one twice."""
    random_data: bool = False
    """In the place of the digits, which need scikit-learn."""

    @property
    def batches_in_a_step(self):
        return self.passes if self.ours is None else 1


class _TakesTurns(pl.Callback):
    """Stops at the same point of a step each time, so that whatever happens between two steps counts."""

    def __init__(self, address, steps_in_a_turn):
        self.address, self.steps_in_a_turn = address, steps_in_a_turn

    def setup(self, trainer, module, stage):
        _keep_freed_memory()  # here, since with our strategy only rank 0 runs `_fit`

    def on_train_start(self, trainer, module):
        self.connection = socket.create_connection(self.address, _DEADLINE)
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        step, rest = divmod(batch_idx, trainer.accumulate_grad_batches)
        if not rest and step % self.steps_in_a_turn == 0:
            if module.device.type == "cuda":
                torch.cuda.synchronize()
            _let_go([self.connection])
            _wait_for([self.connection])


def _keep_freed_memory():
    """By luck, glibc gives a step's buffers back to the kernel in some fits and not in others, at a cost of 10%."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    libc.mallopt(_M_MMAP_MAX, 0)


class _Collecting(job.Classifier):
    """Keeps its outputs, for a score that needs them all."""

    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch):
        self.outputs.append(self.net(batch[0]))
        self.log("val_loss", torch.nn.functional.cross_entropy(self.outputs[-1], batch[1]), sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("margin", self.all_gather(torch.cat(self.outputs)).median(), sync_dist=True)


def _fit(accelerator, setting, hidden, callback, steps, validates):
    job.hush()
    torch.manual_seed(0)  # Adam's time depends on how many units are dead
    strategy = DDPStrategy() if setting.ours is None else TuneDDPStrategy(**setting.ours)
    if setting.cards:
        strategy.parallel_devices = [torch.device("cuda", card) for card in setting.cards]
    batch = job.BATCH * (job.RANKS * setting.passes if getattr(strategy, "split_batches", False) else 1)
    trainer = pl.Trainer(
        accelerator=accelerator,
        devices=1 if setting.cards else job.RANKS,
        strategy=strategy,
        max_steps=steps,
        accumulate_grad_batches=setting.batches_in_a_step,
        val_check_interval=1,
        callbacks=[callback],
        **job.QUIET,
    )
    if setting.random_data:
        count = steps * setting.passes * job.BATCH * job.RANKS
        data = DataLoader(TensorDataset(torch.rand(count, 64), torch.randint(10, (count,))), batch, shuffle=True)
    else:
        data = job.loaders(batch, copies=steps * setting.passes // 10 + 1)[0]
    if setting.model:
        model = ways.MODELS[setting.model][setting.ours is not None](hidden)
        trainer.fit(model, model.data(batch, batch * steps * job.RANKS) if hasattr(model, "data") else data)
    elif validates:
        x, y = (each[:1024].repeat(4, *[1] * (each.ndim - 1)) for each in job.digits())
        trainer.fit(_Collecting(hidden), data, DataLoader(TensorDataset(x, y), job.BATCH))
    else:
        trainer.fit(job.Classifier(hidden), data)


@ray.remote(num_cpus=0)
class Arm:
    """Rank 0 of one strategy."""

    def __init__(self, accelerator, setting):
        self.setting = accelerator, setting

    def fit(self, *arguments):
        if self.setting[1].ours is None:
            run_on_ranks(_fit, *self.setting, *arguments, devices=job.RANKS)
        else:
            _fit(*self.setting, *arguments)


def seconds_for_a_step(arms, hidden, chance, *, turns, steps_in_a_turn, validates=False):
    """Of one fit: a row for each turn and a column for each arm. `chance` orders the arms in a turn.

    If it `validates`, each step is followed by a validation of 64 batches, which is most of the time.
    """
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in arms]
        steps = turns * steps_in_a_turn + 1
        fits = [
            arm.fit.remote(hidden, _TakesTurns(listener.getsockname(), steps_in_a_turn), steps, validates)
            for arm, listener in zip(arms, listeners, strict=True)
        ]
        ranks = [[stack.enter_context(_accept(listener, fits)) for _ in range(job.RANKS)] for listener in listeners]
        everyone = [connection for connections in ranks for connection in connections]
        _wait_for(everyone)
        times = np.empty((turns, len(arms)))
        for turn in range(turns):
            for arm in chance.permutation(len(arms)):
                start = time.perf_counter()
                _let_go(ranks[arm])
                _wait_for(ranks[arm])
                times[turn, arm] = time.perf_counter() - start
        _let_go(everyone)
        ray.get(fits, timeout=_DEADLINE)
    return times / steps_in_a_turn


def _accept(listener, fits):
    end = time.monotonic() + _DEADLINE
    while not select.select([listener], [], [], 0.1)[0]:
        ray.get(ray.wait(fits, timeout=0)[0])  # raises the error of a fit that will never connect
        if time.monotonic() > end:
            raise TimeoutError(f"A rank has not begun to train after {_DEADLINE} s.")
    connection, _ = listener.accept()
    connection.settimeout(_DEADLINE)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _let_go(connections):
    for connection in connections:
        connection.sendall(b"!")


def _wait_for(connections):
    for connection in connections:
        if not connection.recv(1):
            raise ConnectionError("The other end has left in mid-fit.")
