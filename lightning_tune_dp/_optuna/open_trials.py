"""The trials that one call of `optimize` takes from its study. Whatever fails on the way, none is left RUNNING."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import optuna

from lightning_tune_dp._optuna import internals
from lightning_tune_dp._optuna.messages import STORAGE, STUDY, TrialName
from lightning_tune_dp._optuna.records import Records
from lightning_tune_dp._ranks.failures import exceptions
from lightning_tune_dp._ranks.process.ownership import is_users

Result = Callable[[], Any]
"""It returns what the objective has returned, or raises what that has raised."""


@dataclass(eq=False)
class OpenTrial:
    trial: optuna.Trial
    fields: dict[str, Any] = field(default_factory=dict)
    heartbeat: ExitStack = field(default_factory=ExitStack)
    leftovers: frozenset[str] | None = None
    """If it has been stopped to start again: the files that it had made."""
    needs_a_new_process: bool = False


class _LeftError(Exception):
    """Optuna fails a trial only for an `Exception`, which `SystemExit` is not."""


class OpenTrials:
    def __init__(
        self,
        study: optuna.Study,
        catch: Sequence[type[Exception]],
        callbacks: Sequence[Callable[..., None]],
        records: Records | None,
    ) -> None:
        self.asked: dict[int, optuna.Trial] = {}
        self.open: list[OpenTrial] = []
        self._study, self._callbacks, self._records = study, callbacks, records
        self.has_callbacks_of_the_user = any(is_users(getattr(each, "func", each)) for each in callbacks)
        self._catch = (*catch, exceptions.ProcessDiedError, _LeftError)
        self._half_asked: list[int] = []
        self._untold: dict[OpenTrial, Result] = {}

    def ask(self) -> OpenTrial:
        opened = OpenTrial(internals.ask(self._study, self._half_asked))
        self.asked[opened.trial.number] = opened.trial
        self.open.append(opened)
        opened.heartbeat.enter_context(internals.heartbeat(opened.trial))
        return opened

    def tidy_up(self) -> None:
        """Called before a trial starts, if no other is running."""

    def tell(self, opened: OpenTrial, result: Result) -> bool:
        """Raises what `study.optimize` would. Returns whether the study has been told to stop."""
        opened.heartbeat.close()
        self._untold[opened] = result
        exits: list[BaseException] = []
        try:
            value = partial(_value, result, exits)
            is_stopped = internals.conclude(self._study, opened.trial, value, self._catch, self._callbacks)
        finally:
            self._record_if_ended(opened)
        if exits:
            raise exits[0]
        return is_stopped

    def _record_if_ended(self, opened: OpenTrial) -> None:
        if (told := internals.as_stored(opened.trial)).state.is_finished():
            self.open.remove(opened)
            del self._untold[opened]
            if self._records is not None:
                self._records.write(told, opened.fields)

    def close(self, cause: BaseException | None) -> None:
        """A result that the storage has refused is offered once more. All other open trials fail."""
        ended = partial(raising, KeyboardInterrupt(f"the study was ended by {cause!r}"))
        for opened in list(self.open):
            with suppress(BaseException):
                self.tell(opened, self._untold.get(opened, ended))
        internals.fail_if_running(self._study, self._half_asked, [each.trial for each in self.open])

    # Optuna's objects in messages

    def name_of(self, obj: Any) -> Any:
        if type(obj) is optuna.Trial and self.asked.get(obj.number) is obj:
            return TrialName(obj.number)
        return STUDY if obj is self._study else STORAGE if obj is internals.storage_of(self._study) else None

    def named(self, name: Any) -> Any:
        if isinstance(name, TrialName):
            return self.asked[name.number]
        return self._study if name == STUDY else internals.storage_of(self._study)


def _value(result: Result, exits: list[BaseException]) -> Any:
    try:
        return result()
    except (Exception, KeyboardInterrupt):
        raise
    except BaseException as error:
        exits.append(error)
        raise _LeftError(f"The objective has raised {error!r}.") from error


def raising(error: BaseException) -> None:
    raise error from error.__cause__
