"""Many small tensors on their way from a loader's worker. Sent one by one, each would keep a file open."""

import io
import pickle
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch


class Parcel(list[Any]):
    """It arrives as a list of the same class."""

    def __copy__(self) -> "Parcel":
        return type(self)(self)

    @cached_property
    def packed(self) -> bytes:
        file = io.BytesIO()
        _Packer(file, pickle.HIGHEST_PROTOCOL).dump(list(self))
        return file.getvalue()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpack, (type(self), self.packed)


class _Packer(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """A row of a large tensor would otherwise take all of that along."""
        if type(obj) is not torch.Tensor:
            return NotImplemented
        with suppress(TypeError, RuntimeError):  # NumPy lacks its type or its layout
            return _as_tensor, (obj.numpy(),)
        return obj.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array)


def _unpack(kind: type, packed: bytes) -> Any:
    return kind(pickle.loads(packed))
