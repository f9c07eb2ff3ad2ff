"""What cuDNN and NCCL do on a card that is full."""

import gc
import os
import threading
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch

from lightning_tune_dp import TuneDDPStrategy, run_on_ranks, with_devices
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport import group
from tests.models import QUIET, Regression, build, from_every_rank, loader
from tests.searches import assert_no_errors, search

NO_ENGINE = "GET was unable to find an engine to execute this computation"


class Convolving(Regression):
    """Eight samples fill the card. cuDNN gives up then, or always if it `is_faulty`."""

    is_faulty = False

    def training_step(self, batch, batch_idx):
        cap = torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1]
        _activations = torch.empty(int(cap * 0.12 * len(batch[0])), dtype=torch.uint8, device=self.device)
        if len(batch[0]) == 8 or self.is_faulty:
            raise RuntimeError(NO_ENGINE)
        return super().training_step(batch, batch_idx)


def cudnns_words_mean_memory_only_on_a_full_card():
    torch.cuda.set_per_process_memory_fraction(0.01)
    options = QUIET | {"strategy": TuneDDPStrategy(micro_batch_size="auto"), "max_epochs": 1}
    with mock.patch("lightning_tune_dp._lightning.step.shortage.tell") as tell:
        pl.Trainer(**options).fit(build(pl, Convolving), loader(8, 8))
    assert tell.call_args.args[1:] == ("training", 4)
    (faulty := build(pl, Convolving)).is_faulty = True
    for samples in (4, 8):
        gc.collect()
        with pytest.raises(RuntimeError, match=NO_ENGINE) as caught:
            pl.Trainer(**options).fit(faulty, loader(samples, samples))
        assert ("Out of memory on" in str(caught.value)) == (samples == 8)
        del caught


def nccl_connects_at_once_unless_the_user_objects():
    def setting():
        return from_every_rank(os.environ.get("NCCL_RUNTIME_CONNECT"))

    assert run_on_ranks(setting) == ["0"]
    with mock.patch.dict(os.environ, NCCL_RUNTIME_CONNECT="1"):
        assert run_on_ranks(setting) == ["1"]


def an_abort_that_hangs_does_not_hide_the_error():
    may_end = threading.Event()
    with (
        mock.patch.object(torch_internals, "abort_process_groups", side_effect=lambda: may_end.wait(60)),
        mock.patch.object(group, "_SECONDS_TO_LEAVE", 0),
        pytest.raises(ZeroDivisionError, match="not managed to end a call's process group"),
    ):
        run_on_ranks(lambda: 1 / 0)
    may_end.set()


def test_on_one_card(cluster):
    def train(config):
        cudnns_words_mean_memory_only_on_a_full_card()
        nccl_connects_at_once_unless_the_user_objects()
        an_abort_that_hangs_does_not_hide_the_error()

    assert_no_errors(search(with_devices(train, 1)))
