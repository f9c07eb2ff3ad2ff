"""A few bytes that tell whether a value has changed, or whether two ranks hold equal ones."""

import ctypes
import hashlib
import pickle
import zlib
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

_ROW = 1021
"""A large tensor is summed where it lies, as a table with so many columns. A prime, so that moved values show."""


def digest(value: Any) -> bytes:
    hasher = hashlib.blake2b(digest_size=16)
    with suppress(Exception):  # what was hashed so far still tells most values apart
        if _is_an_array(value):  # a dataset may have a million, and a pickler takes longer to make than one to read
            return _digest_of_array(value)
        digester = _Digester(SimpleNamespace(write=hasher.update), protocol=5)
        digester.fast = True  # no memo, which would tell equal objects from identical ones
        digester.dump(value)
    return hasher.digest()


class _Digester(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if _is_an_array(obj):  # the pickle of a tensor holds its address
            return str, (_digest_of_array(obj),)
        if isinstance(obj, type | FunctionType) and obj is not str:  # a local one has no importable name
            return str, (obj.__qualname__,)
        if (type(obj).__module__, type(obj).__name__) == ("tokenizers", "Encoding"):  # a pair's pickle has no one order
            return str, (str((obj.ids, obj.type_ids, obj.offsets)),)
        return NotImplemented


def _is_an_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject)


def _digest_of_array(array: Any) -> bytes:
    is_numpy = isinstance(array, np.ndarray)
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data if is_numpy else _bytes_of(array)
    return f"{zlib.crc32(content)} {tuple(array.shape)} {array.dtype}".encode()


def _bytes_of(tensor: torch.Tensor) -> Any:
    if tensor.is_quantized or tensor.layout != torch.strided:
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    is_large = flat.nbytes > 2**20 and (flat.is_cuda or flat.is_cpu) and flat.data_ptr()
    return _sums_of(flat) if is_large else memory_behind(flat.cpu())


def _sums_of(flat: torch.Tensor) -> bytes:
    """The same on a card as on the host, so that a tensor which has only been moved counts as unchanged."""
    kind = {1: "uint8", 2: "int16"}.get(flat.element_size(), "int32")
    words: Any = flat.view(-1).view(getattr(torch, kind)) if flat.is_cuda else np.frombuffer(memory_behind(flat), kind)
    library: Any = torch if flat.is_cuda else np  # on the host torch takes several times as long
    end = len(words) - len(words) % _ROW
    starts = range(0, end, size := 4096 * _ROW)  # a few rows at a time, for the card's memory
    tables = [words[start : min(start + size, end)].reshape(-1, _ROW) for start in starts] + [words[None, end:]]
    sums = library.concatenate([table.sum(axis, dtype=library.int64) for table in tables for axis in (0, 1)])
    return bytes(memory_behind(sums.cpu()) if flat.is_cuda else sums)


def memory_behind(flat: torch.Tensor) -> Any:
    """Of a contiguous tensor on the host. After `numpy()` it could no longer be resized."""
    if not flat.data_ptr():  # it is empty, or a subclass that keeps its values elsewhere
        return b""
    content = (ctypes.c_ubyte * flat.nbytes).from_address(flat.data_ptr())
    content.owner = flat  # type: ignore[attr-defined]
    return content
