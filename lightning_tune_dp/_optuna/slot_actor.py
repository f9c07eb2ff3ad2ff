"""The Ray actor that runs one trial after another, as rank 0 of each."""

import gc
import os
import pickle
import queue
import sys
import threading
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import ray

from lightning_tune_dp._log import log
from lightning_tune_dp._optuna import stand_ins
from lightning_tune_dp._optuna.file_uses import FileUses
from lightning_tune_dp._optuna.messages import FILE, Kind, Message, TrialName, ValueOrError, Vocabulary
from lightning_tune_dp._ranks.process import importing
from lightning_tune_dp._ranks.process.process_state import ProcessState
from lightning_tune_dp._ranks.transport import module_globals
from lightning_tune_dp._ranks.transport.own_modules import VariablePath
from lightning_tune_dp._tune import reporting, trial
from lightning_tune_dp._tune.plan import Plan
from lightning_tune_dp._tune.trainable import Trainable


@dataclass(frozen=True)
class Job:
    objective: Any
    safe_globals: list[Any]
    variables: module_globals.Variables
    code: list[Any]
    """The classes and functions that were pickled by value on the way to the objective."""
    generators: list[Any]

    def __call__(self, its_trial: Any) -> Any:
        return self.objective(its_trial)

    def settle_in(self, slot: int) -> None:
        """Each slot has a copy of the program's generators, and they would all draw the same."""
        paths = self.variables.with_generators() if slot else []
        self.variables.settle()
        for path in paths:
            importing.once_imported(path.module, partial(_reseed_those_in, path, slot))
        if self.safe_globals:
            importing.once_imported(
                "torch", lambda: sys.modules["torch"].serialization.add_safe_globals(self.safe_globals)
            )
        while slot and self.generators:
            _reseed(self.generators.pop(), slot)


def _reseed_those_in(path: VariablePath, slot: int) -> None:
    for generator in module_globals.generators_in(path):
        _reseed(generator, slot)


def _reseed(generator: Any, slot: int) -> None:
    seed = (int(generator.random() * 2**32) + slot) % 2**32
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


@dataclass(frozen=True)
class Setting:
    plan: Plan
    state: ProcessState
    callers_node: str
    number: int
    has_neighbours: bool
    began_at: float
    """The Unix time at which `optimize` was called."""
    callbacks_may_read: bool
    """The files that a trial has written."""
    collects_garbage: bool


class SlotActor:
    """The objective runs in a thread, so that each method can return what it has to say next."""

    def __init__(self) -> None:
        self._said: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._talking, self._pid = threading.Lock(), os.getpid()
        self._vocabulary = Vocabulary([], stand_ins.name_of, stand_ins.named)
        self._files: FileUses | None = None
        stand_ins.in_the_caller = self._in_the_caller

    def __repr__(self) -> str:
        """Ray puts this in front of whatever the objective prints."""
        return "objective"

    def start(self, trainable: bytes, setting: Setting) -> Message:
        if setting.has_neighbours or setting.plan.request.is_automatic:  # then a trial may have to start again
            self._files = FileUses(
                partial(self._in_the_caller, FILE), setting.began_at, others_may_read=setting.callbacks_may_read
            )
        work = partial(self._work, pickle.loads(trainable), setting)
        threading.Thread(target=work, name="lightning_tune_dp objective", daemon=True).start()
        return self._said.get()

    def answer(self, answer: Any) -> Message:
        self._answers.put(answer)
        return self._said.get()

    def _say(self, kind: Kind, body: bytes = b"") -> Any:
        with self._files.unheard() if self._files else nullcontext(), self._talking:
            this = trial.current()
            self._said.put(Message(kind, body, reporting.location_fields(this) | (this.progress if this else {})))
            return self._answers.get()

    def _in_the_caller(self, *question: Any) -> Any:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "Only the objective's own process can use the trial and the study, and this is another, such as a "
                "loader's worker. Draw the value in the objective, and pass that on."
            )
        if question[0] != FILE and (this := trial.current()) and this.tenant and not this.tenant.is_leaving:
            this.tenant.judge()  # before the study hears of anything that a neighbour has caused
        return self._vocabulary.unwrap(self._say(Kind.QUESTION, self._vocabulary.dumps(question)))

    def _run(self, job: Job, this: trial.Trial, name: TrialName) -> Any:
        with (
            this.on_its_seat(),
            stand_ins.attributes_by_reference(stand_in := stand_ins.named(name)),
            self._files.heard() if self._files else nullcontext(),
        ):
            value = job(stand_in)
        try:
            self._vocabulary.dumps(value)
        except Exception:  # then it is no number either, which Optuna will say
            return object()
        return value

    def _work(self, trainable: Trainable, setting: Setting) -> None:
        """What a trial sets for its process stays, as under `study.optimize`: a module sets it only at its import."""
        same_machine = setting.callers_node == ray.get_runtime_context().get_node_id()
        with setting.state.surroundings(same_machine=same_machine):
            while True:
                result, fields, is_last = self._one_trial(trainable, setting)
                created = frozenset(self._files.created if self._files and same_machine else ())
                with self._talking:
                    self._said.put(Message(Kind.RESULT, pickle.dumps(result), fields, created, is_last))
                    self._answers.get()
                if setting.collects_garbage:
                    gc.collect()
                with suppress(OSError):  # a trial that was stopped has not gone back
                    os.chdir(setting.state.directory)

    def _one_trial(self, trainable: Trainable, setting: Setting) -> tuple[ValueOrError, dict[str, Any], bool]:
        """Its result, its fields, and whether the process must run no other."""
        plan, state, this = setting.plan, setting.state, None

        def settle_in(job: Any) -> None:
            job.settle_in(setting.number)
            importing.once_imported("torch", state.adopt_torch_settings)
            state.adopt_resolvers()

        try:
            with ExitStack() as stack:
                this = stack.enter_context(trial.in_a_study(plan.request, plan.bundle, leased=plan.leases_cards))
                job: Any = stack.enter_context(trainable.ready_for(this, settle_in))
                this.shares_files_in = trainable.search if setting.has_neighbours else ""
                this.say = partial(self._in_the_caller, log.info)
                state.adopt_logging()
                self._vocabulary = Vocabulary(job.code, stand_ins.name_of, stand_ins.named)
                name = self._say(Kind.READY)
                this.start(str(name.number))
                result = self._vocabulary.result_of(partial(self._run, job, this, name))
                if result.error is None:
                    trainable.comment_on(this)
                fields = reporting.location_fields(this) | this.meters | this.progress
        except BaseException as error:
            result, fields = self._vocabulary.failure(error), {}
        return result, fields, this is not None and this.ends_its_process
