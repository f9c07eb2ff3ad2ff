"""The folder of a sweep: its study, and whether a command may go on with that."""

import fcntl
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import optuna
from optuna.study import StudyDirection
from optuna.trial import TrialState

from lightning_tune_dp._optuna import internals
from lightning_tune_dp._scripts.sweep import checkpoint_files
from lightning_tune_dp._scripts.sweep.command import Command
from lightning_tune_dp._tune.trial import KEY, check_format

STUDY, DATABASE, OUTPUT = "sweep", "study.db", "output.log"
OWN_FILES = (OUTPUT, "result.json", checkpoint_files.LIST)
SCORED = (TrialState.COMPLETE, TrialState.PRUNED)
_FORMAT = 1
_DIFFERENCES = {
    "script": "another script, or one that has changed since",
    "arguments": "other arguments or another search space",
    "metric": "another --metric",
    "mode": "another --mode",
}


def of_trial(folder: Path, number: int) -> Path:
    return folder / f"trial_{number}"


@contextmanager
def opened(folder: Path, command: Command, metric: str, mode: str) -> Iterator[optuna.Study]:
    """The trials that were interrupted wait in it to be run again."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / f"{DATABASE}.lock").open("w")
    except OSError as error:
        raise ValueError(f"Cannot write to --out {str(folder)!r}: {error.strerror}. Give another folder.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another sweep is running in {str(folder)!r}. Give this one another --out.") from None
        own = {"script": command.script.digest, "arguments": command.outline, "metric": metric, "mode": mode}
        yield _study_in(folder, own)


def _study_in(folder: Path, own: dict[str, Any]) -> optuna.Study:
    storage = optuna.storages.RDBStorage(f"sqlite:///{quote(str(folder / DATABASE))}")
    if STUDY in optuna.get_all_study_names(storage):
        study = optuna.load_study(study_name=STUDY, storage=storage)
        for trial in study.get_trials(deepcopy=False, states=(TrialState.RUNNING,)):
            checkpoint_files.collect(of_trial(folder, trial.number))
        if _can_go_on(study, own, folder):
            internals.put_back_running_trials(study)
            return study
        for trial in study.get_trials(deepcopy=False):
            shutil.rmtree(of_trial(folder, trial.number), ignore_errors=True)
        optuna.delete_study(study_name=STUDY, storage=storage)
    if taken := [path.name for path in folder.iterdir() if re.fullmatch(r"trial_\d+", path.name)]:
        raise ValueError(f"{str(folder)!r} has a {min(taken)} that belongs to no sweep. Give another --out.")
    direction = StudyDirection.MINIMIZE if own["mode"] == "min" else StudyDirection.MAXIMIZE
    study = optuna.create_study(study_name=STUDY, storage=storage, direction=direction)
    study.set_user_attr(KEY, own | {"format": _FORMAT})
    return study


def _can_go_on(study: optuna.Study, own: dict[str, Any], folder: Path) -> bool:
    """A sweep in which no trial has got a score starts over, since what was wrong has presumably been mended."""
    stored, states = study.user_attrs.get(KEY), {trial.state for trial in study.get_trials(deepcopy=False)}
    if stored is None:
        if states:
            raise ValueError(f"The study in {str(folder)!r} was not made by `sweep`. Give another --out.")
        return False
    check_format(stored["format"], _FORMAT, f"The sweep in {str(folder)!r}")
    difference = next((text for name, text in _DIFFERENCES.items() if stored[name] != own[name]), None)
    if not states.intersection(SCORED):
        return difference is None and (TrialState.FAIL not in states or TrialState.RUNNING in states)
    if difference is not None:
        raise ValueError(
            f"{str(folder)!r} holds a sweep with {difference}, and their scores could not be compared. Give this one "
            "another --out."
        )
    return True
