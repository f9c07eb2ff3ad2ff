"""One call of `optimize`. A single thread does all that touches the study, so no storage or sampler sees a race."""

import itertools
import math
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import optuna
import ray

from lightning_tune_dp._log import count, log
from lightning_tune_dp._optuna import internals, sending
from lightning_tune_dp._optuna.messages import STOP, STORAGE, STUDY, Kind, Message, TrialName, ValueOrError, Vocabulary
from lightning_tune_dp._optuna.records import Records
from lightning_tune_dp._optuna.slot_actor import Setting
from lightning_tune_dp._optuna.slots import Slot
from lightning_tune_dp._ranks.failures import exceptions
from lightning_tune_dp._ranks.process.process_state import ProcessState
from lightning_tune_dp._tune import capacity
from lightning_tune_dp._tune.request import Request

_SECONDS_BETWEEN_MESSAGES = 60
_SECONDS_TO_START = 300
_MOST_FALSE_STARTS = 3


@dataclass(frozen=True)
class Limits:
    trials: int | None
    seconds: float | None
    at_once: int | None

    @property
    def tightest(self) -> tuple[str, int | None]:
        """The argument that most limits the trials at a time."""
        is_few = self.trials is not None and self.trials < (self.at_once or math.inf)
        return ("n_trials", self.trials) if is_few else ("n_jobs", self.at_once)


@dataclass
class _Running:
    trial: optuna.Trial
    fields: dict[str, Any]
    heartbeat: ExitStack = field(default_factory=ExitStack)


class StudyRun:
    def __init__(
        self,
        study: optuna.Study,
        objective: Callable[..., Any],
        request: Request,
        limits: Limits,
        catch: Sequence[type[Exception]],
        callbacks: Sequence[Callable[..., None]],
        records: Records | None,
    ) -> None:
        self._study, self._request, self._limits, self._records = study, request, limits, records
        self._catch, self._callbacks = (*catch, exceptions.ProcessDiedError), callbacks
        self._trainable, code = sending.pack(objective, study, request)
        self._vocabulary = Vocabulary(code, self._name_of, self._named)
        self._slots: list[Slot] = []
        self._running: dict[Slot, _Running] = {}
        self._trials: dict[int, optuna.Trial] = {}
        self._began = self._said_at = time.monotonic()
        self._line, self._slot_numbers = "", itertools.count()
        self._is_stopped = False
        self._false_starts = 0
        self._error: Exception | None = None

    def to_its_end(self, *, shows_progress: bool) -> None:
        self._stored, self._state, self._began = ray.put(self._trainable), ProcessState.capture(), time.monotonic()
        bar = ExitStack()
        try:
            self._fit_slots()
            limits = self._limits.trials, self._limits.seconds
            self._advance = bar.enter_context(internals.progress(shows_progress, *limits))
            while self._slots:
                waiting = {slot.next_message: slot for slot in self._slots}
                ray.wait(list(waiting), timeout=1)
                ready, _ = ray.wait(list(waiting), num_returns=len(waiting), timeout=0)
                for slot in (waiting[each] for each in ready if waiting[each] in self._slots):
                    self._hear(slot)
                if not ready:
                    self._fit_slots()
                    self._say_if_kept_waiting()
        except BaseException as error:
            self._abandon(error)
            raise
        finally:
            bar.close()
        if self._error is not None:
            raise self._error

    # Slots

    def _trials_to_start(self) -> float:
        most = self._limits.trials
        if self._is_stopped or self._error or self._is_out_of_time():
            return 0
        if internals.would_repeat_a_grid_point(self._study, [each.trial for each in self._running.values()]):
            return 0
        return math.inf if most is None else most - len(self._trials)

    def _is_out_of_time(self) -> bool:
        """The clock starts anew with the first trial, so that starting the processes does not use up the time."""
        if self._limits.seconds is None or (over := time.monotonic() - self._began - self._limits.seconds) < 0:
            return False
        is_starting = not self._trials and any(slot.has_its_devices for slot in self._slots)
        return not (is_starting and over < _SECONDS_TO_START)

    def _fit_slots(self) -> None:
        """No more devices are held than there are trials for. The cluster may have grown since the last time."""
        if not (to_start := self._trials_to_start()):
            wanted = 0
        else:
            plan = capacity.plan_for(self._request, self._request.devices_for({}))
            wanted = int(min(self._limits.at_once or max(plan.trials_at_once, 1), len(self._running) + to_start))
            if (line := plan.headline(*self._limits.tightest)) != self._line:
                (log.info if plan.trials_at_once else log.warning)(line)
                self._line = line
            while len(self._slots) < wanted:
                node, has_neighbours = ray.get_runtime_context().get_node_id(), self._limits.at_once != 1
                setting = Setting(plan, self._state, node, next(self._slot_numbers), has_neighbours)
                self._slots.append(Slot(self._stored, setting))
        idle = sorted((slot for slot in self._slots if slot not in self._running), key=lambda slot: slot.has_been_ready)
        for slot in idle[: max(len(self._slots) - wanted, 0)]:
            self._close(slot)

    def _close(self, slot: Slot) -> None:
        slot.close()
        self._slots.remove(slot)

    def _say_if_kept_waiting(self) -> None:
        if self._running:
            self._said_at = time.monotonic()
        elif time.monotonic() - self._said_at > _SECONDS_BETWEEN_MESSAGES:
            self._said_at = time.monotonic()
            if self._slots and not any(slot.has_its_devices for slot in self._slots):
                log.warning(
                    "Waiting for devices: others hold what a trial needs. `ray status` shows the cluster's use."
                )

    # Messages

    def _hear(self, slot: Slot) -> None:
        message, running = slot.read(), self._running.get(slot)
        if not isinstance(message, Message):
            self._lose(slot, message)
        elif message.kind is Kind.READY:
            self._start_trial(slot, message)
        else:
            if running is not None:
                running.fields |= message.fields
            if message.kind is Kind.QUESTION:
                slot.answer(self._vocabulary.result_of(partial(self._answer, message.body)))
                return
            self._take_result(slot, pickle.loads(message.body))
        self._fit_slots()

    def _start_trial(self, slot: Slot, message: Message) -> None:
        slot.has_been_ready, self._false_starts = True, 0
        if not self._trials_to_start():
            self._close(slot)
            return
        if not self._trials:
            self._began = time.monotonic()
        running = self._running[slot] = _Running(self._study.ask(), message.fields)
        running.fields |= dict.fromkeys(("ranks/started_at", "ranks/working_from"), time.time())
        self._trials[running.trial.number] = running.trial
        running.heartbeat.enter_context(internals.heartbeat(running.trial))
        slot.answer(TrialName(running.trial.number))

    def _answer(self, question: bytes) -> Any:
        function, *arguments = self._vocabulary.loads(question)
        if function == STOP:
            self._is_stopped = True
            return None
        return function(*arguments)

    def _take_result(self, slot: Slot, result: ValueOrError) -> None:
        if result.error is not None and (slot not in self._running or exceptions.spoils_cuda(result.error.summary)):
            self._close(slot)
        else:
            slot.answer(None)
        self._conclude(slot, partial(self._vocabulary.unwrap, result))

    def _lose(self, slot: Slot, cause: Exception) -> None:
        self._close(slot)
        self._false_starts += slot not in self._running
        if slot in self._running or self._false_starts >= _MOST_FALSE_STARTS:
            error = exceptions.ProcessDiedError.of("the trial")
            error.__cause__ = cause
            self._conclude(slot, partial(_raise, error))

    # The end of a trial

    def _conclude(self, slot: Slot, result: Callable[[], Any]) -> None:
        try:
            if slot not in self._running:
                result()  # the error that kept it from getting ready
            self._tell(slot, result)
            self._advance(time.monotonic() - self._began, self._study)
        except Exception as error:
            if self._error is None and self._running:
                log.warning(
                    "After this error no more trials start. It is raised once the %s now running have ended, which "
                    "Ctrl-C does at once.",
                    count(len(self._running), "trial"),
                )
            self._error = self._error or error

    def _tell(self, slot: Slot, result: Callable[[], Any]) -> None:
        running = self._running[slot]
        running.heartbeat.close()
        try:
            self._is_stopped |= internals.conclude(self._study, running.trial, result, self._catch, self._callbacks)
        finally:
            told = internals.as_stored(running.trial)
            if told.state.is_finished():
                del self._running[slot]
                if self._records is not None:
                    self._records.write(told, running.fields)

    def _abandon(self, error: BaseException) -> None:
        for slot in list(self._slots):
            self._close(slot)
        for slot in list(self._running):
            with suppress(KeyboardInterrupt, Exception):
                self._tell(slot, partial(_raise, KeyboardInterrupt(f"the study was ended by {error!r}")))

    # Optuna's objects in messages

    def _name_of(self, obj: Any) -> Any:
        if type(obj) is optuna.Trial and self._trials.get(obj.number) is obj:
            return TrialName(obj.number)
        return STUDY if obj is self._study else STORAGE if obj is internals.storage_of(self._study) else None

    def _named(self, name: Any) -> Any:
        if isinstance(name, TrialName):
            return self._trials[name.number]
        return self._study if name == STUDY else internals.storage_of(self._study)


def _raise(error: BaseException) -> None:
    raise error from error.__cause__
