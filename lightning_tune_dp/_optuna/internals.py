"""Every private name of Optuna that the package uses."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any

import optuna
from optuna import progress_bar
from optuna.storages import _heartbeat

from lightning_tune_dp._upstream import Seam


def conclude(
    study: optuna.Study,
    trial: optuna.Trial,
    result: Callable[[], Any],
    catch: Sequence[type[Exception]],
    callbacks: Sequence[Callable[..., None]],
) -> bool:
    """Let `study.optimize` end a trial that has run elsewhere. Returns whether the study has been told to stop.

    So the checks of the value, the state, the log line, `catch` and the callbacks are Optuna's own.
    """
    with ExitStack() as stack:

        def asked_already(_: object) -> optuna.Trial:
            stack.close()
            return trial

        stack.enter_context(Seam(study, "ask").wrapped(asked_already))
        study.optimize(lambda _: result(), n_trials=1, catch=tuple(catch), callbacks=list(callbacks))
    return study._stop_flag


def heartbeat(trial: optuna.Trial) -> AbstractContextManager[None]:
    """By which a storage finds the trials of a caller that was killed, if it has been asked to."""
    return _heartbeat.get_heartbeat_thread(trial._trial_id, trial.storage)  # type: ignore[return-value]


@contextmanager
def progress(shown: bool, n_trials: int | None, timeout: float | None) -> Iterator[Callable[[float, Any], None]]:
    with closing(progress_bar._ProgressBar(shown, n_trials, timeout)) as bar:
        yield bar.update


def would_repeat_a_grid_point(study: optuna.Study, running: Collection[optuna.Trial]) -> bool:
    """Once every point has been started, `GridSampler` hands out those that are still running a second time."""
    if not running or not isinstance(study.sampler, optuna.samplers.GridSampler):
        return False
    if study.get_trials(deepcopy=False, states=(optuna.trial.TrialState.WAITING,)):
        return False
    taken = {trial.storage.get_trial_system_attrs(trial._trial_id).get("grid_id") for trial in running}
    return taken.issuperset(study.sampler._get_unvisited_grid_ids(study))


def storage_of(study: optuna.Study) -> optuna.storages.BaseStorage:
    return study._storage


def as_stored(trial: optuna.Trial) -> optuna.trial.FrozenTrial:
    return trial.storage.get_trial(trial._trial_id)
