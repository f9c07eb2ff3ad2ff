"""The trial, the study and the storage as an objective sees them. Whatever is asked of them, the caller's own do."""

import copy
import inspect
import operator
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from numbers import Number
from typing import Any, TypeVar

import optuna

from lightning_tune_dp._optuna.messages import STOP, STORAGE, STUDY, TrialName

T = TypeVar("T", bound=type)
in_the_caller: Any = None
"""Calls a function there. The trial's process sets it."""
_attributes: dict[str, Any] = {}
"""Those that the running trial has set."""


class StandIn:
    def __init__(self, name: object) -> None:
        vars(self)["_name"] = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return in_the_caller(getattr, self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        in_the_caller(setattr, self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        """darts and Lightning copy what they are given, and the copy must report to the same study."""
        return self

    def __copy__(self) -> "StandIn":
        return self

    def __reduce_ex__(self, protocol: object) -> Any:
        """For a file, as `joblib.dump(trial.study, ...)` writes one."""
        return pickle.loads, (in_the_caller(pickle.dumps, self),)


def _forwarding(real: type) -> Callable[[T], T]:
    def method(name: str) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: in_the_caller(operator.methodcaller(name, *args, **kwargs), self)

    def attribute(name: str) -> property:
        return property(lambda self: in_the_caller(getattr, self, name))

    def decorate(cls: T) -> T:
        for name, member in inspect.getmembers(real, lambda each: isinstance(each, property) or callable(each)):
            if not name.startswith("__") and name not in vars(cls):
                setattr(cls, name, attribute(name) if isinstance(member, property) else method(name))
        return cls

    return decorate


@_forwarding(optuna.Trial)
class Trial(StandIn, optuna.Trial):
    @property
    def number(self) -> int:
        """Known here, so that a loader's worker can read it too."""
        return self._name.number  # type: ignore[no-any-return]

    @property
    def user_attrs(self) -> dict[str, Any]:
        return dict(in_the_caller(getattr, self, "user_attrs")) | copy.deepcopy(_attributes)

    def set_user_attr(self, key: str, value: Any) -> None:
        _attributes[key] = value
        in_the_caller(operator.methodcaller("set_user_attr", key, value), self)

    def suggest_categorical(self, name: str, choices: Any) -> Any:
        return list(choices)[in_the_caller(_choose, self, name, list(choices))]

    def __reduce_ex__(self, protocol: object) -> Any:
        """For a checkpoint of a model that holds its trial."""
        return optuna.trial.FixedTrial, (self.params, self.number)


@contextmanager
def attributes_by_reference(trial: "StandIn") -> Iterator[None]:
    """A study in memory holds the objects themselves, so a model that is stored before its fit ends up trained."""
    try:
        yield
    finally:
        changeable = [item for item in _attributes.items() if not isinstance(item[1], str | Number | None)]
        _attributes.clear()
        if changeable and in_the_caller(_is_in_memory, trial):
            for key, value in changeable:
                with suppress(Exception):  # it has come to hold what cannot be sent
                    in_the_caller(operator.methodcaller("set_user_attr", key, value), trial)


def _is_in_memory(trial: optuna.Trial) -> bool:
    return isinstance(trial.storage, optuna.storages.InMemoryStorage)


def _choose(trial: optuna.Trial, name: str, choices: list[Any]) -> int:
    """Run in the caller. Objects that compare by identity arrive as new copies each time, so the first are kept."""
    copied = [each != copy.deepcopy(each) for each in choices]
    for earlier in trial.study.get_trials(deepcopy=False) if any(copied) else ():
        known = getattr(earlier.distributions.get(name), "choices", ())
        if list(map(type, known)) == list(map(type, choices)):
            choices = [old if is_copy else new for old, new, is_copy in zip(known, choices, copied, strict=True)]
            break
    value = trial.suggest_categorical(name, choices)
    same = [index for index, each in enumerate(choices) if each is value]  # 1 equals True
    return same[0] if same else choices.index(value)


@_forwarding(optuna.Study)
class Study(StandIn, optuna.Study):
    def stop(self) -> None:
        """Optuna's own works only inside `study.optimize`."""
        in_the_caller(STOP)


@_forwarding(optuna.storages.BaseStorage)
class Storage(StandIn):
    pass


_STUDY, _STORAGE = Study(STUDY), Storage(STORAGE)


def named(name: object) -> StandIn:
    return Trial(name) if isinstance(name, TrialName) else _STUDY if name == STUDY else _STORAGE


def name_of(obj: object) -> Any:
    return vars(obj)["_name"] if issubclass(type(obj), StandIn) else None
