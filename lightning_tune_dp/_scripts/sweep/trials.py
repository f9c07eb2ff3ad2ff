"""Which values each trial of a sweep gets, and when the sweep gives up."""

import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from lightning_tune_dp._optuna import internals
from lightning_tune_dp._optuna.open_trials import OpenTrial, OpenTrials, Result
from lightning_tune_dp._optuna.records import Records
from lightning_tune_dp._ranks.failures.exceptions import ProcessDiedError
from lightning_tune_dp._scripts.sweep import checkpoint_files, fields
from lightning_tune_dp._scripts.sweep.command import Command
from lightning_tune_dp._scripts.sweep.folder import SCORED, of_trial

FIRST_FEW = 3
NOT_A_NUMBER = "Its score is not a number."


def combinations_of(command: Command) -> int | None:
    """If all its ranges are choices."""
    return math.prod(len(each.texts) for each in command.space.values()) or None


class SweepTrials(OpenTrials):
    def __init__(
        self, study: optuna.Study, command: Command, folder: Path, seed: int | None, ended: Callable[..., None]
    ) -> None:
        """`ended` is given each trial that has."""
        super().__init__(study, (Exception,), (), Records(folder, study))
        self.has_given_up, self._folder = False, folder
        self._command, self._ended, self._random = command, ended, random.Random(seed)
        earlier = study.get_trials(deepcopy=False)
        self._has_a_score = any(each.state in SCORED for each in earlier)
        self._failures = 0
        self._taken = {self._key(each.params) for each in earlier}
        self._waiting = sum(each.state is TrialState.WAITING for each in earlier)

    def ask(self) -> OpenTrial:
        """All values are drawn here, in the order of the trials, so that a seed gives the same ones again."""
        if self._waiting:
            self._waiting -= 1
        elif len(self._taken) < (combinations_of(self._command) or 0):
            self._study.enqueue_trial(self._untried_combination())
        opened = super().ask()
        for name, each in self._command.space.items():
            _draw(opened.trial, name, each.distribution)
        self._taken.add(self._key(opened.trial.params))
        return opened

    def _key(self, values: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(map(values.get, self._command.space))

    def _untried_combination(self) -> dict[str, Any]:
        choices = {name: getattr(each.distribution, "choices", ()) for name, each in self._command.space.items()}
        while self._key(values := {name: self._random.choice(each) for name, each in choices.items()}) in self._taken:
            pass
        return values

    def tidy_up(self) -> None:
        """A trial that was stopped for a clash could not move its checkpoints."""
        for opened in self.open:
            checkpoint_files.collect(of_trial(self._folder, opened.trial.number))

    def tell(self, opened: OpenTrial, result: Result) -> bool:
        trial, error = opened.trial, opened.fields.get(fields.ERROR, "")
        try:
            score = result()
            error = error or (NOT_A_NUMBER if math.isnan(score) else "")
        except optuna.TrialPruned:
            pass
        except ProcessDiedError as death:
            error = str(death)
            checkpoint_files.collect(of_trial(self._folder, trial.number))
        except Exception as other:
            error = error or str(other.__cause__ or other).strip()  # the cause has its traceback
        attributes = {"checkpoint": opened.fields.get(fields.CHECKPOINT), "error": error}
        for name, value in attributes.items():
            if value:
                trial.set_user_attr(name, value)
        super().tell(opened, result)
        told: FrozenTrial = internals.as_stored(trial)
        self._ended(told)
        self._has_a_score |= told.state in SCORED
        self._failures += bool(error) and error != NOT_A_NUMBER
        self.has_given_up |= not self._has_a_score and self._failures >= FIRST_FEW
        return self.has_given_up

    def close(self, cause: BaseException | None) -> None:
        """The open trials stay as a kill would leave them, and the same command runs them again."""
        for opened in self.open:
            opened.heartbeat.close()


def _draw(trial: optuna.Trial, name: str, distribution: object) -> None:
    if isinstance(distribution, CategoricalDistribution):
        trial.suggest_categorical(name, distribution.choices)
    elif isinstance(distribution, IntDistribution):
        trial.suggest_int(name, distribution.low, distribution.high)
    elif isinstance(distribution, FloatDistribution):
        trial.suggest_float(name, distribution.low, distribution.high, log=distribution.log)
