"""What a trial of a sweep tells the command. The names are also in its result.json, so they are fixed."""

import warnings

import optuna

EPOCH, LATEST = "sweep/epoch", "sweep/latest_score"
NUMBER, VALUES = "sweep/trial", "sweep/values"
CHECKPOINT, ERROR = "sweep/checkpoint", "sweep/error"


def report(trial: optuna.Trial, score: float, step: int) -> bool:
    """Runs in the caller. Returns whether the trial should be pruned."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*already reported")  # by the same trial, before it was interrupted
        trial.report(score, step)
    return trial.should_prune()
