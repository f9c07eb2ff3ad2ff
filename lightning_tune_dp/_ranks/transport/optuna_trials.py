"""An Optuna trial that goes along with a call. Rank 0 keeps it, and the other ranks get the answers that it gives.

A live copy would draw other values on each rank, and write to the study from all of them.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import optuna

from lightning_tune_dp._ranks import call
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._upstream import Seam

_SUGGESTIONS = [name for name in vars(optuna.Trial) if name.startswith("suggest_")]


class _Echo(optuna.trial.FixedTrial):
    def __init__(self, values: dict[str, Any], number: int, user_attrs: dict[str, Any]) -> None:
        super().__init__(values, number)
        self._values, self._questions = values, 0
        for key, value in user_attrs.items():
            self.set_user_attr(key, value)

    @property
    def params(self) -> dict[str, Any]:
        return dict(self._values)

    def suggest(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name not in self._values:
            self._values[name] = _from_rank_0(f"`suggest_*({name!r})` of trial {self.number}", 1)
        return self._values[name]

    def should_prune(self) -> bool:
        self._questions += 1
        return bool(_from_rank_0(f"`should_prune()` of trial {self.number}", self._questions))

    @property
    def study(self) -> Any:
        raise AttributeError("Only rank 0 has `trial.study`. Use it under `if trainer.is_global_zero`.")

    def __reduce__(self) -> tuple[Any, ...]:
        return optuna.trial.FixedTrial, (self._values, self.number)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Echo":
        return self


for _name in _SUGGESTIONS:
    setattr(_Echo, _name, _Echo.suggest)


def _from_rank_0(topic: str, serial: int) -> Any:
    this_call = call.current()
    assert this_call is not None
    return this_call.channel.take(topic, (serial,))[0]


def reduce(trial: optuna.Trial) -> tuple[Any, ...]:
    return _Echo, (trial.params, trial.number, trial.user_attrs)


@contextmanager
def passing_on(trials: Sequence[optuna.Trial], channel: Channel) -> Iterator[None]:
    """On rank 0."""
    serials: Counter[str] = Counter()

    def suggest(number: int, original: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        value, topic = original(name, *args, **kwargs), f"`suggest_*({name!r})` of trial {number}"
        if topic not in serials:
            serials[topic] = 1
            channel.post(topic, (1,), value)
        return value

    def should_prune(number: int, original: Callable[[], bool]) -> bool:
        answer, topic = original(), f"`should_prune()` of trial {number}"
        serials[topic] += 1
        channel.post(topic, (serials[topic],), answer)
        return answer

    with ExitStack() as stack:
        for trial in trials:
            for name, wrapper in (dict.fromkeys(_SUGGESTIONS, suggest) | {"should_prune": should_prune}).items():
                stack.enter_context(Seam(trial, name).wrapped(partial(wrapper, trial.number)))
        yield
