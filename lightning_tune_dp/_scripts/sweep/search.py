"""A sweep, from its folder to its summary."""

import importlib
import importlib.util
import math
import sys
from dataclasses import dataclass
from pathlib import Path

import optuna

from lightning_tune_dp._optuna.study_run import Limits, StudyRun
from lightning_tune_dp._ranks import local_ray
from lightning_tune_dp._scripts import remarks
from lightning_tune_dp._scripts.sweep import folder
from lightning_tune_dp._scripts.sweep.command import Command
from lightning_tune_dp._scripts.sweep.display import Display
from lightning_tune_dp._scripts.sweep.trials import FIRST_FEW, SweepTrials
from lightning_tune_dp._tune.request import Request

_IN_A_TRIAL = "lightning_tune_dp._scripts.running.attempt"
"""It imports torch, which the command itself can do without."""
_INTERRUPTED = 130


@dataclass(frozen=True)
class Sweep:
    command: Command
    metric: str
    mode: str
    folder: Path
    trials: int | None
    seconds: float | None
    prunes: bool
    seed: int | None

    def __call__(self, trial: optuna.Trial) -> float:
        own = folder.of_trial(self.folder, trial.number)
        score = importlib.import_module(_IN_A_TRIAL).Attempt(self.command, self.metric, trial, own).score()
        return math.nan if score is None else float(score)

    def run(self, request: Request) -> int:
        """Returns the command's exit status."""
        with remarks.quiet_optuna(), folder.opened(self.folder, self.command, self.metric, self.mode) as study:
            display = Display(study, self.command, self.metric, self.folder, self.trials)
            self._prepare(study)
            trials = SweepTrials(study, self.command, self.folder, self.seed, display.note_ended)
            left = None if self.trials is None else max(self.trials - display.done, 0)
            try:
                if left != 0:
                    remarks.start_over()
                    run = StudyRun(study, self, request, trials, [_IN_A_TRIAL])
                    local_ray.start()
                    with display.live(lambda: trials.open):
                        run.to_its_end(Limits(left, self.seconds, None))
            except KeyboardInterrupt:
                print("\nInterrupted. The same command goes on from here.", file=sys.stderr)
                return _INTERRUPTED
        if trials.has_given_up:
            print(f"The first {FIRST_FEW} trials have all failed, so no more were started.", file=sys.stderr)
        print(display.summary(), file=sys.stdout if display.ranking else sys.stderr)
        if display.ranking and self.command.space and importlib.util.find_spec("matplotlib"):
            from lightning_tune_dp._scripts.sweep import picture

            picture.save(display.ranking, self.command, self.metric, file := self.folder / "scores.png")
            print(f"The score against each value:\n  {file}")
        return 0 if display.ranking and not trials.has_given_up else 1

    def _prepare(self, study: optuna.Study) -> None:
        # A sweep that goes on must not draw its first values again.
        seed = None if self.seed is None else (self.seed + len(study.get_trials(deepcopy=False)) * 1_000_003) % 2**32
        study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        study.pruner = (
            optuna.pruners.MedianPruner(n_startup_trials=FIRST_FEW) if self.prunes else optuna.pruners.NopPruner()
        )
        if study.metric_names is None:
            study.set_metric_names([self.metric])
