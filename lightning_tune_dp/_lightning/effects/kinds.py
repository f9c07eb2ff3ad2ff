"""How each type of object keeps its state, and which of its attributes are a library's own business."""

import array
import enum
import inspect
import io
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric

from lightning_tune_dp._ranks.internals import hydra_internals, torch_internals, torchmetrics_internals
from lightning_tune_dp._ranks.process import randomness


class Kind(enum.Enum):
    CONSTANT = enum.auto()
    OUTSIDE = enum.auto()
    """A handle to a file, a logger or another process, or a part of Lightning."""
    MAPPING = enum.auto()
    SEQUENCE = enum.auto()
    SET = enum.auto()
    TUPLE = enum.auto()
    ARRAY = enum.auto()
    GENERATOR = enum.auto()
    """Of random numbers."""
    ITERATOR = enum.auto()
    SEALED = enum.auto()
    """Its state shows only in its pickle, as a DataFrame's does, or not at all."""
    OBJECT = enum.auto()
    CLASS = enum.auto()
    MODULE = enum.auto()
    FUNCTION = enum.auto()
    CELL = enum.auto()
    WRAPPER = enum.auto()
    """Of a function, as a bound method or a property is."""
    WEAK_REFERENCE = enum.auto()

    __hash__ = object.__hash__  # that of an Enum is a Python function, which would be most of a walk's time


CONTAINERS = {Kind.MAPPING, Kind.SEQUENCE, Kind.SET}

_LIGHTNING = ("lightning.", "lightning_fabric.", "pytorch_lightning.")
_OF_DATA = ("mmap.", "sqlite3.", "sqlalchemy.", "h5py.", "lmdb.", "zarr.", "fsspec.")
_OUTSIDE = (
    *_OF_DATA,
    *("_io.", "io.", "_thread.", "threading.", "multiprocessing.", "concurrent.", "asyncio.", "subprocess."),
    *("logging.", "os.", "socket.", "tempfile.", "_csv.", "csv."),
    *("ray.", "optuna.", "optuna_integration.", "lightning_tune_dp.", "numba.", "IPython.", "_pytest."),
    *("tqdm.", "rich.", "wandb.", "mlflow.", "tensorboard.", "tensorboardX.", "matplotlib.", "loguru."),
    *("torch.distributed.", "torch._dynamo.", "torch.cuda.", "torch.profiler.", "torch.utils.tensorboard."),
)
_CONSTANT = ("pathlib.", "typing.", "inspect.", "fractions.", "uuid.", "numpy.", "pyarrow.", "torch.utils.hooks.")
_BY_BASE_CLASS: list[tuple[type | tuple[type, ...], Kind]] = [
    ((int, float, str, bytes, enum.Enum, enum.EnumMeta, frozenset, torch.Size), Kind.CONSTANT),
    ((np.memmap, random.SystemRandom), Kind.OUTSIDE),
    (dict, Kind.MAPPING),
    ((list, deque), Kind.SEQUENCE),
    (set, Kind.SET),
    (tuple, Kind.TUPLE),
    ((torch.Tensor, np.ndarray), Kind.ARRAY),
    (randomness.GENERATORS, Kind.GENERATOR),
    ((bytearray, array.array, io.StringIO, io.BytesIO), Kind.SEALED),
    ((nn.Module, SimpleNamespace), Kind.OBJECT),
    (type, Kind.CLASS),
    (ModuleType, Kind.MODULE),
    (FunctionType, Kind.FUNCTION),
    (CellType, Kind.CELL),
    ((MethodType, BuiltinMethodType, partial, property, staticmethod, classmethod), Kind.WRAPPER),
    (weakref.KeyedRef, Kind.CONSTANT),  # a watch would keep all that a `WeakValueDictionary` is meant to let go
    ((weakref.ref, *weakref.ProxyTypes), Kind.WEAK_REFERENCE),
]
_HOLD_THE_USERS_OBJECTS = {"LightningDataModule", "Trainer", "LambdaCallback"}
_OF_THE_TRAINER = {"callbacks", "datamodule", "num_sanity_val_steps", "should_stop"}
OF_EVERY_MODULE = frozenset(vars(nn.Module()))


T = TypeVar("T")


def _for_each_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """A cache that does not keep a trial's classes alive, since their closures may hold its data."""
    answers: dict[int, T] = {}

    @wraps(function)
    def cached(cls: type) -> T:
        if id(cls) not in answers:
            answers[id(cls)] = function(cls)
            weakref.finalize(cls, answers.pop, id(cls), None).atexit = False
        return answers[id(cls)]

    return cached


def home_of(cls: type) -> str:
    return f"{cls.__module__}."


@_for_each_class
def kind_of(cls: type) -> Kind:
    if kind := next((kind for bases, kind in _BY_BASE_CLASS if issubclass(cls, bases)), None):
        return kind
    home, homes = home_of(cls), list(map(home_of, cls.__mro__))
    if from_lightning := {base.__name__ for base in cls.__mro__ if home_of(base).startswith(_LIGHTNING)}:
        is_users_callback = "Callback" in from_lightning and not home.startswith((*_LIGHTNING, *_OUTSIDE))
        return Kind.OBJECT if is_users_callback or from_lightning & _HOLD_THE_USERS_OBJECTS else Kind.OUTSIDE
    if any(each.startswith(_OUTSIDE) for each in homes) and cls.__name__ != "Table":  # W&B's collects results
        return Kind.OUTSIDE
    if home.startswith(_CONSTANT):
        return Kind.CONSTANT
    if any(each.startswith("pandas.") for each in homes):  # reading from a frame fills its caches
        return Kind.SEALED
    if _is_written_in_python(cls):
        return Kind.ITERATOR if issubclass(cls, Iterator) and home.startswith("torch.") else Kind.OBJECT
    if issubclass(cls, Iterator):
        return Kind.ITERATOR
    return Kind.CONSTANT if home.partition(".")[0] in {*sys.stdlib_module_names, "torch"} else Kind.SEALED


def is_a_handle(value: object) -> bool:
    return kind_of(type(value)) is Kind.OUTSIDE


def is_a_handle_to_data(value: object) -> bool:
    return is_a_handle(value) and (issubclass(type(value), np.memmap) or home_of(type(value)).startswith(_OF_DATA))


def is_a_file_to_read(value: Any) -> bool:
    return (
        issubclass(type(value), io.IOBase)
        and is_a_handle(value)
        and not value.closed
        and value.readable()
        and not value.writable()
    )


def _is_written_in_python(cls: type) -> bool:
    has_room = cls.__dictoffset__ != 0 or "__slots__" in vars(cls)
    return has_room and not any(inspect.isbuiltin(vars(base).get("__new__")) for base in cls.__mro__[:-1])


@_for_each_class
def can_hold_state(cls: type) -> bool:
    """In attributes of the class itself."""
    frameworks = (*_LIGHTNING, *_OUTSIDE, *_CONSTANT, "torch.", "torchmetrics.", "pandas.")
    is_pythons = cls.__module__.partition(".")[0] in sys.stdlib_module_names - {"abc"}  # which `type(...)` may give
    return not (is_pythons or home_of(cls).startswith(frameworks))


@_for_each_class
def slots_of(cls: type) -> list[str]:
    members = (vars(base).items() for base in cls.__mro__ if "__slots__" in vars(base))
    return [name for items in members for name, value in items if inspect.ismemberdescriptor(value)]


@_for_each_class
def hidden_in(cls: type) -> frozenset[str]:
    """The attributes that libraries keep for themselves on an object of the user's."""
    bases = [base for base in cls.__mro__ if home_of(base).startswith(_LIGHTNING)]
    members = [getattr(member, "fget", member) for base in bases for member in vars(base).values()]
    codes = [inspect.unwrap(member).__code__ for member in members if isinstance(member, FunctionType)]
    is_a_bar = any(base.__name__ == "ProgressBar" for base in bases)
    names = {name for code in codes for name in code.co_names if is_a_bar or name.startswith("_")}
    if bases:
        names |= _OF_THE_TRAINER if bases[-1].__name__ == "Trainer" else {"trainer", "log", "log_dict"}
    if issubclass(cls, Metric):
        names |= torchmetrics_internals.NO_STATE
    if issubclass(cls, nn.RNNBase):
        names |= torch_internals.CACHES_OF_AN_RNN
    if home_of(cls).startswith("omegaconf."):
        names |= hydra_internals.CACHES_OF_A_CONFIG
    return frozenset(names - OF_EVERY_MODULE - {"_hparams"})
