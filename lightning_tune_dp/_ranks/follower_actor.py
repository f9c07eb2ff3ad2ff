"""The Ray actor behind each rank other than 0. It imports torch only once its mask is set."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.process import environment, forks, importing
from lightning_tune_dp._ranks.process.layout import Rank
from lightning_tune_dp._ranks.process.process_state import ProcessState

if TYPE_CHECKING:
    from lightning_tune_dp._ranks.follower import Invitation

_SECONDS_UNTIL_A_CALL_SAYS = 1800.0


class FollowerActor:
    def __init__(self, rank: int, masks: environment.Variables, own_mask: str | None, trials_pid: int | None) -> None:
        self._rank = rank
        environment.write(masks if own_mask is None else {**masks, environment.MASK: own_mask})
        self._masks = environment.read(environment.MASKS)
        if sys.platform == "linux":
            forks.end_them_with_this_process()
        forks.let_sigterm_end_them()
        self._timeout = _SECONDS_UNTIL_A_CALL_SAYS
        if trials_pid is not None:
            threading.Thread(target=self._watch, args=(trials_pid,), name="watching rank 0", daemon=True).start()

    def _watch(self, pid: int) -> None:
        """The watchdog is a thread of rank 0's. If that process is stopped, only its end lets the search go on."""
        with suppress(psutil.Error):
            process, stopped_for = psutil.Process(pid), 0
            while stopped_for <= self._timeout:
                time.sleep(1)
                stopped_for = stopped_for + 1 if process.status() == psutil.STATUS_STOPPED else 0
            log.error("Rank 0 has been stopped for longer than the timeout of %g s, and is ended.", self._timeout)
            process.kill()

    def ask(self, question: Callable[[], object]) -> object:
        return question()

    def __repr__(self) -> str:
        """Ray puts this in front of whatever the rank prints."""
        return f"rank {self._rank}"

    def masks(self) -> environment.Variables:
        return self._masks

    def warm_up(self, rank: Rank, state: ProcessState, modules: list[str]) -> None:
        """Import what the first call will need, while rank 0 does the same. That call reports whatever fails here."""
        with (
            state.adopted(same_machine=rank.node.remote_id is None),
            importing.quickly(),
            importing.of_what_was_sent(),
            suppress(Exception),
        ):
            from lightning_tune_dp._ranks.process import devices

            devices.take_card(rank)  # first, in case a module uses CUDA as it is imported
            importing.ahead_of_need(["lightning_tune_dp._ranks.follower", *modules])

    def stand_by(self, state: ProcessState, libraries: list[str]) -> None:
        """Import without starting CUDA, which reads the mask only once."""
        without_cuda = environment.changed({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})
        with state.adopted(same_machine=True), without_cuda, importing.quickly():
            importing.ahead_of_need(["lightning_tune_dp._ranks.follower", *libraries])

    def take_over(self, rank: Rank, state: ProcessState, modules: list[str], first_ranks_card: str | None) -> None:
        """After `stand_by`, once it has a device. Fails if a library has started CUDA all the same."""
        if rank.device.mask is not None:
            from lightning_tune_dp._ranks.process import devices

            environment.write({environment.MASK: rank.device.mask})
            if devices.this_process(rank.index, devices.to_torch(rank.device)).uuid == first_ranks_card:
                raise RuntimeError("This process is bound to the card of rank 0.")
        self.warm_up(rank, state, modules)

    def take_part(self, invitation: "Invitation") -> None:
        import torch

        from lightning_tune_dp._ranks.follower import follow

        self._timeout = invitation.rendezvous.timeout.total_seconds()
        follow(invitation)
        importing.collect_garbage()  # a Trainer is full of cycles, so only this frees the model and the data
        torch.cuda.empty_cache()
