"""One call of `optimize`. A single thread does all that touches the study, so no storage or sampler sees a race."""

import itertools
import math
import pickle
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import optuna
import ray

from lightning_tune_dp._log import count, log
from lightning_tune_dp._optuna import internals, sending
from lightning_tune_dp._optuna.clashes import Attempt, Clash, Clashes
from lightning_tune_dp._optuna.messages import FILE, STOP, Kind, Message, RunAgain, TrialName, ValueOrError, Vocabulary
from lightning_tune_dp._optuna.open_trials import OpenTrial, OpenTrials, Result, raising
from lightning_tune_dp._optuna.slot_actor import Setting
from lightning_tune_dp._optuna.slots import OwnDevices, SharedDevices, Slot, Slots
from lightning_tune_dp._ranks.failures import exceptions
from lightning_tune_dp._ranks.process.process_state import ProcessState
from lightning_tune_dp._tune import capacity
from lightning_tune_dp._tune.packing.tenant import NeedsRoomError
from lightning_tune_dp._tune.packing.usher import SECONDS_BETWEEN_REVIEWS
from lightning_tune_dp._tune.plan import Plan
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


class _Running(NamedTuple):
    opened: OpenTrial
    attempt: Attempt


class StudyRun:
    def __init__(
        self,
        study: optuna.Study,
        objective: Callable[..., Any],
        request: Request,
        trials: OpenTrials,
        imports: Sequence[str] = (),
        *,
        collects_garbage: bool = False,
    ) -> None:
        self._study, self._request, self._trials, self._collects_garbage = study, request, trials, collects_garbage
        self._seconds_between_fittings = SECONDS_BETWEEN_REVIEWS if request.is_automatic else 1.0
        self._trainable, code = sending.pack(objective, study, request, imports)
        self._vocabulary = Vocabulary(code, trials.name_of, trials.named)
        self._slots = Slots(self._new_slot)
        self._running: dict[Slot, _Running] = {}
        self._clashes = Clashes()
        self._to_run_again: list[OpenTrial] = []
        self._to_run_alone: list[OpenTrial] = []
        """Again too, on a device that they do not share."""
        self._limits = Limits(None, None, None)
        self._plan: Plan | None = None
        self._began = self._said_at = self._fitted_at = time.monotonic()
        self._line, self._slot_numbers, self._called_at = "", itertools.count(), time.time()
        self._is_stopped = False
        self._false_starts = 0
        self._error: BaseException | None = None

    def to_its_end(self, limits: Limits, *, shows_progress: bool = False, keeps_slots: bool = False) -> None:
        """With `keeps_slots` it can be called again with a higher number of trials, and `let_go` must follow."""
        slots, self._limits, self._slots.keeps_them = self._slots, limits, keeps_slots
        self._stored, self._state, self._began = ray.put(self._trainable), ProcessState.capture(), time.monotonic()
        bar = ExitStack()
        try:
            self._fit_slots()
            self._advance = bar.enter_context(internals.progress(shows_progress, limits.trials, limits.seconds))
            while slots.in_use or slots.are_awaited:
                for slot in slots.with_a_message(self._seconds_between_fittings):
                    self._hear(slot)
                if time.monotonic() - self._fitted_at >= self._seconds_between_fittings:
                    self._fit_slots()
                    self._say_if_kept_waiting()
        except BaseException as error:
            self._error = error
        slots.end_call()
        self._trials.close(self._error)
        bar.close()
        if self._error is not None:
            self.let_go()
            raise self._error

    def let_go(self) -> None:
        self._slots.let_go()

    # Slots

    def _trials_to_start(self) -> float:
        again, most = len(self._to_run_again), self._limits.trials
        if self._is_stopped or self._error or self._is_out_of_time():
            return again
        if internals.would_repeat_a_grid_point(self._study, [each.trial for each in self._trials.open]):
            return again
        return math.inf if most is None else again + most - len(self._trials.asked)

    def _is_out_of_time(self) -> bool:
        """The clock starts anew with the first trial, so that starting the processes does not use up the time."""
        if self._limits.seconds is None or (over := time.monotonic() - self._began - self._limits.seconds) < 0:
            return False
        is_starting = not self._trials.asked and self._slots.have_devices
        return not (is_starting and over < _SECONDS_TO_START)

    @property
    def _at_once(self) -> int | None:
        has_clashed = any(each.leftovers is not None for each in self._to_run_again)
        return 1 if self._clashes.go_one_at_a_time or has_clashed else self._limits.at_once

    def _fit_slots(self) -> None:
        """The cluster may have grown since the last time."""
        to_start, self._fitted_at = 0.0, time.monotonic()
        with self._holding_errors():  # a grid asks the storage
            to_start = self._trials_to_start()
        if to_start:
            plan = self._plan = capacity.plan_for(self._request, self._request.devices_for({}))
            if (line := plan.headline(*self._limits.tightest)) != self._line:
                (log.info if plan.trials_at_once else log.warning)(line)
                self._line = line
        if self._plan is not None:
            fitting = math.inf if self._request.is_automatic else max(self._plan.trials_at_once, 1)
            room = max((self._at_once or fitting) - len(self._running), 0)
            alone = int(min(len(self._to_run_alone), room))
            idle = [slot for slot in self._slots.in_use if slot not in self._running]
            self._slots.fit(self._plan, idle, min(to_start, room - alone), alone)

    def _new_slot(self, plan: Plan, devices: OwnDevices | SharedDevices) -> Slot:
        node, has_neighbours = ray.get_runtime_context().get_node_id(), self._limits.at_once != 1
        setting = Setting(
            plan,
            self._state,
            node,
            next(self._slot_numbers),
            has_neighbours,
            self._called_at,
            callbacks_may_read=self._trials.has_callbacks_of_the_user,
            collects_garbage=self._collects_garbage,
        )
        return Slot(self._stored, setting, devices)

    def _say_if_kept_waiting(self) -> None:
        if self._running:
            self._said_at = time.monotonic()
        elif time.monotonic() - self._said_at > _SECONDS_BETWEEN_MESSAGES:
            self._said_at = time.monotonic()
            if not (self._slots.have_devices or (self._request.is_automatic and self._request.gpu_memory_gb)):
                log.warning(
                    "Waiting for devices: others hold what a trial needs. `ray status` shows the cluster's use."
                )

    # Messages

    def _hear(self, slot: Slot) -> None:
        message, running = slot.read(), self._running.get(slot)
        if isinstance(message, Message) and running is not None:
            running.opened.fields |= message.fields
        if isinstance(message, Message) and message.kind is Kind.QUESTION:
            slot.answer(self._answer(message.body, running))
            return
        with self._holding_errors():
            if not isinstance(message, Message):
                self._lose(slot, message)
            elif message.kind is Kind.READY:
                self._start_trial(slot, message)
            else:
                self._take_result(slot, message)
        self._fit_slots()

    @contextmanager
    def _holding_errors(self) -> Iterator[None]:
        """Until the running trials have ended. That goes for an exit too, as from argparse."""
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if self._error is None and self._running:
                log.warning(
                    "After this error no more trials start. It is raised once the %s now running have ended, which "
                    "Ctrl-C does at once.",
                    count(len(self._running), "trial"),
                )
            self._error = self._error or error

    def _start_trial(self, slot: Slot, message: Message) -> None:
        is_used, slot.has_been_ready, self._false_starts = slot.has_been_ready, True, 0
        again = self._to_run_alone if slot.devices.is_exclusive else self._to_run_again
        has_work = bool(again) if slot.devices.is_exclusive else self._trials_to_start()
        if is_used and (not slot.devices.take_another_trial() or (again and again[0].needs_a_new_process)):
            self._slots.close(slot)
            return
        if not has_work or len(self._running) >= (self._at_once or math.inf):
            self._slots.set_aside(slot)
            return
        if not self._trials.asked:
            self._began = time.monotonic()
        if not self._running:
            self._trials.tidy_up()
        opened = again.pop(0) if again else self._trials.ask()
        if opened.leftovers is not None:
            others = [path for each in self._to_run_again for path in each.leftovers or ()]
            self._clashes.clear_away(opened.leftovers, others)
        number = opened.trial.number
        opened.fields = message.fields | dict.fromkeys(("ranks/started_at", "ranks/working_from"), time.time())
        self._running[slot] = _Running(opened, self._clashes.begin(number))
        slot.answer(TrialName(number))

    def _answer(self, question: bytes, running: _Running | None) -> ValueOrError:
        def carry_out() -> Any:
            function, *arguments = self._vocabulary.loads(question)
            if function == FILE and running is not None:
                self._clashes.note(running.attempt, *arguments)
            if function == FILE or (running is not None and running.attempt.clash):
                return None
            self._is_stopped |= function == STOP
            return None if function == STOP else function(*arguments)

        with ExitStack() as stack:
            if running and running.opened.leftovers is not None:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", ".*already reported")
            answer = self._vocabulary.result_of(carry_out)
        return self._vocabulary.failure(Clash()) if running and running.attempt.clash else answer

    def _take_result(self, slot: Slot, message: Message) -> None:
        result: ValueOrError = pickle.loads(message.body)
        running, failure = self._running.get(slot), result.error
        error = None if failure is None else failure.bare(self._vocabulary.loads)
        is_spoilt = failure is not None and (running is None or exceptions.spoils_cuda(failure.summary))
        if message.is_last or is_spoilt or isinstance(error, NeedsRoomError):
            self._slots.close(slot)
        else:
            slot.answer(None)
        if running is not None and error is not None:
            self._clashes.note_error(running.attempt, error)
            running.opened.needs_a_new_process = message.is_last and isinstance(error, RunAgain)
        self._conclude(slot, partial(self._vocabulary.unwrap, result), message.created, error)

    def _lose(self, slot: Slot, cause: Exception) -> None:
        self._slots.close(slot)
        self._false_starts += slot not in self._running
        if slot in self._running or self._false_starts >= _MOST_FALSE_STARTS:
            error: Exception = exceptions.ProcessDiedError.of("the trial")
            if isinstance(cause, ray.exceptions.OutOfMemoryError) and slot in self._running and slot.is_shared:
                error = NeedsRoomError("Ray has ended a trial for the host's memory. It starts again.")
            error.__cause__ = cause
            self._conclude(slot, partial(raising, error), frozenset(), error)

    # The end of a trial

    def _conclude(self, slot: Slot, result: Result, created: frozenset[str], error: BaseException | None) -> None:
        if slot not in self._running:
            self._to_run_again, self._to_run_alone = [], []  # no process can be had for them
            result()  # the error that kept it from getting ready
        opened, attempt = self._running.pop(slot)
        attempt.is_void = bool(attempt.clash) or isinstance(error, NeedsRoomError)
        self._clashes.end(attempt, is_complete=error is None)
        if isinstance(error, NeedsRoomError) and not attempt.clash:
            log.info(error)
            opened.leftovers = created
            self._to_run_alone.append(opened)
        elif attempt.clash or isinstance(error, RunAgain):
            opened.leftovers = created if attempt.clash else None
            self._to_run_again.append(opened)
        else:
            self._is_stopped |= self._trials.tell(opened, result)
            self._advance(time.monotonic() - self._began, self._study)
