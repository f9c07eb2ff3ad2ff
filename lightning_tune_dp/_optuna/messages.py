"""What a trial's process and the caller say to each other.

Both know some objects by a name, and send only that: the study, its storage and its trials, and the classes and
functions that went along with the objective. So `catch` and a categorical choice meet the caller's own, and not a copy.
"""

import io
import pickle
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ray import cloudpickle

from lightning_tune_dp._ranks.failures.exceptions import Portable

STUDY, STORAGE = "study", "storage"
STOP, FILE = "stop", "file"
"""In place of the function of a question."""


class Kind(Enum):
    READY = auto()
    """For a trial. The answer is one."""
    QUESTION = auto()
    """A function and its arguments, for the caller to run. The answer is a `ValueOrError`."""
    RESULT = auto()
    """Of the objective, or else of getting ready for it."""


@dataclass(frozen=True)
class Message:
    kind: Kind
    body: bytes
    fields: dict[str, Any]
    """Where the trial runs, for the timeline."""
    created: frozenset[str] = frozenset()
    """With a result: the files and folders that the objective has made on the caller's machine."""
    is_last: bool = False
    """With a result: this process must run no other trial."""


class RunAgain(BaseException):
    """An objective raises this to have its trial start over. If it also ends its process, that is in a new one."""


@dataclass(frozen=True)
class TrialName:
    number: int


@dataclass(frozen=True)
class ValueOrError:
    value: bytes = b""
    error: Portable | None = None


class Vocabulary:
    def __init__(
        self, code: Sequence[Any], name_of: Callable[[Any], Hashable | None], named: Callable[[Any], Any]
    ) -> None:
        """`code` is what went along with the objective. The two functions deal with Optuna's objects."""
        self._code, self._numbers = code, {id(each): number for number, each in enumerate(code)}
        self._name_of, self._named = name_of, named

    def dumps(self, value: Any) -> bytes:
        pickler = _Pickler(file := io.BytesIO(), self._name)
        pickler.dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        return _Unpickler(io.BytesIO(data), self._find).load()

    def _name(self, obj: Any) -> Hashable | None:
        return self._numbers[id(obj)] if id(obj) in self._numbers else self._name_of(obj)

    def _find(self, name: Any) -> Any:
        return self._code[name] if isinstance(name, int) else self._named(name)

    def result_of(self, function: Callable[[], Any]) -> ValueOrError:
        try:
            return ValueOrError(self.dumps(function()))
        except Exception as error:
            return self.failure(error)

    def failure(self, error: BaseException) -> ValueOrError:
        return ValueOrError(error=Portable.of(error, self.dumps))

    def unwrap(self, result: ValueOrError) -> Any:
        if result.error is not None:
            raise result.error.rebuild(self.loads)
        return self.loads(result.value)


class _Pickler(cloudpickle.CloudPickler):
    def __init__(self, file: io.BytesIO, name: Callable[[Any], Hashable | None]) -> None:
        self._name = name
        super().__init__(file)

    def persistent_id(self, obj: Any) -> Hashable | None:
        return self._name(obj)

    def reducer_override(self, obj: Any) -> Any:
        """A loss that the objective returns or reports must not start CUDA in the caller."""
        if (torch := sys.modules.get("torch")) and isinstance(obj, torch.Tensor) and obj.is_cuda:
            return obj.detach().cpu().__reduce_ex__(5)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, find: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._find = find

    def persistent_load(self, name: Any) -> Any:
        return self._find(name)
