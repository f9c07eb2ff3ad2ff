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
"""A large tensor on a card is summed there, as a table with so many columns. A prime, so that moved values show."""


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
    if flat.is_cuda and flat.nbytes > 2**20:
        words = flat.view(-1).view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
        rows, rest = words.split([len(words) - len(words) % _ROW, len(words) % _ROW])
        tables = (each.long() for each in rows.view(-1, _ROW).split(4096))  # a few at a time, for the card's memory
        flat = torch.cat([rest.long(), *(table.sum(axis) for table in tables for axis in (0, 1))])
    return memory_behind(flat.cpu())


def memory_behind(flat: torch.Tensor) -> Any:
    """Of a contiguous tensor on the host. After `numpy()` it could no longer be resized."""
    if not flat.data_ptr():  # it is empty, or a subclass that keeps its values elsewhere
        return b""
    content = (ctypes.c_ubyte * flat.nbytes).from_address(flat.data_ptr())
    content.owner = flat  # type: ignore[attr-defined]
    return content
