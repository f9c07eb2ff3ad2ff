"""Fills a trace while a rehearsal runs, and tells for each call of torch whether the user's own code has made it."""

import inspect
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_tune_dp._lightning.step.rehearsal import guards, paddings
from lightning_tune_dp._lightning.step.rehearsal.trace import (
    IS_FINITE,
    PADS_TO_THE_LONGEST,
    READ_BY_A_LIBRARY,
    Trace,
    tensors_in,
)
from lightning_tune_dp._ranks.process.ownership import is_installed, library_of

_UNDISPATCHED_READS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
_IN_PYTHON = (
    *(torch.unique, torch.Tensor.unique, torch.unique_consecutive, torch.Tensor.unique_consecutive),
    *(torch.Tensor.__contains__, torch.Tensor.__array__, torch.nn.functional.pad),
)
"""They read values for their caller, and torch has frames in between."""
_GRADIENT = inspect.getattr_static(torch.Tensor, "grad")
_USES_OF_A_GRADIENT = (_GRADIENT.__get__, _GRADIENT.__set__)
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_BY_SEQUENCE = (*_RECURRENT, "_pack_padded_sequence", "_pad_packed_sequence")
_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextmanager
def into(trace: Trace | None) -> Iterator[None]:
    """None is for code whose look at all samples is made right in another way."""
    token = _current.set(trace)
    try:
        with _Callers(trace) if trace else nullcontext():
            yield
    finally:
        _current.reset(token)


@contextmanager
def padded_shapes(*, are_expected: bool) -> Iterator[list[torch.Size]]:
    """The list is full afterwards. Outside a trace, noting them slows each call of torch."""
    shapes, trace = list[torch.Size](), _current.get()
    with paddings.Noting(shapes) if are_expected and trace is None else nullcontext():
        yield shapes
    shapes += [each.made[0] for each in (trace.operations if trace else ()) if each.name == PADS_TO_THE_LONGEST]


def is_on() -> bool:
    return _current.get() is not None


def note(name: str, args: Sequence[Any], result: Any) -> None:
    if trace := _current.get():
        trace.add(name, args, result)


class _Callers(TorchFunctionMode):
    """Libraries read values to check their arguments or to choose a kernel, and so does `one_hot` without a frame."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        caller = _past_our_modes(inspect.currentframe().f_back)  # type: ignore[union-attr]
        while function in _IN_PYTHON and caller is not None and library_of(caller.f_code.co_filename) == "torch":
            caller = _past_our_modes(caller.f_back)
        is_the_users = caller is not None and not is_installed(caller.f_code.co_filename)
        self._trace.caller = caller if is_the_users and function is not torch.nn.functional.one_hot else None
        self._trace.site, self._trace.callers = _site_and_callers_of(caller)
        if function in _USES_OF_A_GRADIENT and caller is not None:
            self._trace.uses_a_gradient |= _is_the_steps_use(args[0], caller)
        name, lists = getattr(function, "__name__", ""), self._trace.lists
        for number, reader, _ in (lists[id(each)] for each in args if id(each) in lists):
            self._trace.handed_back |= {number} if reader is _users_code_at(caller) else set()
        try:
            takes_a_list = function in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], list | tuple)
            takes_lengths = function is torch.as_tensor and not is_the_users and args and type(args[0]) is list
            if name in (*_BY_SEQUENCE, IS_FINITE) or takes_lengths:
                result = _as_one_operation(name, function, args, kwargs or {})
            else:
                result = function(*args, **kwargs or {})
            if (padded := paddings.made_by(function, result)) is not None:
                note(PADS_TO_THE_LONGEST, [padded, paddings.longest_in(result)], padded)
            elif function in _UNDISPATCHED_READS:
                note(READ_BY_A_LIBRARY, args, result if isinstance(result, int | float) else ())
                if type(result) is list and caller and is_the_users and guards.has_one_taker(caller):
                    lists[id(result)] = len(self._trace.operations) - 1, caller.f_code, result
            elif takes_a_list and not takes_lengths:
                for each in tensors_in(args[0]):
                    note(READ_BY_A_LIBRARY, [each], ())
        finally:
            self._trace.caller = None
        return result


def _is_the_steps_use(tensor: torch.Tensor, caller: FrameType) -> bool:
    """Of a weight's gradient. `Module.to`, FSDP and this package look at those too."""
    is_ours = caller.f_globals.get("__name__", "").startswith(("lightning_tune_dp.", "torch.distributed."))
    is_trained = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
    return is_trained and not is_ours and caller.f_code.co_name != "_apply"


def _users_code_at(frame: FrameType | None) -> CodeType | None:
    codes = (each.f_code for each, _ in traceback.walk_stack(frame))
    return next((code for code in codes if not is_installed(code.co_filename)), None)


def _site_and_callers_of(frame: FrameType | None) -> tuple[int, list[CodeType]]:
    places, callers = [], []
    while frame is not None and frame.f_code.co_name != guards.RUNS_THE_STEP:
        places.append(frame.f_lasti)
        callers.append(frame.f_code)
        frame = frame.f_back
    return hash(tuple(places)), callers


def _past_our_modes(caller: FrameType | None) -> FrameType | None:
    """The calls of a sharded step come through one."""
    frame = caller
    while frame is not None and library_of(frame.f_code.co_filename) == "lightning_tune_dp":
        caller = frame.f_back if frame.f_code.co_name == "__torch_function__" else caller
        frame = frame.f_back
    return caller


def _as_one_operation(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    """Of sequences, without their count at each time, which is a total, and only says where a sample's values lie."""
    with into(None):
        result = function(*args, **kwargs)
    is_packed = name == "_pad_packed_sequence" or (name in _RECURRENT and getattr(args[1], "dtype", None) == torch.long)
    note(name, [args[0], *args[1 + is_packed :]], result[0] if name == "_pack_padded_sequence" else result)
    return result
