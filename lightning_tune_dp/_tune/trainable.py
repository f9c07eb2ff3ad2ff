"""The user's function in a trial's process, and what happens around it under both Tune and `optimize`."""

import gc
import io
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks import pool
from lightning_tune_dp._ranks.process import environment, forks, importing
from lightning_tune_dp._tune import leases, trial
from lightning_tune_dp._tune.early_imports import ImportNoter
from lightning_tune_dp._tune.ledger import Need
from lightning_tune_dp._tune.packing import tenant
from lightning_tune_dp._tune.request import Request

SettleIn = Callable[[Any], None]


class Trainable:
    """The user's function, which stays pickled until the other ranks have been started.

    Unpickling it imports torch and Lightning. That takes seconds, and this way all ranks spend them side by side.
    """

    def __init__(
        self, function: Callable[..., Any], request: Request, pickler: type[ImportNoter] = ImportNoter
    ) -> None:
        self.request, self._pickler = request, pickler
        self.search = ""
        """Tune pickles the trainable once for each search, and then works with copies."""
        self._function: Callable[..., Any] | None = function
        self._pickled = b""
        self._modules: list[str] = []
        self._loaded: list[str] = []
        """Those of them that the caller has imported."""
        self._log_level = log.level

    def __getstate__(self) -> dict[str, Any]:
        if self._pickled:
            return vars(self) | {"_function": None}
        pickler = self._pickler(file := io.BytesIO())
        pickler.dump(self._function)
        level = 100 if log.disabled else log.getEffectiveLevel()
        packed = {"_pickled": file.getvalue(), "_modules": list(pickler.imports), "_log_level": level, "_pickler": None}
        packed["_loaded"] = [each for each in pickler.imports if each.partition(":")[0] in sys.modules]
        return vars(self) | packed | {"_function": None, "search": uuid.uuid4().hex}

    @property
    def is_cold(self) -> bool:
        return self._function is None

    def adopt_log_level(self) -> None:
        log.setLevel(self._log_level)

    @contextmanager
    def ready_for(self, this: trial.Trial, settle_in: SettleIn | None = None) -> Iterator[Callable[..., Any]]:
        """Wait for the trial's cards, and start its other ranks."""
        self.adopt_log_level()
        if this.reservation.holds_gpus and not self.is_cold:
            _free_the_last_trials_memory()
        if this.reservation.holds_gpus and self.request.leases_cards:
            leases.acquire(Need(this.reservation.devices, self.request.gpu_fraction, self.request.gpu_memory_gb))
            this.started_at = time.time()
        forks.let_sigterm_end_them()
        variables = environment.without_outer_job() | environment.read(environment.MASKS)
        if self.request.is_automatic:
            this.tenant = tenant.of_this_process()
            if (threads := int(this.reservation.holdings[0].cpus)) > 1:  # Ray counts only what the actor itself holds
                variables["OMP_NUM_THREADS"] = str(threads)
        if not this.reservation.holds_gpus:
            variables[environment.MASK] = ""
        with environment.changed(variables):
            this.masks = environment.read(environment.MASKS)
            layout = this.layout(gpu=this.reservation.holds_gpus)
            pool.followers_for(layout, preload=self._modules)
            if this.reservation.holds_gpus and self.is_cold:
                importing.once_imported("torch", partial(_bind_to_cards, this.masks))
            function = self.unpickled(settle_in)
            if layout.gpu_fraction < 1 and this.can_use_its_gpus():
                from lightning_tune_dp._ranks.process.devices import take_card

                take_card(layout.ranks[0])  # the cap must hold from the first tensor on
            try:
                with environment.changed(environment.read(environment.SET_BY_LIGHTNING)):
                    yield function
            finally:
                _reset_torch()

    def unpickled(self, settle_in: SettleIn | None = None) -> Callable[..., Any]:
        """`settle_in` makes the process like the caller's, before the imports that the caller has not made."""
        if self._function is None:
            with importing.quickly(), importing.of_what_was_sent():
                self._function = pickle.loads(self._pickled)
                if settle_in is not None:
                    importing.ahead_of_need(self._loaded)
                    settle_in(self._function)
                importing.ahead_of_need(self._modules)
        return self._function

    def comment_on(self, this: trial.Trial) -> None:
        if this.reservation.devices > 1 and not this.used_its_ranks:
            log.warning(
                "Trial %s reserved %d devices and ended without using them. Pass `strategy=TuneDDPStrategy()` to its "
                "Trainer, or call `run_on_ranks`.",
                this.id,
                this.reservation.devices,
            )


def _bind_to_cards(masks: environment.Variables) -> None:
    """CUDA reads its mask only once. So a module that sets one as it is imported can reach no other cards."""
    with environment.changed({**masks, "PYTORCH_NVML_BASED_CUDA_CHECK": None}):
        sys.modules["torch"].cuda.is_available()


def _free_the_last_trials_memory() -> None:
    """A Trainer is full of cycles, and Python's collector does not know that they hold memory on a card."""
    gc.collect()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


def _reset_torch() -> None:
    """The next trial in this process must inherit neither a seed nor cached memory."""
    if "torch" in sys.modules:
        from lightning_tune_dp._ranks.process import randomness

        randomness.forget_seeds()
        sys.modules["torch"].cuda.empty_cache()
