"""One job, in the process of its trial."""

import copy
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import cloudpickle
import optuna
from hydra.core.singleton import Singleton
from hydra.core.utils import JobStatus, run_job, setup_globals
from hydra.types import HydraContext, TaskFunction

from lightning_tune_dp._ranks.process import importing
from lightning_tune_dp._scripts.hydra import desk, terminal
from lightning_tune_dp._scripts.hydra.program import Program
from lightning_tune_dp._scripts.running import as_main, tidying
from lightning_tune_dp._scripts.running.libraries import Libraries
from lightning_tune_dp._scripts.running.own_code import OwnCode
from lightning_tune_dp._tune import trial


class Job:
    def __init__(self, context: HydraContext, task: TaskFunction) -> None:
        self.program = Program()
        self._task, self._singletons, self._callbacks = task, Singleton.get_state(), copy.copy(context.callbacks)
        self._callbacks.callbacks, self._loader = list(context.callbacks.callbacks), context.config_loader

    def __call__(self, of_the_study: optuna.Trial) -> float:
        number = of_the_study.number
        Singleton.set_state(copy.deepcopy(self._singletons))
        setup_globals()
        config, callbacks = desk.ask("config_of", number), copy.copy(self._callbacks)
        callbacks.callbacks = [_Shared(each, index, number) for index, each in enumerate(callbacks.callbacks)]
        with (
            tidying.process_put_back(),
            terminal.shown_by_the_caller(),
            as_main.signals_ignored(),
            self._on_its_devices(),
        ):
            context = HydraContext(self._loader, callbacks)
            result = run_job(self._judged_task, config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
        try:
            result.return_value  # noqa: B018 (it raises the job's error, which then travels with its traceback)
        except Exception:
            result.return_value = None
            raise
        finally:
            self._hand_in(number, result)
        return 0.0

    def _judged_task(self, config: Any) -> Any:
        """Hydra and its callbacks must not hear of a shortage for which the job starts again."""
        try:
            return self._task(config)
        except Exception as error:
            if (this := trial.current()) and this.tenant:
                this.tenant.judge(error)
            raise

    def _hand_in(self, number: int, result: Any) -> None:
        try:
            desk.ask("hand_in", number, result)
        except Exception as error:
            if result.status is JobStatus.COMPLETED:
                raise TypeError(f"Cannot send the job's return value to its sweeper: {error}") from error

    @contextmanager
    def _on_its_devices(self) -> Iterator[None]:
        """A job that never imports Lightning does not pay for it."""
        this, code = trial.current(), OwnCode(self.program.file)
        assert this is not None
        libraries = Libraries(code)
        with ExitStack() as stack:

            @cache
            def take_over() -> None:
                from lightning_tune_dp._scripts.running.trainers import Trainers

                stack.enter_context(Trainers(this, code, libraries).on_the_trials_devices())

            if this.reservation.devices > 1 or this.reservation.may_grow:
                stack.enter_context(libraries.watched())
            self.program.repeat()
            stack.callback(importing.stop_waiting)
            for package in ("lightning.pytorch", "pytorch_lightning"):
                importing.once_imported(package, take_over)
            yield


class _Shared:
    """Runs a callback in the job's process, on the attributes that it has in the caller's."""

    def __init__(self, callback: Any, index: int, job: int) -> None:
        self._callback, self._index, self._job = callback, index, job
        self._own: set[str] = set()
        """What `on_job_start` has set for this job's end, such as its folder."""
        self.on_job_start, self.on_job_end = partial(self._run, "on_job_start"), partial(self._run, "on_job_end")

    def _run(self, hook: str, **arguments: Any) -> None:
        attributes = vars(self._callback)
        try:
            while (shared := desk.ask("borrow", self._job, self._index)) is None:
                time.sleep(0.02)
            attributes |= {name: value for name, value in shared.items() if name not in self._own}
            before, pickles = dict(attributes), _pickles_of(attributes)
            try:
                getattr(self._callback, hook)(**arguments)
            finally:
                self._own = {name for name, value in attributes.items() if before.get(name, self) is not value}
                changed = [name for name, each in _pickles_of(attributes).items() if each != pickles.get(name)]
                desk.ask("give_back", self._index, {name: attributes[name] for name in changed})
        finally:
            desk.ask("leave", self._job)


def _pickles_of(attributes: dict[str, Any]) -> dict[str, bytes]:
    """What cannot be pickled, such as a file that `on_job_start` has opened, stays with the job."""
    pickles = {}
    for name, value in attributes.items():
        with suppress(Exception):
            pickles[name] = cloudpickle.dumps(value)
    return pickles
