"""What went wrong on a rank, in a form that reaches the caller with the user's own exception type.

One failure sets off others, since the remaining ranks lose their connections. Those are echoes: they are reported only
when there is nothing else.
"""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lightning_tune_dp._ranks.failures import traces
from lightning_tune_dp._ranks.failures.exceptions import Portable
from lightning_tune_dp._ranks.transport import pickling
from lightning_tune_dp._ranks.transport.connections import ConnectionClosedError

_FROM_A_BACKEND = re.compile(
    r"gloo[/\\]|Connection (reset|closed) by peer|NCCL communicator was aborted|^Wait timeout|^Timeout waiting for key"
)
"""The last two are of a FileStore."""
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


def is_timeout(error: BaseException) -> bool:
    return is_echo(error) and bool(_TIMED_OUT.search(str(error)))


@dataclass(frozen=True)
class Failure:
    """An exception on a rank other than 0."""

    error: Portable
    users_line: str
    echo: bool
    timeout: bool
    blames_a_peer: bool

    @classmethod
    def of(cls, error: BaseException, classes: Sequence[type]) -> "Failure":
        portable = Portable.of(error, lambda form: pickling.dumps(form, classes))
        if not isinstance(error, Exception):  # an exit on another rank must not pass for the caller's own
            portable = replace(portable, forms=())
        return cls(portable, traces.users_line(error), is_echo(error), is_timeout(error), blames_a_peer(error))

    def rebuild(self, process: str, classes: Sequence[type]) -> BaseException:
        error = self.error.bare(lambda form: pickling.loads(form, pickling.Receiver(torch.device("cpu"), classes)))
        append(error, f"Raised on {process}{self.users_line}:\n{self.error.trace}")
        return error


def is_pruning(error: BaseException) -> bool:
    return (optuna := sys.modules.get("optuna")) is not None and isinstance(error, optuna.TrialPruned)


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
