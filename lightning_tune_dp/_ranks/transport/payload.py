"""A call's function and arguments, pickled once for all ranks.

Large arrays go into anonymous memory files, which the ranks of the same machine map copy-on-write. So the machine holds
one more copy of a dataset however many ranks it has, a rank that writes to it changes only its own view, and nothing
is left behind by a kill.
"""

import ctypes
import io
import mmap
import os
import pickle
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from lightning_tune_dp._ranks.transport import (
    gradient_hooks,
    mapped_files,
    module_globals,
    overlaps,
    pickling,
    unpicklable,
    views,
)
from lightning_tune_dp._ranks.transport.connections import ALIGNMENT, Connection
from lightning_tune_dp._ranks.transport.variable_pickles import Limit

_SMALLEST_SHARED = 64 * 1024
# Each call pays for a module's variable, and a larger one is usually data that the import loads.
_LARGEST_VARIABLE = Limit(size=4 * 1024**2, objects=10_000)
_CLOSE_ON_EXEC = 1
_memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda builds Python without `os.memfd_create`


class _Pickler(pickling.Pickler):
    """A first one notes which views there are, and a second one sends what is `better` for them."""

    def __init__(self, better: Mapping[Hashable, Any], *, same_machine: bool) -> None:
        self.body, self.views, self.overlaps = io.BytesIO(), views.Views(), overlaps.Overlaps()
        self.large: list[memoryview] = []
        self.weights: set[int] = set()
        self.storages: set[Hashable] = set()
        self.hooks_left_behind: set[str] = set()
        self.trials: list[Any] = []
        self._has_variables = False
        self._better, self._files = better, mapped_files.MappedFiles() if same_machine else None
        super().__init__(self.body, buffer_callback=partial(_stays_in_the_pickle, self.large))

    def of(self, contents: Mapping[str, Any]) -> "_Pickler":
        variables = module_globals.Variables(_LARGEST_VARIABLE)
        self.dump((contents, variables, self.classes_by_value, RemovableHandle.next_id))
        return self

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is torch.nn.Parameter and obj.layout == torch.strided:
            self.weights.add(obj.data_ptr())
        if kind in (torch.Tensor, torch.nn.Parameter) and obj.layout == torch.strided and not obj.is_nested:
            if self._better and (copy := self._better.get(views.key_of(obj))) is not None:
                return copy.__reduce_ex__(5)
            self.views.note(obj)
            if kind is torch.nn.Parameter:
                return gradient_hooks.reduce(obj, self.hooks_left_behind)
        elif kind is torch.UntypedStorage and obj.device.type in ("cpu", "cuda"):
            is_lent = obj.device.type == "cpu" and not obj.resizable()
            if is_lent and self._files is not None and (stretch := self._files.holding(obj.data_ptr(), obj.nbytes())):
                return _storage_in, (stretch,)
            self.storages.add((obj.device, obj.data_ptr()))
            if is_lent and (reduction := self._as_a_view(obj)):
                return reduction
        elif kind in (np.ndarray, np.memmap):
            if self._files is not None and (reduction := self._files.reduce(obj)) is not NotImplemented:
                return reduction
            return (kind is np.ndarray and self._as_a_view(obj)) or NotImplemented
        elif kind is module_globals.Variables and not self._has_variables:
            self._has_variables = True  # a running fit brings its own, without the limit
            return obj.beside(self.memo.copy())
        elif pickling.is_a_trial(obj):
            from lightning_tune_dp._ranks.transport import optuna_trials  # it imports Optuna

            self.trials.append(obj)
            return optuna_trials.reduce(obj)
        return super().reducer_override(obj)

    def _as_a_view(self, block: overlaps.Block) -> Any:
        self.overlaps.note(block)
        reduction = self._better.get(overlaps.key_of(block)) if self._better else None
        return None if reduction is None or any(part is block for part in reduction[1]) else reduction


def _stays_in_the_pickle(large: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    if is_large := (view := buffer.raw()).nbytes >= _SMALLEST_SHARED:
        large.append(view)
    return not is_large


def _storage_in(stretch: mapped_files.Stretch) -> Any:
    return pickling.storage_of(stretch.open(for_torch=True), was_on_gpu=False)


class Payload:
    def __init__(self, contents: Mapping[str, Any], *, same_machine: bool) -> None:
        try:
            pickler = _Pickler({}, same_machine=same_machine).of(contents)
            if better := pickler.views.cut_out(pickler.storages) | pickler.overlaps.reductions():
                pickler = _Pickler(better, same_machine=same_machine).of(contents)
        except Exception as error:
            raise unpicklable.explain(contents, error) from error
        gradient_hooks.warn_of(pickler.hooks_left_behind)
        self.classes, self.trials = pickler.classes_by_value, pickler.trials
        self._body = pickler.body.getvalue()
        # Weights are soon overwritten or sharded. In a file of their own they are freed then, and not with the data.
        self._files = (_MemoryFile(), _MemoryFile())
        self._extents: list[tuple[int, int, int]] = []
        for view in pickler.large:
            which = int(np.frombuffer(view, np.uint8).ctypes.data in pickler.weights)
            self._extents.append((which, self._files[which].append(view), view.nbytes))
        pickler.large.clear()
        pickler.clear_memo()

    def announce(self, connection: Connection) -> None:
        connection.send_object(([file.describe() for file in self._files], self._extents))
        connection.send(self._body)

    def hand_over(self, connection: Connection) -> None:
        """Send the bytes of the files that the rank could not map. Returns once it needs nothing more from here."""
        for which in connection.receive_object():
            with self._files[which].content() as content:
                connection.send(content)

    def close(self) -> None:
        self._body = b""
        for file in self._files:
            file.close()


def receive(connection: Connection, device: torch.device, *, same_machine: bool) -> tuple[dict[str, Any], list[type]]:
    """The other end of `Payload`: its contents, and the classes that came by value."""
    descriptions, extents = connection.receive_object()
    body = connection.receive()
    files = [_map(*description) if same_machine else None for description in descriptions]
    missing = sorted({which for which, _, _ in extents if files[which] is None})
    connection.send_object(missing)
    for which in missing:
        files[which] = connection.receive()
    buffers = [memoryview(files[which])[start : start + size] for which, start, size in extents]
    contents, variables, classes, hooks = pickling.loads(body, pickling.Receiver(device), buffers)
    variables.settle()
    RemovableHandle.next_id = max(RemovableHandle.next_id, hooks)  # or a new hook would replace one that was sent
    return contents, classes


def _map(path: str, inode: int) -> Any:
    with suppress(OSError, ValueError), open(path, "rb") as file:
        if os.fstat(file.fileno()).st_ino == inode:  # in another process namespace the path means something else
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return None


class _MemoryFile:
    def __init__(self) -> None:
        self._file: Any = None

    def append(self, view: memoryview) -> int:
        if self._file is None:
            self._file = open(_memfd_create(b"ranks", _CLOSE_ON_EXEC), "r+b") if _memfd_create else io.BytesIO()  # noqa: SIM115
        self._file.write(bytes(-self._file.tell() % ALIGNMENT))
        start: int = self._file.tell()
        self._file.write(view)
        self._file.flush()
        return start

    def describe(self) -> tuple[str, int]:
        if self._file is None or isinstance(self._file, io.BytesIO):
            return "", 0
        return f"/proc/{os.getpid()}/fd/{self._file.fileno()}", os.fstat(self._file.fileno()).st_ino

    def content(self) -> Any:
        if isinstance(self._file, io.BytesIO):
            return self._file.getbuffer()
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
