"""Ranks that fail on cards. The caller gets the cause, and the next call works."""

import time
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch

from tests.faults import kill_self
from tests.gpu.ranks import SIMULATED, on_cards, trainer_on_cards
from tests.models import Regression, build, loader
from tests.searches import run_python, write_script

pytestmark = pytest.mark.usefixtures("two_ranks")


def assert_the_next_call_works():
    (trainer := trainer_on_cards()).fit(build(pl), loader(8, 4))
    assert trainer.global_step == 4


class FailsInBackward(Regression):
    """After the step's meeting, so that the healthy rank waits on its card and not in the channel."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def backward(self, loss):
        if self.global_step == 2 and self.global_rank == 1:
            self.fault(self)
        loss.backward()
        self.net[0].weight.grad.sum().item()


def run_out_of_memory(module):
    torch.empty(torch.cuda.mem_get_info()[1] + 1, dtype=torch.uint8, device=module.device)


def sleep_for_ever(module):
    while True:
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("fault", "error", "text"),
    [
        (run_out_of_memory, torch.OutOfMemoryError, r"Out of memory on rank 1 \(node .*gpu\d.*a batch of 2 on each"),
        (lambda module: kill_self(), RuntimeError, r"The process of rank 1 .* died"),
        (sleep_for_ever, TimeoutError, r"(?s)timeout of 10 s for rank 1\. .*in sleep_for_ever"),
    ],
    ids=["runs out of memory", "is killed", "hangs"],
)
def test_a_rank(fault, error, text, record_property):
    assert_the_next_call_works()  # so that the time below is not that of starting a rank
    start = time.perf_counter()
    with pytest.raises(error, match=text):
        trainer_on_cards(on_cards(timeout=timedelta(seconds=10))).fit(build(pl, FailsInBackward, fault), loader(32, 4))
    record_property("call until the error", f"{time.perf_counter() - start:.1f} s")


def test_a_rank_that_fails_while_nccl_connects():
    class Model(Regression):
        def setup(self, stage):
            def refuse(*args, **kwargs):
                raise torch.distributed.DistBackendError("NCCL error: Error while creating shared memory segment")

            if self.global_rank == 1:
                torch.distributed.all_reduce = refuse

    with pytest.raises(torch.distributed.DistBackendError, match=r"(?s)shared memory segment.*Raised on rank 1"):
        trainer_on_cards().fit(build(pl, Model), loader(8, 4))
    assert_the_next_call_works()


@pytest.mark.skipif(SIMULATED, reason="simulated cards have no kernels")
def test_a_cuda_error_is_an_exception():
    script = """
        import time, lightning.pytorch as pl, torch
        from tests.gpu.ranks import trainer_on_cards
        from tests.models import Regression, build, loader

        class Model(Regression):
            def training_step(self, batch, batch_idx):
                return self.loss(batch) + batch[0][batch[2] * (batch_idx == 2)].sum()

        try:
            trainer_on_cards().fit(build(pl, Model), loader(32, 4))
        except RuntimeError as error:
            time.sleep(3)
            print("survived:", "CUDA error" in str(error), flush=True)
    """
    assert "survived: True" in run_python(write_script(script))
