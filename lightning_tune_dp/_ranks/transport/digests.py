"""A few bytes that tell whether a value has changed, or whether two ranks hold equal ones."""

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
    digester = _Digester(SimpleNamespace(write=hasher.update), hasher)
    digester.fast = True  # no memo, which would tell equal objects from identical ones
    with suppress(Exception):  # what was hashed so far still tells most values apart
        digester.dump(value)
    return hasher.digest()


class _Digester(pickle.Pickler):
    def __init__(self, file: Any, hasher: Any) -> None:
        super().__init__(file, protocol=5)
        self._hasher = hasher

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):  # the pickle of a tensor holds its address
            self._hasher.update(b"%d" % zlib.crc32(_bytes_of(obj)))
        elif isinstance(obj, np.ndarray) and not obj.dtype.hasobject:
            self._hasher.update(b"%d" % zlib.crc32(np.ascontiguousarray(obj).reshape(-1).view(np.uint8).data))
        elif isinstance(obj, type | FunctionType) and obj is not str:  # a local one has no importable name
            return str, (obj.__qualname__,)
        else:
            return NotImplemented
        return str, (f"{tuple(obj.shape)} {obj.dtype}",)


def _bytes_of(tensor: torch.Tensor) -> Any:
    tensor = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = tensor.resolve_conj().contiguous().reshape(-1)
    flat = flat if flat.stride() == (1,) else flat.new_empty(flat.shape).copy_(flat)
    if flat.is_cuda and flat.nbytes > 2**20:
        words = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
        rows, rest = words.split([len(words) - len(words) % _ROW, len(words) % _ROW])
        tables = (each.long() for each in rows.view(-1, _ROW).split(4096))  # a few at a time, for the card's memory
        flat = torch.cat([rest.long(), *(table.sum(axis) for table in tables for axis in (0, 1))])
    return flat.cpu().view(torch.uint8).numpy()
