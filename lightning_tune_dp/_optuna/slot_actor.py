"""The Ray actor that runs one trial after another, as rank 0 of each."""

import os
import pickle
import queue
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from lightning_tune_dp._optuna import stand_ins
from lightning_tune_dp._optuna.messages import Kind, Message, Vocabulary
from lightning_tune_dp._ranks.process.process_state import ProcessState
from lightning_tune_dp._tune import reporting, trial
from lightning_tune_dp._tune.plan import Plan
from lightning_tune_dp._tune.trainable import Trainable


@dataclass(frozen=True)
class Job:
    """The objective, and the classes and functions that were pickled by value on the way to it."""

    objective: Any
    code: list[Any]

    def __call__(self, its_trial: Any) -> Any:
        return self.objective(its_trial)


class SlotActor:
    """The objective runs in a thread, so that each method can return what it has to say next."""

    def __init__(self) -> None:
        self._said: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._talking, self._pid = threading.Lock(), os.getpid()
        self._vocabulary = Vocabulary([], stand_ins.name_of, stand_ins.named)
        stand_ins.in_the_caller = self._in_the_caller

    def __repr__(self) -> str:
        """Ray puts this in front of whatever the objective prints."""
        return "objective"

    def start(self, trainable: bytes, plan: Plan, state: ProcessState, callers_node: str) -> Message:
        same_machine = callers_node == ray.get_runtime_context().get_node_id()
        work = partial(self._work, pickle.loads(trainable), plan, state, same_machine)
        threading.Thread(target=work, name="lightning_tune_dp objective", daemon=True).start()
        return self._said.get()

    def answer(self, answer: Any) -> Message:
        self._answers.put(answer)
        return self._said.get()

    def _say(self, kind: Kind, body: bytes = b"") -> Any:
        with self._talking:
            self._said.put(Message(kind, body, reporting.place_of(trial.current())))
            return self._answers.get()

    def _in_the_caller(self, *question: Any) -> Any:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "Only the objective's own process can use the trial and the study, and this is another, such as a "
                "loader's worker. Draw the value in the objective, and pass that on."
            )
        return self._vocabulary.unwrap(self._say(Kind.QUESTION, self._vocabulary.dumps(question)))

    def _work(self, trainable: Trainable, plan: Plan, state: ProcessState, same_machine: bool) -> None:
        while True:
            try:
                with ExitStack() as stack:
                    stack.enter_context(state.surroundings(same_machine=same_machine))
                    this = stack.enter_context(trial.in_a_study(plan.request, plan.bundle, leased=plan.leases_cards))
                    job: Any = stack.enter_context(trainable.ready_for(this))
                    state.adopt_settings(import_torch="torch" in sys.modules)
                    self._vocabulary = Vocabulary(job.code, stand_ins.name_of, stand_ins.named)
                    name = self._say(Kind.READY)
                    this.start(str(name.number))
                    outcome = self._vocabulary.outcome_of(partial(job, stand_ins.named(name)))
                    if outcome.error is None:
                        trainable.comment_on(this)
                    last_place = reporting.place_of(this)
            except BaseException as error:
                outcome, last_place = self._vocabulary.failure(error), {}
            with self._talking:
                self._said.put(Message(Kind.OUTCOME, pickle.dumps(outcome), last_place))
                self._answers.get()
