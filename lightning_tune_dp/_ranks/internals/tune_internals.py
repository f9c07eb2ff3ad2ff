"""What Tune's controller gets wrong when a trial's process dies or starts again, mended on that of one search.

A trial cannot mend these itself: only the driver knows which results have arrived.
"""

import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ray import tune
from ray.exceptions import RayActorError
from ray.train._internal.session import _TrainingResult
from ray.tune.execution.tune_controller import TuneController

from lightning_tune_dp import _upstream


def calling_search() -> Any:
    """Call this while Tune asks for a trial's resources: a trainable gets no other turn in the driver."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((caller for caller in callers if isinstance(caller, TuneController)), None)


def mend(controller: Any) -> None:
    if "_actor_task_failed" in vars(controller._actor_manager):
        return
    # Tune stores the controller's own attributes, but neither of these two objects.
    actors, callbacks = controller._actor_manager, controller._callbacks
    _upstream.assign(actors, "_actor_task_failed", partial(on_failure, controller, actors._actor_task_failed))
    _upstream.assign(callbacks, "on_trial_start", partial(keep_results, set(), callbacks.on_trial_start))


def on_failure(controller: Any, handle: Callable[..., None], tracked_actor_task: Any, exception: Exception) -> None:
    actor = tracked_actor_task._tracked_actor
    trial = controller._actor_to_trial.get(actor)
    if trial is not None and isinstance(exception, RayActorError):
        if trial in controller._resetting_trials:
            # Tune would handle this death twice, for the actor and for the call, and the second time give the trial
            # up. It would also take the trial for one that still waits for this actor.
            controller._resetting_trials.remove(trial)
            tracked_actor_task._on_error = None
        elif trial.is_saving and (checkpoint := unfetched_checkpoint(trial)):
            # The scheduler's decision stands. If that is to go on, the next call fails, and is retried from here.
            controller._started_actors.discard(actor)  # so that no other trial gets it
            controller._on_saving_result(trial, _TrainingResult(checkpoint, dict(trial.last_result)))
            return
    handle(tracked_actor_task, exception)


def unfetched_checkpoint(trial: Any) -> tune.Checkpoint | None:
    """Tune fetches a result's checkpoint in a second call, though it was stored before the result was sent."""
    if not (name := trial.last_result.get("checkpoint_dir_name")):
        return None
    path = Path(trial.storage.trial_fs_path, name).as_posix()
    if trial.checkpoint is not None and trial.checkpoint.path == path:
        return None
    return tune.Checkpoint(path, trial.storage.storage_filesystem)


def keep_results(started: set[str], start: Callable[..., None], *, trial: Any, **info: Any) -> None:
    """When a trial starts again, Tune's logger overwrites its result.json with the older copy from the storage."""
    file = Path(trial.local_path, "result.json")
    results = file.read_bytes() if trial.trial_id in started and file.exists() else None
    started.add(trial.trial_id)
    start(trial=trial, **info)
    if results is not None:
        file.write_bytes(results)
