"""Exceptions that reach another process with their own type. This imports no torch."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning_tune_dp._ranks.failures import traces

GROUP_IS_STUCK = (
    "torch has not managed to end a call's process group in time. Until it has, this process cannot use its ranks "
    "for another `fit` or other call. Go on in a new process. NCCL_DEBUG=INFO shows what NCCL waits for."
)


class ProcessDiedError(RuntimeError):
    @classmethod
    def of(cls, whom: str) -> "ProcessDiedError":
        return cls(
            f"The process of {whom} died without raising an exception. The usual causes are the kernel's or Ray's "
            "out-of-memory killer, a crash in native code, `os._exit`, and the loss of its node."
        )


def spoils_cuda(message: str) -> bool:
    """After a device-side assert or an illegal access, every CUDA call in that process fails. Or its group is stuck."""
    return "CUDA error" in message or GROUP_IS_STUCK in message


@dataclass(frozen=True)
class Portable:
    summary: str
    trace: str
    forms: tuple[bytes, ...]
    """Pickles of it, from the most faithful to the least."""

    @classmethod
    def of(cls, error: BaseException, dumps: Callable[[Any], bytes]) -> "Portable":
        forms = []
        for form in (error, _Bare(type(error), error.args, vars(error)), _Bare(type(error), (str(error),), {})):
            with suppress(Exception):
                forms.append(dumps(form))
        return cls(f"{type(error).__name__}: {error}", traces.of_error(error), tuple(forms))

    def bare(self, loads: Callable[[bytes], Any]) -> BaseException:
        error: BaseException = RuntimeError(self.summary)
        for form in reversed(self.forms):
            with suppress(Exception):
                candidate = loads(form)
                if f"{type(candidate).__name__}: {candidate}" == self.summary or type(error) is RuntimeError:
                    error = candidate
        return error

    def rebuild(self, loads: Callable[[bytes], Any]) -> BaseException:
        """With its message as it was, and its traceback as the cause."""
        error = self.bare(loads)
        error.__cause__ = _InAnotherProcessError(f"\n{self.trace}")
        return error


class _InAnotherProcessError(Exception):
    pass


@dataclass(frozen=True)
class _Bare:
    """Unpickles as the exception without running its constructor, whose arguments often differ from its `args`."""

    kind: type[BaseException]
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _without_constructor, (self.kind, self.args, self.attributes)


def _without_constructor(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error
