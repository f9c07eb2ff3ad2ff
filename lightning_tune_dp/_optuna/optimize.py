"""`optimize`."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any, Literal

import optuna

from lightning_tune_dp._log import log
from lightning_tune_dp._optuna import carrying_over
from lightning_tune_dp._optuna.open_trials import OpenTrials
from lightning_tune_dp._optuna.records import Records
from lightning_tune_dp._optuna.study_run import Limits, StudyRun
from lightning_tune_dp._ranks import local_ray
from lightning_tune_dp._ranks.process import importing
from lightning_tune_dp._tune import trial
from lightning_tune_dp._tune.request import Request, check_count

_CARRIES_OVER = (
    "The objective keeps `%s` from one trial to the next, and each process would have its own. So `n_jobs` is taken to "
    "be 1. To run trials side by side, use `trial.number` in place of a count, and save each trial's model under its "
    "number in place of keeping the best."
)


def optimize(
    study: optuna.Study,
    objective: Callable[[optuna.Trial], float | Sequence[float]],
    devices: int | Literal["auto"] = 1,
    *,
    n_trials: int | None = None,
    timeout: float | None = None,
    n_jobs: int = -1,
    catch: Iterable[type[Exception]] | type[Exception] = (),
    callbacks: Iterable[Callable[[optuna.Study, optuna.trial.FrozenTrial], None]] | None = None,
    gc_after_trial: bool = False,
    show_progress_bar: bool = False,
    storage_path: str | os.PathLike[str] | None = None,
    **options: Any,
) -> None:
    """`study.optimize(objective)`, with trials side by side and `devices` devices for each.

    The study, its sampler, its pruner and the callbacks stay in the calling thread. The objective runs in other
    processes, on the Ray that is running or on a local one. A trial whose process dies fails, and the study goes on.

    Args:
        study: Any Optuna study.
        objective: The function of a trial that `study.optimize` would be given.
        devices: Devices on each of a trial's nodes, or "auto" for the search to choose, as in `with_devices`.
        n_trials: As in `study.optimize`.
        timeout: As in `study.optimize`: no trial starts later than this many seconds after the first one.
        n_jobs: The most trials to run at a time, or -1 for as many as fit.
        catch: As in `study.optimize`. After another error the running trials finish, and then it is raised.
        callbacks: As in `study.optimize`.
        gc_after_trial: As in `study.optimize`, in the trial's process.
        show_progress_bar: As in `study.optimize`.
        storage_path: A folder in which to note what ran where, for `lightning-tune-dp timeline`.
        options: Keyword arguments of `with_devices`, such as `max_devices`.

    Example::

        import optuna
        from lightning_tune_dp import optimize

        def objective(trial):  # a real one would fit a Trainer that has `strategy=TuneDDPStrategy()`
            return (trial.suggest_float("x", -5, 5) - 2) ** 2

        study = optuna.create_study()
        optimize(study, objective, devices=1, n_trials=4, n_jobs=2)  # two trials at a time, with a device each
        print(study.best_params)
    """
    if not isinstance(study, optuna.Study) or not callable(objective):
        raise TypeError(
            f"`optimize` takes a study and its objective, but got {study!r} and {objective!r}. Write "
            "`optimize(optuna.create_study(), objective, devices=2)`."
        )
    importing.refuse_to_start_others()
    if trial.current() is not None:
        raise RuntimeError("`optimize` was called inside a trial, whose devices it cannot share. Use `study.optimize`.")
    if callable(devices):
        check_count("devices", devices)
    if n_jobs != -1:
        check_count("n_jobs", n_jobs)
    for name, value, kind in (("n_trials", n_trials, Integral), ("timeout", timeout, Real)):
        if value is not None and not (isinstance(value, kind) and float(value) >= 0):
            raise ValueError(f"`{name}` must be None or a number, 0 or more, but got `{name}={value!r}`.")
    caught = tuple(catch) if isinstance(catch, Iterable) else (catch,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in caught):
        raise TypeError(f"`catch` takes exception classes, but got {catch!r}. Pass, for example, `catch=ValueError`.")
    known = list(inspect.signature(Request).parameters)[1:]
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"`optimize` has no argument `{unknown[0]}`. Its options are {', '.join(known)}.")
    request = Request(devices, **options)
    records = None if storage_path is None else Records.under(storage_path, study)
    if n_jobs != 1 and (variable := carrying_over.variable_of(objective)):
        log.warning(_CARRIES_OVER, variable)
        n_jobs = 1
    limits = Limits(n_trials, timeout, None if n_jobs == -1 else n_jobs)
    run = StudyRun(
        study,
        objective,
        request,
        OpenTrials(study, caught, list(callbacks or ()), records),
        collects_garbage=gc_after_trial,
    )
    local_ray.start()
    run.to_its_end(limits, shows_progress=show_progress_bar)
