"""What happens before and after the user's function in a trial of Tune's."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import psutil

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._tune import capacity, lost_checkpoints, reservation, trial, tune_tenancy
from lightning_tune_dp._tune.request import Config, Request
from lightning_tune_dp._tune.trainable import Trainable

T = TypeVar("T")


@contextmanager
def running(trainable: Trainable, config: Config) -> Iterator[Callable[..., Any]]:
    if ray_internals.tune_session() is None:  # called directly, as when refitting the best config
        yield trainable.unpickled()
        return
    this, is_cold = _begin(trainable.request, config), trainable.is_cold
    trainable.adopt_log_level()
    lost_checkpoints.catch_up(this)
    with trainable.ready_for(this) as function, tune_tenancy.around(this):
        if "torch" in sys.modules:
            from lightning_tune_dp._tune import first_draws

            first_draws.note_or_repeat(this)
        began = time.time()

        def comment() -> None:
            trainable.comment_on(this)
            if is_cold:
                _comment_on_start_up(trainable, this, began)

        try:
            yield function
        except SystemExit as exit:
            if ray_internals.is_a_stop(exit):
                comment()
            raise
        comment()
        _warn_of_the_last_fold(this)


def ending_with(result: T) -> T:
    """What the function returns is the trial's last result."""
    if result is not None and (this := trial.current()) is not None:
        this.models_behind_the_score = 0
    return result


def _begin(request: Request, config: Config) -> trial.Trial:
    if trial.bundles() == [reservation.REFUSED]:
        plan = capacity.plan_for(request, request.devices_for(config))  # raises the reason
        raise ValueError(f"The cluster had no room for {plan.devices} devices when Tune made this trial.")
    this = trial.begin(request, leased=request.leases_cards and request.wants_gpus(capacity.live_nodes().values()))
    assert this is not None
    return this


def _warn_of_the_last_fold(this: trial.Trial) -> None:
    if this.models_behind_the_score > 1:
        log.warning(
            "Trial %s fitted %d models that report the same metrics, and its score is that of the last alone. For the "
            'mean over folds, end the function with `lightning_tune_dp.report({"val_loss": mean})`.',
            this.id,
            this.models_behind_the_score,
        )


def _comment_on_start_up(trainable: Trainable, this: trial.Trial, cold_until: float) -> None:
    # Ray starts some workers ahead of need, so a process may be much older than its trial.
    start_up = min(cold_until - psutil.Process().create_time(), cold_until - this.started_at + 3)
    work = time.time() - cold_until
    if (
        start_up > work
        and this.tenant is None
        and _more_cold_starts_than_slots(trainable, this.reservation.holdings[0].devices)
    ):
        log.info(
            "Starting a trial took %.0f s and running it %.1f s. Pass `reuse_actors=True` to `tune.TuneConfig` to "
            "start the processes only once.",
            start_up,
            work,
        )


def _more_cold_starts_than_slots(trainable: Trainable, devices: int) -> bool:
    """True for one trial of a search that does not reuse actors. A trial cannot see that setting itself."""
    try:
        plan = capacity.plan_for(trainable.request, devices)
    except ValueError:
        return False
    for start in range(plan.trials_at_once + 1):
        if ray_internals.first_to_claim(f"{trainable.search}/{plan.devices}/cold start {start}"):
            return start == plan.trials_at_once and ray_internals.first_to_claim(f"{trainable.search}/told")
    return False
