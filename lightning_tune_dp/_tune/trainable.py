"""`with_devices`, as the trial's process sees it: what happens before and after the user's function."""

import gc
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks import pool
from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._ranks.process import environment, importing
from lightning_tune_dp._tune import capacity, early_imports, leases, lost_checkpoints, reservation, trial
from lightning_tune_dp._tune.ledger import Need
from lightning_tune_dp._tune.request import Config, Request


class Trainable:
    """The user's function, which stays pickled until the other ranks have been started.

    Unpickling it imports torch and Lightning. That takes seconds, and this way all ranks spend them side by side.
    """

    def __init__(self, function: Callable[..., Any], request: Request) -> None:
        self.request = request
        self.search = ""
        """Tune pickles the trainable once for each search, and then works with copies."""
        self._function: Callable[..., Any] | None = function
        self._pickled = b""
        self._modules: list[str] = []
        self._log_level = log.level

    def __getstate__(self) -> dict[str, Any]:
        if self._pickled:
            return vars(self) | {"_function": None}
        pickled, modules = early_imports.pickled_with_imports(self._function)
        level = 100 if log.disabled else log.getEffectiveLevel()
        packed = {"_pickled": pickled, "_modules": modules, "_log_level": level}
        return vars(self) | packed | {"_function": None, "search": uuid.uuid4().hex}

    @contextmanager
    def in_trial(self, config: Config) -> Iterator[Callable[..., Any]]:
        this = self._begin_trial(config)
        if this is None:  # called directly, as when refitting the best config
            yield self._unpickled()
            return
        log.setLevel(self._log_level)
        lost_checkpoints.catch_up(this)
        is_cold = self._function is None
        if this.reservation.holds_gpus and not is_cold:
            _free_the_last_trials_memory()
        if this.reservation.holds_gpus and self.request.leases_cards:
            leases.acquire(Need(this.reservation.devices, self.request.gpu_fraction, self.request.gpu_memory_gb))
            this.started_at = time.time()
        variables = environment.without_outer_job()
        if not this.reservation.holds_gpus:
            variables[environment.MASK] = ""
        with environment.changed(variables):
            layout = this.reservation.layout(gpu=this.reservation.holds_gpus)
            pool.followers_for(layout, preload=self._modules)
            function = self._unpickled()
            if layout.gpu_fraction < 1 and this.can_use_its_gpus():
                from lightning_tune_dp._ranks.process.devices import take_card

                take_card(layout.ranks[0])  # the cap must hold from the first tensor on
            began = time.time()
            try:
                with environment.changed(environment.read(environment.SET_BY_LIGHTNING)):
                    yield function
            except SystemExit:  # stopped by a scheduler
                self._comment_on(this, began if is_cold else None)
                raise
            finally:
                _reset_torch()
            self._comment_on(this, began if is_cold else None)

    def _unpickled(self) -> Callable[..., Any]:
        if self._function is None:
            with importing.quickly():
                self._function = pickle.loads(self._pickled)
                importing.ahead_of_need(self._modules)
        return self._function

    def _begin_trial(self, config: Config) -> trial.Trial | None:
        request = self.request
        if ray_internals.tune_session() is None:
            return None
        if trial.bundles() == [reservation.REFUSED]:
            plan = capacity.plan_for(request, request.devices_for(config))  # raises the reason
            raise ValueError(f"The cluster had no room for {plan.devices} devices when Tune made this trial.")
        return trial.begin(request, leased=request.leases_cards and request.wants_gpus(capacity.live_nodes().values()))

    def _comment_on(self, this: trial.Trial, cold_until: float | None) -> None:
        ranks = this.reservation.devices
        if ranks > 1 and not this.used_its_ranks:
            log.warning(
                "Trial %s reserved %d devices and ended without using them. Pass `strategy=TuneDDPStrategy()` to its "
                "Trainer, or call `run_on_ranks`.",
                this.id,
                ranks,
            )
        if cold_until is None:
            return
        # Ray starts some workers ahead of need, so a process may be much older than its trial.
        start_up = min(cold_until - psutil.Process().create_time(), cold_until - this.started_at + 3)
        work = time.time() - cold_until
        if start_up > work and self._more_cold_starts_than_slots(this.reservation.holdings[0].devices):
            log.info(
                "Starting a trial took %.0f s and running it %.1f s. Pass `reuse_actors=True` to `tune.TuneConfig` to "
                "start the processes only once.",
                start_up,
                work,
            )

    def _more_cold_starts_than_slots(self, devices: int) -> bool:
        """True for one trial of a search that does not reuse actors. A trial cannot see that setting itself."""
        try:
            plan = capacity.plan_for(self.request, devices)
        except ValueError:
            return False
        for start in range(plan.trials_at_once + 1):
            if ray_internals.first_to_claim(f"{self.search}/{plan.devices}/cold start {start}"):
                return start == plan.trials_at_once and ray_internals.first_to_claim(f"{self.search}/told")
        return False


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
