"""One run of the script for one trial of a sweep, and what follows from how it has ended.

A warm process and a folder for each trial are guesses about the script. Where one may have made it fail, the trial runs
again without that guess, and if it then succeeds, so do all later trials.
"""

import logging
import multiprocessing
import shutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import optuna

from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._log import log
from lightning_tune_dp._optuna import stand_ins
from lightning_tune_dp._optuna.clashes import Clash
from lightning_tune_dp._optuna.messages import RunAgain
from lightning_tune_dp._ranks.failures import exceptions
from lightning_tune_dp._ranks.internals import hydra_internals
from lightning_tune_dp._ranks.process import importing
from lightning_tune_dp._scripts import remarks
from lightning_tune_dp._scripts.running import as_main, output, tidying
from lightning_tune_dp._scripts.running.libraries import Libraries
from lightning_tune_dp._scripts.running.own_code import OwnCode
from lightning_tune_dp._scripts.running.places import Places
from lightning_tune_dp._scripts.running.scoring import Scoring
from lightning_tune_dp._scripts.running.trainers import Trainers
from lightning_tune_dp._scripts.sweep import fields
from lightning_tune_dp._scripts.sweep.command import Command
from lightning_tune_dp._scripts.sweep.folder import OUTPUT
from lightning_tune_dp._tune import trial
from lightning_tune_dp._tune.packing.tenant import Leaving
from lightning_tune_dp._upstream import set_for_a_while

_NEW_PROCESSES = "Each trial gets a new process, which is slower to start"
_IN_PLACE = "Logs stay where the script puts them, and checkpoints move to a trial's folder once it has ended"
_FAILED_EARLY = "It has failed before it trained"
"""A neighbour may have been half way through preparing the data, so a second try shows nothing about the logs."""
_runs_in_this_process = 0


class Attempt:
    def __init__(self, command: Command, metric: str, of_the_study: optuna.Trial, folder: Path) -> None:
        this = trial.current()
        assert this is not None
        self._this, self._script, self._folder = this, command.script, folder
        self._arguments = command.arguments_for(values := of_the_study.params)
        this.progress |= {fields.NUMBER: this.id, fields.VALUES: command.describe(values)}
        self._lessons: set[str] = stand_ins.in_the_caller(remarks.lessons)
        self._code = OwnCode(command.script.file)
        self._libraries = Libraries(self._code)
        self._places = Places(folder, stays_in_place=self._holds(_IN_PLACE))
        self._scoring = Scoring(metric, this, of_the_study)

    def score(self) -> float | None:
        """None for a trial that has failed. Its progress then has the error."""
        global _runs_in_this_process
        is_warm, _runs_in_this_process = _runs_in_this_process > 0, _runs_in_this_process + 1
        shutil.rmtree(self._folder, ignore_errors=True)  # of an attempt that was interrupted
        self._folder.mkdir(parents=True, exist_ok=True)
        with output.written_to(self._folder / OUTPUT):
            children = set(multiprocessing.active_children())
            error = self._run()
            if set(multiprocessing.active_children()) - children:  # as joblib's, which have imported its modules
                self._learn(_NEW_PROCESSES, "the script leaves a process running")
        if self._this.tenant is not None:
            self._this.tenant.judge(error)
        if self._libraries.is_stale:
            self._learn(_NEW_PROCESSES, "the script sets other environment variables before it imports a library")
            raise RunAgain
        if self._places.missed:
            self._learn(_IN_PLACE, "the script looks for them there")
            raise RunAgain
        self._this.progress[fields.CHECKPOINT] = self._places.best_checkpoint
        if self._scoring.is_pruned:  # even if the script has caught that
            raise optuna.TrialPruned
        if error is not None:
            self._doubt(error, is_warm=is_warm)
            self._this.progress[fields.ERROR] = _summary_of(error)
            if isinstance(cause := _cause_of(error), FileExistsError | FileNotFoundError):
                raise OSError(cause.errno, cause.strerror, cause.filename)  # a neighbour may have caused it
            return None
        remedy = next(filter(self._is_trying, (_IN_PLACE, _NEW_PROCESSES)), None)
        if remedy and not (remedy == _IN_PLACE and self._is_trying(_FAILED_EARLY)):
            self._learn(remedy, "a trial has failed without that and succeeded with it")
        if self._scoring.score is None:
            self._this.progress[fields.ERROR] = self._scoring.why_there_is_none()
        return self._scoring.score

    def _run(self) -> BaseException | None:
        this = self._this
        trainers = Trainers(this, self._code, self._libraries)
        this.say, this.around_a_call = log.info, self._around_a_call
        this.ends_its_process = _NEW_PROCESSES in self._lessons
        with ExitStack() as stack:
            stack.enter_context(tidying.afterwards(self._code))
            stack.enter_context(trainers.on_the_trials_devices(self._places.lead_away))
            stack.enter_context(self._hydra_in_the_folder())
            stack.enter_context(self._places.watched())
            stack.enter_context(self._libraries.watched())
            stack.callback(self._look_for_leftovers)
            try:
                as_main.run(self._script, self._arguments, self._code)
            except (Clash, Leaving):
                raise
            except BaseException as error:
                this.ends_its_process |= exceptions.spoils_cuda(_summary_of(error))
                if not self._scoring.is_pruned:
                    _print_as_python_would(error, self._script.file)
                traceback.clear_frames(error.__traceback__)
                return error
        return None

    @contextmanager
    def _around_a_call(self, trainer: Trainer) -> Iterator[None]:
        with self._places.around_a_call(trainer), self._scoring.following(trainer):
            yield

    @contextmanager
    def _hydra_in_the_folder(self) -> Iterator[None]:
        """Hydra names its folder after the second, which trials that start together would share."""
        with ExitStack() as stack:
            override = hydra_internals.override("hydra.run.dir", str(self._folder))
            stack.callback(importing.stop_waiting)
            importing.once_imported(
                "hydra", lambda: stack.enter_context(set_for_a_while(*hydra_internals.run_with(override)))
            )
            yield

    def _look_for_leftovers(self) -> None:
        compiled = [name for name, file in self._code.new_modules().items() if not file.endswith((".py", ".pyc"))]
        if change := self._libraries.change():
            self._learn(_NEW_PROCESSES, f"the script changes `{change}` in a library")
        elif as_main.threads_in(self._code):
            self._learn(_NEW_PROCESSES, "the script leaves a thread running")
        elif compiled:
            self._learn(_NEW_PROCESSES, f"`{compiled[0]}` is compiled and cannot be imported anew")

    # Guesses

    def _doubt(self, error: BaseException, *, is_warm: bool) -> None:
        """An error that has come without any guess is the script's own, in later trials too."""
        cause = _cause_of(error)
        last = traceback.extract_tb(cause.__traceback__)[-1]
        if (lesson := f"{type(cause).__name__} at {last.filename}:{last.lineno}") in self._lessons:
            return
        if is_warm or self._places.has_led_away:
            self._this.ends_its_process = True
            if fields.EPOCH not in self._this.progress:
                stand_ins.in_the_caller(remarks.learn, self._for_this_trial(_FAILED_EARLY))
            stand_ins.in_the_caller(remarks.learn, self._for_this_trial(_NEW_PROCESSES if is_warm else _IN_PLACE))
            raise RunAgain
        stand_ins.in_the_caller(remarks.learn, lesson)

    def _learn(self, remedy: str, reason: str) -> None:
        self._this.ends_its_process |= remedy == _NEW_PROCESSES
        if remedy not in self._lessons:
            stand_ins.in_the_caller(remarks.learn, remedy)
            output.say_once(f"{remedy}, since {reason}.", logging.INFO)

    def _holds(self, remedy: str) -> bool:
        return remedy in self._lessons or self._is_trying(remedy)

    def _is_trying(self, remedy: str) -> bool:
        return self._for_this_trial(remedy) in self._lessons

    def _for_this_trial(self, remedy: str) -> str:
        return f"{self._this.id}: {remedy}"


def _cause_of(error: BaseException) -> BaseException:
    """Hydra and argparse print an error, and exit."""
    return error.__context__ or error if isinstance(error, SystemExit) else error


def _summary_of(error: BaseException) -> str:
    if isinstance(cause := _cause_of(error), SystemExit):
        return f"The script has exited with {cause.code!r}."
    return f"{type(cause).__name__}: {cause}"


def _print_as_python_would(error: BaseException, file: str) -> None:
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
        return
    start = error.__traceback__
    while start is not None and start.tb_frame.f_code.co_filename != file:
        start = start.tb_next
    traceback.print_exception(type(error), error, start)
