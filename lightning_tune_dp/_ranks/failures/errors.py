"""What went wrong on a rank, in a form that reaches the caller with the user's own exception type.

One failure sets off others, since the remaining ranks lose their connections. Those are echoes: they are reported only
when there is nothing else.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from lightning_tune_dp._ranks.failures import traces
from lightning_tune_dp._ranks.transport import pickling
from lightning_tune_dp._ranks.transport.connections import ConnectionClosedError

_FROM_A_BACKEND = re.compile(r"gloo[/\\]|Connection (reset|closed) by peer|NCCL communicator was aborted")
_OF_A_PEER = re.compile(
    r"remote process|ncclRemoteError|Connection (reset|closed|refused)|aborted|gloo[/\\]|Broken pipe"
)
_TIMED_OUT = re.compile(r"(?<!Connection )[Tt]imed out|[Tt]imeout")


def is_echo(error: BaseException) -> bool:
    if isinstance(error, ConnectionClosedError | torch.distributed.DistError):
        return True
    return isinstance(error, RuntimeError) and bool(_FROM_A_BACKEND.search(str(error)))


def blames_a_peer(error: BaseException) -> bool:
    """Of an echo. One of NCCL's that does not, such as a full /dev/shm, is the cause if there is no other."""
    return not isinstance(error, torch.distributed.DistBackendError) or bool(_OF_A_PEER.search(str(error)))


def spoils_cuda(error: BaseException) -> bool:
    """After a device-side assert or an illegal access, every CUDA call in that process fails."""
    return isinstance(error, RuntimeError) and "CUDA error" in str(error)


def is_timeout(error: BaseException) -> bool:
    return is_echo(error) and bool(_TIMED_OUT.search(str(error)))


@dataclass(frozen=True)
class Failure:
    """An exception on a rank other than 0."""

    summary: str
    trace: str
    """What follows "Raised on rank 1"."""
    forms: tuple[bytes, ...]
    """Pickles of it, from the most faithful to the least."""
    echo: bool
    timeout: bool
    blames_a_peer: bool

    @classmethod
    def of(cls, error: BaseException, classes: Sequence[type]) -> "Failure":
        forms = []
        if isinstance(error, Exception):  # an exit on another rank must not pass for the caller's own
            for form in (error, _Bare(type(error), error.args, vars(error)), _Bare(type(error), (str(error),), {})):
                with suppress(Exception):
                    forms.append(pickling.dumps(form, classes))
        trace = f"{traces.users_line(error)}:\n{traces.of_error(error)}"
        summary = f"{type(error).__name__}: {error}"
        return cls(summary, trace, tuple(forms), is_echo(error), is_timeout(error), blames_a_peer(error))

    def rebuild(self, process: str, classes: Sequence[type]) -> Exception:
        error: Exception = RuntimeError(self.summary)
        for form in reversed(self.forms):
            with suppress(Exception):
                candidate = pickling.loads(form, pickling.Receiver(torch.device("cpu"), classes))
                if f"{type(candidate).__name__}: {candidate}" == self.summary or type(error) is RuntimeError:
                    error = candidate
        append(error, f"Raised on {process}{self.trace}")
        return error


@dataclass(frozen=True)
class _Bare:
    """Unpickles as the exception without running its constructor, whose arguments often differ from its `args`."""

    kind: type[Exception]
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _without_constructor, (self.kind, self.args, self.attributes)


def _without_constructor(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def append(error: BaseException, text: str) -> None:
    """Add to the message if that is a plain string. Otherwise programs may read the arguments, so add a note."""
    if len(error.args) <= 1 and all(isinstance(part, str) for part in error.args) and str(error) == "".join(error.args):
        error.args = ("\n\n".join([*error.args, text]),)
        if isinstance(error, ImportError):
            error.msg = error.args[0]
    elif hasattr(error, "add_note"):
        error.add_note(text)
    else:
        cause = RuntimeError(text)
        cause.__cause__, error.__cause__ = error.__cause__, cause
