"""What went wrong on a rank, in a form that reaches the caller with the user's own exception type.

One failure sets off others, since the remaining ranks lose their connections. Those are echoes: they are reported only
when there is nothing else.
"""

import re
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from lightning_tune_dp._ranks.call import Place
from lightning_tune_dp._ranks.process import cards
from lightning_tune_dp._ranks.transport import pickling
from lightning_tune_dp._ranks.transport.line import LineClosedError

_FROM_A_BACKEND = re.compile(r"gloo[/\\]|Connection (reset|closed) by peer|NCCL communicator was aborted")
_TIMED_OUT = re.compile(r"[Tt]imed out|[Tt]imeout")


def is_echo(error: BaseException) -> bool:
    if isinstance(error, LineClosedError | torch.distributed.DistError):
        return True
    return isinstance(error, RuntimeError) and bool(_FROM_A_BACKEND.search(str(error)))


def is_timeout(error: BaseException) -> bool:
    return is_echo(error) and bool(_TIMED_OUT.search(str(error)))


@dataclass(frozen=True)
class Failure:
    """An exception on a rank other than 0."""

    summary: str
    trace: str
    forms: tuple[bytes, ...]
    """Pickles of it, from the most faithful to the least."""
    echo: bool
    timeout: bool

    @classmethod
    def of(cls, error: BaseException, classes: Sequence[type]) -> "Failure":
        forms = []
        if isinstance(error, Exception):  # an exit on another rank must not pass for the caller's own
            for form in (error, _Bare(type(error), error.args, vars(error)), _Bare(type(error), (str(error),), {})):
                with suppress(Exception):
                    forms.append(pickling.dumps(form, classes))
        trace = "".join(traceback.format_exception(error)).rstrip()
        return cls(f"{type(error).__name__}: {error}", trace, tuple(forms), is_echo(error), is_timeout(error))

    def rebuild(self, place: str, classes: Sequence[type]) -> Exception:
        error: Exception = RuntimeError(self.summary)
        for form in reversed(self.forms):
            with suppress(Exception):
                candidate = pickling.loads(form, pickling.Receiver(torch.device("cpu"), classes))
                if f"{type(candidate).__name__}: {candidate}" == self.summary or type(error) is RuntimeError:
                    error = candidate
        append(error, f"Raised on {place}:\n{self.trace}")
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


def explain_memory(error: BaseException, place: Place, device: torch.device, batch_size: int | None) -> None:
    """Say who holds the memory. Only the rank that ran out can tell, and only before it cleans up."""
    if not isinstance(error, torch.OutOfMemoryError) or "Out of memory on" in str(error):
        return
    text = f"Out of memory on {place}"
    text += f", with a batch of {batch_size} on each rank." if batch_size else ", before the first training batch."
    if device.type == "cuda":
        with suppress(RuntimeError):
            free, total = (size / cards.GB for size in torch.cuda.mem_get_info(device))
            held = torch.cuda.memory_reserved(device) / cards.GB
            text += f" Of the card's {total:.2f} GB this trial holds {held:.2f} GB, and others (with CUDA's own"
            text += f" overhead) hold {max(total - free - held, 0):.2f} GB."
            if (fraction := torch.cuda.get_per_process_memory_fraction(device)) < 1:
                text += f" gpu_fraction={fraction:g} limits the trial to {fraction * total:.2f} GB."
    append(error, text)
