"""Which objectives keep a value from one trial to the next."""

import json
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from lightning_tune_dp._optuna.carrying_over import variable_of

best, runs, data, state, args = 1e9, 0, None, {"best": None}, SimpleNamespace(lr=0.1, name="run")


def keeps_the_best(trial, scale=1):
    global best
    if (score := scale * trial.number) < best:
        best = score


def counts(trial):
    global runs
    runs += 1


def keeps_it_in_a_dict(trial):
    state["best"] = max(trial.number, state["best"] or 0)


class Hooks:
    def on_validation_end(self):
        keeps_the_best(self)


def keeps_it_in_a_hook(trial):
    return Hooks()


class Objective:
    def __call__(self, trial):
        if self.best is None or self.best > trial.number:
            self.best, self.model = trial.number, Hooks


def sets_its_arguments(trial):
    args.lr, args.name = trial.number, "run"
    if args.lr > 1:
        args.lr = 1
    args.name += str(args.lr)


def loads_once(trial):
    global data
    if data is None:
        data = [1]


class Stopper:
    def check(self, score):
        if score < self.best:
            self.best = score


def has_a_best_of_its_own(trial):
    best, stopper = 1e9, Stopper()

    def after_an_epoch(score):
        nonlocal best
        best = min(best, score)
        stopper.check(score)

    return after_an_epoch


stopper = Stopper()


def resets_the_best(trial):
    global best
    best = 1e9
    return Hooks()


scores = []


def compares_with_earlier_scores(trial):
    scores.append(trial.number)
    return trial.number == min(scores)


def only_notes_its_score(trial):
    scores.append(trial.number)
    if "here" not in sys.path:
        sys.path.append("here")
    return scores[-1] + np.mean(np.append([], 1))


def saves_all_scores():
    return json.dumps(scores)


def has_a_helper_save_them(trial):
    scores.append(trial.number)
    saves_all_scores()


def clears_its_scores(trial):
    scores.clear()
    return compares_with_earlier_scores(trial)


@pytest.mark.parametrize(
    ("objective", "variable"),
    [
        (keeps_the_best, "best"),
        (partial(keeps_the_best, scale=2), "best"),
        (lambda trial: counts(trial), "runs"),
        (keeps_it_in_a_dict, "state['best']"),
        (keeps_it_in_a_hook, "best"),
        (Objective(), "self.best"),
        (lambda trial: stopper.check(trial), "self.best"),
        (compares_with_earlier_scores, "scores"),
        (has_a_helper_save_them, "scores"),
        (only_notes_its_score, None),
        (clears_its_scores, None),
        (resets_the_best, None),
        (sets_its_arguments, None),
        (loads_once, None),
        (has_a_best_of_its_own, None),
        (len, None),
    ],
)
def test_what_is_carried_over(objective, variable):
    assert variable_of(objective) == variable
