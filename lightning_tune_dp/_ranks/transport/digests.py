"""A few bytes that tell whether two ranks hold equal objects."""

import hashlib
import pickle
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch


def digest(value: Any) -> bytes:
    hasher = hashlib.blake2b(digest_size=16)

    class Sink:
        write = hasher.update

    digester = _Digester(Sink())
    digester.fast = True  # no memo, which would tell equal objects from identical ones
    with suppress(Exception):  # what was hashed so far still tells most values apart
        try:
            digester.dump(value)
        finally:
            hasher.update(digester.tensors.digest())
    return hasher.digest()


class _Digester(pickle.Pickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.tensors = hashlib.blake2b()

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):  # the pickle of a tensor holds its address
            flat = obj.detach().to_dense().cpu().contiguous().view(-1)
            self.tensors.update(flat.clone().view(torch.uint8).numpy().tobytes())
            return str(obj.shape)
        if isinstance(obj, type | FunctionType):  # a local one has no importable name
            return obj.__qualname__
        return None
