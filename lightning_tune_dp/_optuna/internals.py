"""Every private name of Optuna that the package uses."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from typing import Any

import optuna
from optuna import progress_bar
from optuna.storages import _heartbeat

from lightning_tune_dp._upstream import Seam, replaced


def ask(study: optuna.Study, taken: list[int]) -> optuna.Trial:
    """As `study.optimize` does. If that fails halfway, `taken` has the id of the trial that it has left running."""

    def noting(take: Callable[..., int | None], *args: Any) -> int | None:
        if (trial_id := take(*args)) is not None:
            taken.append(trial_id)
        return trial_id

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        optuna.storages.fail_stale_trials(study)
    with (
        replaced(study._thread_local, "in_optimize_loop", True),  # or it warns that the trial will have no heartbeat
        Seam(study, "_pop_waiting_trial_id").wrapped(noting),
        Seam(study._storage, "create_new_trial").wrapped(noting),
    ):
        trial = study.ask()
    taken.remove(trial._trial_id)
    return trial


def fail_if_running(study: optuna.Study, taken: list[int], trials: list[optuna.Trial]) -> None:
    """Past the sampler, which may be what fails."""
    for trial_id in (*taken, *(trial._trial_id for trial in trials)):
        with suppress(Exception):  # it has ended, or the storage is still out of reach
            study._storage.set_trial_state_values(trial_id, optuna.trial.TrialState.FAIL)


def put_back_running_trials(study: optuna.Study) -> None:
    """`ask` hands each out again, with its number and the values that it has drawn."""
    for trial in study.get_trials(deepcopy=False, states=(optuna.trial.TrialState.RUNNING,)):
        study._storage.set_trial_state_values(trial._trial_id, optuna.trial.TrialState.WAITING)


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
    with ExitStack() as whole, ExitStack() as stack:

        def asked_already(_: object) -> optuna.Trial:
            stack.close()
            return trial

        if isinstance(study.sampler, optuna.samplers.GridSampler):
            whole.enter_context(Seam(study.sampler, "after_trial").wrapped(even_off_the_grid))
        stack.enter_context(Seam(study, "ask").wrapped(asked_already))
        study.optimize(lambda _: result(), n_trials=1, catch=tuple(catch), callbacks=list(callbacks))
    return study._stop_flag


def even_off_the_grid(after_trial: Callable[..., None], *args: Any) -> None:
    """Optuna 4.0 fails on an enqueued trial that ends while one point of the grid is left."""
    with suppress(KeyError):
        after_trial(*args)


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
