"""Training steps under several strategies, which take turns every few steps.

A shared machine's speed drifts by more than the 3% in question within seconds, so whole fits cannot be compared. Here
each strategy has its own processes, all are in mid-fit at once, and only one is let go at a time.
"""

import ctypes
import time
from contextlib import ExitStack
from multiprocessing.connection import Client, Listener, wait

import lightning.pytorch as pl
import numpy as np
import ray
import torch

from benchmarks import job
from lightning_tune_dp import run_on_ranks

STOCK = "ddp"
_WARM_UP = 3
_DEADLINE = 300
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class _TakesTurns(pl.Callback):
    """Stops at the same point of a step each time, so that whatever happens between two steps counts."""

    def __init__(self, address, steps_in_a_turn):
        self.address, self.steps_in_a_turn = address, steps_in_a_turn

    def setup(self, trainer, module, stage):
        _keep_freed_memory()  # here, since with our strategy only rank 0 runs `_fit`

    def on_train_start(self, trainer, module):
        self.connection = Client(self.address)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx >= _WARM_UP and (batch_idx - _WARM_UP) % self.steps_in_a_turn == 0:
            if module.device.type == "cuda":
                torch.cuda.synchronize()
            self.connection.send("here")
            self.connection.recv()


def _keep_freed_memory():
    """By luck, glibc gives a step's buffers back to the kernel in some fits and not in others, at a cost of 10%."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    libc.mallopt(_M_MMAP_MAX, 0)


def _fit(accelerator, strategy, hidden, callback, steps):
    job.hush()
    torch.manual_seed(0)  # Adam's time depends on how many units are dead
    batch = job.BATCH * (job.RANKS if strategy == "tune_ddp_split_batches" else 1)
    trainer = pl.Trainer(
        accelerator=accelerator,
        devices=job.RANKS,
        strategy=strategy,
        max_steps=steps,
        callbacks=[callback],
        **job.QUIET,
    )
    trainer.fit(job.Classifier(hidden), job.loaders(batch, copies=steps // 10 + 1)[0])


@ray.remote(num_cpus=0)
class Arm:
    """Rank 0 of one strategy."""

    def __init__(self, accelerator, strategy):
        self.setting = accelerator, strategy

    def fit(self, *arguments):
        if self.setting[1] == STOCK:
            run_on_ranks(_fit, *self.setting, *arguments, devices=job.RANKS)
        else:
            _fit(*self.setting, *arguments)


def seconds_for_a_step(arms, hidden, chance, *, turns, steps_in_a_turn):
    """Of one fit: a row for each turn and a column for each arm. `chance` orders the arms in a turn."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(Listener(backlog=job.RANKS)) for _ in arms]
        steps = _WARM_UP + turns * steps_in_a_turn + 1
        fits = [
            arm.fit.remote(hidden, _TakesTurns(listener.address, steps_in_a_turn), steps)
            for arm, listener in zip(arms, listeners, strict=True)
        ]
        ranks = [[stack.enter_context(listener.accept()) for _ in range(job.RANKS)] for listener in listeners]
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


def _let_go(connections):
    for connection in connections:
        connection.send("go")


def _wait_for(connections):
    for connection in connections:
        if not wait([connection], _DEADLINE):
            raise TimeoutError(f"A rank took more than {_DEADLINE} s for its turn.")
        connection.recv()
