"""The Ray actor behind each rank other than 0. It imports torch only once its mask is set."""

import ctypes
import gc
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from lightning_tune_dp._ranks.process import environment, importing
from lightning_tune_dp._ranks.process.layout import Rank
from lightning_tune_dp._ranks.process.process_state import ProcessState

if TYPE_CHECKING:
    from lightning_tune_dp._ranks.follower import Invitation

_PR_SET_PDEATHSIG = 1


class FollowerActor:
    def __init__(self, rank: int, masks: environment.Variables, own_mask: str | None) -> None:
        self._rank = rank
        environment.write(masks if own_mask is None else {**masks, environment.MASK: own_mask})
        self._modules_frozen = 0
        if sys.platform == "linux":
            _end_forks_with_this_process()

    def __repr__(self) -> str:
        """Ray puts this in front of whatever the rank prints."""
        return f"rank {self._rank}"

    def masks(self) -> environment.Variables:
        return environment.read(environment.MASKS)

    def warm_up(self, rank: Rank, state: ProcessState, modules: list[str]) -> None:
        """Import what the first call will need, while rank 0 does the same. That call reports whatever fails here."""
        with state.adopted(same_machine=rank.node.remote_id is None), importing.quickly(), suppress(Exception):
            from lightning_tune_dp._ranks.process import devices

            devices.take_card(rank)  # first, in case a module uses CUDA as it is imported
            importing.ahead_of_need(["lightning_tune_dp._ranks.follower", *modules])
        self._modules_frozen = len(sys.modules)

    def take_part(self, invitation: "Invitation") -> None:
        import torch

        from lightning_tune_dp._ranks.follower import follow

        follow(invitation)
        self._collect_garbage()
        torch.cuda.empty_cache()

    def _collect_garbage(self) -> None:
        """A Trainer is full of cycles, so only this frees the model and the data.

        Walking the objects of torch's modules would take longer than a short trial, so those are set aside.
        """
        gc.collect()
        if len(sys.modules) > self._modules_frozen + 200:
            self._modules_frozen = len(sys.modules)
            gc.freeze()


def _end_forks_with_this_process() -> None:
    """Loader workers inherit gloo's sockets. Until they too are gone, nobody notices that their rank was killed."""
    prctl = ctypes.CDLL(None).prctl
    main_thread = threading.get_ident()

    def in_child() -> None:
        if threading.get_ident() == main_thread:  # the signal comes when the forking thread ends
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    os.register_at_fork(after_in_child=in_child)
