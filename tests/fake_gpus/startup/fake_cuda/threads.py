"""Get the tracker into every thread: torch's stack of function modes is thread-local."""

import builtins
import functools
import threading

import torch
from torch import overrides
from torch.utils import checkpoint
from torch.utils._device import DeviceContext

from .operations import CardTracker

_this_thread = threading.local()


def enrol():
    if getattr(_this_thread, "enrolled", False):
        return
    _this_thread.enrolled = True
    stack = overrides._get_current_function_mode_stack()
    if any(isinstance(mode, CardTracker) for mode in stack):
        return  # a native thread loses its Python locals between calls, but keeps its modes
    # Go in under any open `with` blocks, which will each pop the top. torch wants a DeviceContext lowest of all.
    for _ in stack:
        overrides._pop_mode()
    for mode in sorted([CardTracker(), *stack], key=lambda mode: not isinstance(mode, DeviceContext)):
        overrides._push_mode(mode)


def _withdraw():
    """Modes left on a dying thread would be freed by C++ later, perhaps while the interpreter is shutting down."""
    for _ in overrides._get_current_function_mode_stack():
        overrides._pop_mode()


def _enrolling(function):
    @functools.wraps(function)
    def enrol_then_call(*args, **kwargs):
        enrol()
        return function(*args, **kwargs)

    return enrol_then_call


def patch():
    enrol()
    run_thread, forget_thread, import_module = threading.Thread._bootstrap_inner, threading.Thread._delete, __import__

    def forget(thread):
        _withdraw()
        forget_thread(thread)

    def import_and_enrol(name, *args, **kwargs):
        module = import_module(name, *args, **kwargs)
        if name == "torch" or name.startswith("torch."):
            enrol()
        return module

    threading.Thread._bootstrap_inner = _enrolling(run_thread)
    threading.Thread._delete = forget
    # Threads that are already running, or that C starts, cannot be reached from here. They enrol when they import
    # torch (unpickling a tensor does), move something, or call into the CUDA runtime.
    builtins.__import__ = import_and_enrol
    torch.Tensor.to = _enrolling(torch.Tensor.to)
    torch.Tensor.cuda = _enrolling(torch.Tensor.cuda)
    torch.nn.Module.to = _enrolling(torch.nn.Module.to)

    # Activation checkpointing notes devices while the tracker is suspended, and compares them while it is not.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda saved: (saved.dtype, saved.shape)
