"""A call's function and arguments, pickled once for all ranks.

Large arrays go into anonymous memory files, which the ranks of the same machine map copy-on-write. So a machine holds
one more copy of a dataset however many ranks it has, a rank that writes to it changes only its own view, and nothing
is left behind by a kill. The modules' variables follow in a second payload, as far as they differ on some rank.
"""

import ctypes
import dataclasses
import io
import mmap
import os
import pickle
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from lightning_tune_dp._ranks.process.importing import without_collecting
from lightning_tune_dp._ranks.transport import (
    gradient_hooks,
    mapped_files,
    module_globals,
    overlaps,
    pickling,
    unpicklable,
    views,
)
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.connections import ALIGNMENT, Connection
from lightning_tune_dp._ranks.transport.digests import digest

_SMALLEST_SHARED = 64 * 1024
_BODY, _DATA, _WEIGHTS = range(3)
_MAPPING, _COMPARING = "mapping what was sent", "comparing the modules' variables"
_CLOSE_ON_EXEC = 1
_memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda builds Python without `os.memfd_create`


class _Pickler(pickling.Pickler):
    """A first one notes which views there are, and a second one sends what is `better` for them."""

    shares_modules = True

    def __init__(self, better: Mapping[Hashable, Any], *, same_machine: bool) -> None:
        self.body, self.views, self.overlaps = io.BytesIO(), views.Views(), overlaps.Overlaps()
        self.large: list[memoryview] = []
        self.weights: set[int] = set()
        self.storages: set[Hashable] = set()
        self.hooks_left_behind: set[str] = set()
        self.trials: list[Any] = []
        self.variables: list[module_globals.Variables] = []
        self.parts: list[module_globals.Part] = []
        self._ordinary: set[type] = {OrderedDict}  # each tensor has one
        """The kinds that need no look. A dataset may have a million objects of one."""
        self._better, self._files = better, mapped_files.MappedFiles() if same_machine else None
        super().__init__(self.body, buffer_callback=partial(_stays_in_the_pickle, self.large))

    @without_collecting()  # with a list of samples, a third of the time
    def of(self, contents: Mapping[str, Any]) -> "_Pickler":
        """The lists fill while `contents` is pickled."""
        self.dump((contents, self.variables, self.parts, self.classes_by_value, RemovableHandle.next_id))
        return self

    def reducer_override(self, obj: Any) -> Any:
        if (kind := type(obj)) in self._ordinary:
            return NotImplemented
        if kind is torch.nn.Parameter and obj.layout == torch.strided:
            self.weights.add(obj.data_ptr())
        if kind in (torch.Tensor, torch.nn.Parameter) and obj.layout == torch.strided and not obj.is_nested:
            if self._better and (copy := self._better.get(views.key_of(obj))) is not None:
                return copy.__reduce_ex__(5)
            self.views.note(obj)
            return NotImplemented if kind is torch.Tensor else gradient_hooks.reduce(obj, self.hooks_left_behind)
        if kind is torch.UntypedStorage and obj.device.type in ("cpu", "cuda"):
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
        elif kind is module_globals.Variables and not self.variables:
            self.variables.append(obj)  # only the first, since a running fit brings its own
            return obj.beside(self.memo.copy())
        elif kind is module_globals.Part:
            self.parts.append(obj)
            return kind, ()
        elif pickling.is_a_trial(obj):
            from lightning_tune_dp._ranks.transport import optuna_trials  # it imports Optuna

            self.trials.append(obj)
            return optuna_trials.reduce(obj)
        if (reduction := super().reducer_override(obj)) is NotImplemented and _is_of_samples(kind):
            self._ordinary.add(kind)
        return reduction

    def _as_a_view(self, block: overlaps.Block) -> Any:
        self.overlaps.note(block)
        reduction = self._better.get(overlaps.key_of(block)) if self._better else None
        return None if reduction is None or any(part is block for part in reduction[1]) else reduction


def _is_of_samples(kind: type) -> bool:
    is_a_record = dataclasses.is_dataclass(kind) and not issubclass(kind, torch.nn.Module)
    return is_a_record or issubclass(kind, tuple | np.generic | PurePath)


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
        self._parts, self._same_machine = pickler.parts, same_machine
        # Weights are soon overwritten or sharded. In a file of their own they are freed then, and not with the data.
        self._files = (_MemoryFile(), _MemoryFile(), _MemoryFile())
        body = pickler.body.getvalue()
        self._extents = [(_BODY, self._files[_BODY].append(body), len(body))]
        for view in pickler.large:
            which = _WEIGHTS if np.frombuffer(view, np.uint8).ctypes.data in pickler.weights else _DATA
            self._extents.append((which, self._files[which].append(view), view.nbytes))
        pickler.large.clear()
        pickler.clear_memo()

    def send(self, channel: Channel, machines: Mapping[Connection, str | None]) -> None:
        """`machines` has each rank's connection, and None for this machine."""
        self._send_files(channel, machines)
        of_each_rank = channel.collect(_digests_of(self._parts, same_machine=self._same_machine), _COMPARING)
        numbers = (number for number, each in enumerate(zip(*of_each_rank, strict=True)) if len(set(each)) > 1)
        differing = {f"part {number}": self._parts[number].value for number in numbers}
        with closing(Payload(differing, same_machine=self._same_machine)) as second:
            second._send_files(channel, machines)

    def _send_files(self, channel: Channel, machines: Mapping[Connection, str | None]) -> None:
        """A rank that cannot map a file gets its bytes, and makes the file that the rest of its machine maps."""
        files: dict[str | None, Any] = {None: dict(enumerate(file.describe() for file in self._files))}
        for connection, machine in machines.items():
            connection.send_object((files.get(machine, {}), self._extents))
            for which in connection.receive_object():
                with self._files[which].content() as content:
                    connection.send(content)
            files[machine] = connection.receive_object()
        channel.barrier(_MAPPING)

    def close(self) -> None:
        self._parts.clear()
        for file in self._files:
            file.close()


def receive(
    channel: Channel, connection: Connection, device: torch.device, *, same_machine: bool
) -> tuple[dict[str, Any], list[type]]:
    """The other end of `Payload.send`: its contents, and the classes that came by value."""
    contents, variables, parts, classes, hooks = _receive_files(channel, connection, device)
    for each in variables:
        each.fill_with_own()
    channel.collect(_digests_of(parts, same_machine=same_machine), _COMPARING)
    differing, *_ = _receive_files(channel, connection, device)
    for number, part in enumerate(parts):
        part.value = differing.get(f"part {number}", part.value)
    RemovableHandle.next_id = max(RemovableHandle.next_id, hooks)  # or a new hook would replace one that was sent
    return contents, classes


def _receive_files(channel: Channel, connection: Connection, device: torch.device) -> Any:
    descriptions, extents = connection.receive_object()
    files = {which: _map(*description) for which, description in descriptions.items()}
    missing = sorted({which for which, _, _ in extents if files.get(which) is None})
    connection.send_object(missing)
    with ExitStack() as stack:
        for which in missing:
            file = stack.enter_context(closing(_MemoryFile()))
            file.append(content := connection.receive())
            descriptions[which] = file.describe()
            files[which] = _map(*descriptions[which]) or content
        connection.send_object(descriptions)
        channel.barrier(_MAPPING)  # the others can map a file only while it is open
    body, *buffers = (memoryview(files[which])[start : start + size] for which, start, size in extents)
    with without_collecting():
        return pickling.loads(body, pickling.Receiver(device), buffers)


def _digests_of(parts: Sequence[module_globals.Part], *, same_machine: bool) -> list[bytes]:
    files = mapped_files.MappedFiles()

    def essence(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            is_on_own_card = value.is_cuda and value.device.index == torch.cuda.current_device()
            traits = (type(value), value.dtype, value.requires_grad, value.is_cuda, is_on_own_card, vars(value))
            return str(traits), value
        # A mapped file need not be read. For a plain array `reduce` checks that it has not been replaced since.
        if same_machine and value is not None and (reduction := files.reduce(np.asarray(value))) is not NotImplemented:
            return str(reduction[1])
        return value

    return [digest(essence(part.value)) for part in parts]


def _map(path: str, inode: int) -> Any:
    with suppress(OSError, ValueError), open(path, "rb") as file:
        if os.fstat(file.fileno()).st_ino == inode:  # in another process namespace the path means something else
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return None


class _MemoryFile:
    def __init__(self) -> None:
        self._file: Any = None

    def append(self, view: Any) -> int:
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
