"""Lets another resource manager decide, for one search, where Tune's trials run and which of them start again."""

import math
from collections.abc import Callable
from typing import Any

from ray.tune.result import DONE, RESULT_DUPLICATE, SHOULD_CHECKPOINT, TRAINING_ITERATION

from lightning_tune_dp import _upstream


def manager_of(controller: Any) -> Any:
    return controller._actor_manager._resource_manager


class Seats:
    """Besides a resource manager's methods, `manager` has `keeps` and `request_after`."""

    def __init__(self, controller: Any, manager: Any) -> None:
        self._controller, self._manager, actors = controller, manager, controller._actor_manager
        self._heard: dict[str, int] = {}
        """For each trial that has had to start again: how many results Tune has of it."""
        self._dropped: dict[str, dict[str, Any]] = {}
        # Tune stores the controller's own attributes, but neither of these two objects.
        cache = controller._actor_cache
        self._fail, self._resolve = actors._actor_task_failed, actors._actor_task_resolved
        self._cache: Callable[..., bool] = cache.cache_object
        _upstream.assign(actors, "_resource_manager", manager)
        _upstream.assign(actors, "_actor_task_failed", self.on_failure)
        _upstream.assign(actors, "_actor_task_resolved", self.on_result)
        _upstream.assign(cache, "cache_object", self.keep_for_reuse)

    def held_by(self, actor: Any) -> Any:
        return self._controller._actor_manager._live_actors_to_ray_actors_resources[actor][1]

    def keep_for_reuse(self, request: Any, actor: Any) -> bool:
        return self._manager.keeps(self.held_by(actor)) and self._cache(request, actor)

    def on_failure(self, tracked_actor_task: Any, exception: Exception) -> None:
        """Like a pause, except that the scheduler does not hear of it. So it is no failure, and counts as none."""
        controller, actor = self._controller, tracked_actor_task._tracked_actor
        trial = controller._actor_to_trial.get(actor)
        is_running = trial is not None and trial.status == trial.RUNNING and not trial.is_saving
        if not (is_running and (request := self._manager.request_after(exception, self.held_by(actor)))):
            self._fail(tracked_actor_task, exception)
            return
        self._heard[trial.trial_id] = trial.run_metadata.last_result.get(TRAINING_ITERATION, 0)
        controller._schedule_trial_stop(trial, exception=exception)
        trial.update_resources(request)
        controller._set_trial_status(trial, trial.PENDING)

    def on_result(self, tracked_actor_task: Any, result: Any) -> None:
        """Those since the trial's last checkpoint would come twice. But its last one is always this attempt's."""
        trial = self._controller._actor_to_trial.get(tracked_actor_task._tracked_actor)
        if trial is not None and trial.trial_id in self._heard and isinstance(result, dict):
            heard, dropped = self._heard[trial.trial_id], self._dropped.pop(trial.trial_id, None)
            if result.get(TRAINING_ITERATION, math.inf) <= heard:
                self._dropped[trial.trial_id] = result
                self._controller._schedule_trial_train(trial)
                return
            del self._heard[trial.trial_id]
            is_news = dropped and (dropped[TRAINING_ITERATION] < heard or dropped.keys() - trial.last_result.keys())
            if RESULT_DUPLICATE in result and dropped and is_news:  # that is how a function's end arrives
                result = dropped | {TRAINING_ITERATION: heard + 1, DONE: True, SHOULD_CHECKPOINT: False}
        self._resolve(tracked_actor_task, result)
