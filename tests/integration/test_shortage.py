"""Which errors count as a lack of memory, and whether the advice on them can be followed."""

import re

import lightning.pytorch as pl
import pytest
import torch

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy
from tests.integration.test_auto_pieces import Root, cramped, run_out
from tests.integration.test_pieces import Lazy
from tests.models import Regression, build, loader, trainer_for
from tests.one_device import needs_sharding

pytestmark = pytest.mark.usefixtures("cluster")
OF_NCCL = "NCCL error in: ProcessGroupNCCL.cpp, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"


def fit(mixin, size="auto", ranks=1, strategy=TuneDDPStrategy):
    trainer = trainer_for(pl, ranks, strategy=strategy(micro_batch_size=size), max_epochs=1, num_sanity_val_steps=0)
    trainer.fit(build(pl, mixin), loader(16, 16), loader(4, 4))


def raising_once(error):
    """On more samples than a rehearsal's parts have, so that another try would get through."""
    tries = []

    class Raising(Regression):
        def training_step(self, batch, batch_idx):
            if len(batch[0]) == 16 and not tries:
                tries.append(batch_idx)
                raise error
            return super().training_step(batch, batch_idx)

    return Raising


@pytest.mark.parametrize("kind", [torch.distributed.DistBackendError, RuntimeError])
def test_no_step_is_run_again_after_nccl_has_run_out(kind):
    with pytest.raises(kind, match=r"(?s)Out of memory on rank 0.*NCCL itself ran out") as caught:
        fit(raising_once(kind(OF_NCCL)))
    assert "micro_batch_size" not in str(caught.value)


def test_cudnns_failed_allocation_leads_to_smaller_pieces(caplog):
    fit(raising_once(RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")))
    assert "in pieces of 8" in caplog.text


def test_lazy_layers_are_named_if_their_first_call_does_not_fit():
    class Model(Lazy):
        def forward(self, x):
            return run_out() if len(x) > 8 else super().forward(x)

    with pytest.raises(torch.OutOfMemoryError, match="needs its whole batch, since its lazy layers get their shapes"):
        fit(Model)


def test_the_cause_that_keeps_training_whole_is_not_blamed_in_validation():
    class Greedy(Root):
        validation_step = run_out

    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)in validation.*Pass a smaller"):
        fit(Greedy, 4)


@pytest.mark.parametrize("size", [None, "auto"])
@pytest.mark.parametrize("hook", ["on_train_start", "on_validation_epoch_end"])
def test_pieces_are_not_advised_outside_the_steps(hook, size):
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)outside the steps.*TuneFSDPStrategy") as caught:
        fit(type("Greedy", (Root,), {hook: run_out}), size)
    assert "micro_batch_size" not in str(caught.value)


@needs_sharding
@pytest.mark.parametrize(("size", "advice"), [(4, "Pass `micro_batch_size=3`"), (3, "No `micro_batch_size` changes")])
def test_a_sharded_rehearsal_advises_no_size_that_was_given(size, advice):
    with pytest.raises(torch.OutOfMemoryError, match=re.escape(f"takes 7 samples at once. {advice}")):
        fit(cramped(Regression, "forward", 4), size, 2, TuneFSDPStrategy)
