"""`with_devices`, as the trial's process sees it: what happens before and after the user's function."""

import io
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import psutil
from ray import cloudpickle

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks import pool
from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._ranks.process import environment, importing
from lightning_tune_dp._tune import capacity, forgotten, leases, trial
from lightning_tune_dp._tune.ledger import Need
from lightning_tune_dp._tune.request import Config, Request

_LIGHTNING = ("lightning.", "pytorch_lightning")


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
        file = io.BytesIO()
        pickler = _ModuleNoter(file)
        pickler.dump(self._function)
        level = 100 if log.disabled else log.getEffectiveLevel()
        packed = {"_pickled": file.getvalue(), "_modules": list(pickler.modules), "_log_level": level}
        return vars(self) | packed | {"_function": None, "search": uuid.uuid4().hex}

    @contextmanager
    def in_trial(self, config: Config) -> Iterator[Callable[..., Any]]:
        this = trial.current()
        if this is None:  # called directly, as when refitting the best config
            yield self._unpickled()
            return
        log.setLevel(self._log_level)
        forgotten.catch_up(this)
        is_cold = self._function is None
        self._take_devices(this, config)
        variables = environment.without_outer_job()
        if not this.holds_gpus:
            variables[environment.MASK] = ""
        with environment.changed(variables):
            layout = this.layout(gpu=this.holds_gpus)
            pool.peers_for(layout, preload=self._modules)
            function = self._unpickled()
            if layout.gpu_fraction < 1 and this.can_use_its_gpus():
                from lightning_tune_dp._ranks.call import take_card

                take_card(layout.seats[0])  # the cap must hold from the first tensor on
            began = time.time()
            try:
                with environment.changed(environment.read(environment.SET_BY_LIGHTNING)):
                    yield function
            except SystemExit:  # stopped by a scheduler
                self._comment_on(this, layout.world_size, config, began if is_cold else None)
                raise
            finally:
                _reset_torch()
            self._comment_on(this, layout.world_size, config, began if is_cold else None)

    def _unpickled(self) -> Callable[..., Any]:
        if self._function is None:
            with importing.quickly():
                self._function = pickle.loads(self._pickled)
        return self._function

    def _take_devices(self, this: trial.Trial, config: Config) -> None:
        request = this.request = self.request
        if not this.holds_gpus and (request.leases_cards or callable(request.devices)):
            plan = capacity.plan_for(request, config)
            if plan.leases_cards:
                this.leased_cards = leases.acquire(Need(plan.devices, request.gpu_fraction, request.gpu_memory_gb))
                this.started_at = time.time()

    def _comment_on(self, this: trial.Trial, ranks: int, config: Config, cold_until: float | None) -> None:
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
        if start_up > work and self._more_cold_starts_than_places(config):
            log.info(
                "Starting a trial took %.0f s and running it %.1f s. Pass `reuse_actors=True` to `tune.TuneConfig` to "
                "start the processes only once.",
                start_up,
                work,
            )

    def _more_cold_starts_than_places(self, config: Config) -> bool:
        """True for one trial of a search that does not reuse actors. A trial cannot see that setting itself."""
        try:
            plan = capacity.plan_for(self.request, config)
        except ValueError:
            return False
        for start in range(plan.trials_at_once + 1):
            if ray_internals.first_to_claim(f"{self.search}/{plan.devices}/cold start {start}"):
                return start == plan.trials_at_once and ray_internals.first_to_claim(f"{self.search}/told")
        return False


def _reset_torch() -> None:
    """The next trial in this process must inherit neither a seed nor cached memory."""
    if "torch" in sys.modules:
        from lightning_tune_dp._ranks.process import randomness

        randomness.forget_seeds()
        sys.modules["torch"].cuda.empty_cache()


class _ModuleNoter(cloudpickle.CloudPickler):
    """Notes the modules that unpickling will import."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: dict[str, None] = {}

    def reducer_override(self, obj: Any) -> Any:
        reduction = super().reducer_override(obj)
        if isinstance(obj, ModuleType):
            self.modules[obj.__name__] = None
        elif isinstance(obj, type | FunctionType) and reduction is NotImplemented:
            self.modules[obj.__module__] = None
        elif isinstance(obj, FunctionType):  # what it imports when it runs
            self.modules |= {name: None for name in obj.__code__.co_names if name.startswith(_LIGHTNING)}
        return reduction
