"""A study whose trials only sleep. Each slot imports the objective's module, so this one has no Lightning in it."""

import time

import optuna


def study(optimizer, trials=40, seconds=3, **options):
    def objective(trial):
        time.sleep(seconds)
        return trial.suggest_float("x", 0, 1)

    start = time.perf_counter()
    optimizer(optuna.create_study(), objective, n_trials=trials, **options)
    return time.perf_counter() - start
