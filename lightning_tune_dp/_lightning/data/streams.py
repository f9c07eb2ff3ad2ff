"""Data that can only be read from start to end: iterable datasets, and iterables that are no DataLoader."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.transport.channel import Channel


def length_of(loader: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(loader)
    return None


def read_in_step(loader: Iterable[Any], channel: Channel) -> Iterator[Any]:
    """Iterate with the same random numbers on every rank, so that a stream that shuffles does so alike on all.

    The seed costs rank 0 the one draw that a DataLoader would take on one device, and nothing more.
    """
    generator = getattr(loader, "generator", None)
    draws = isinstance(loader, torch.utils.data.DataLoader) and generator is None
    with torch.random.fork_rng(devices=[], enabled=not draws):
        seed = randomness.draw_seed()
    stream = randomness.PrivateStream(channel.gather(seed)[0])
    with stream.active():
        iterator = iter(loader)

    def batches() -> Iterator[Any]:
        while True:
            with stream.active():
                taken = list(islice(iterator, 1))
            if not taken:
                return
            yield taken[0]

    return batches()


def starts_alike(batches: Iterator[Any], channel: Channel) -> tuple[bool, Iterator[Any]]:
    """Whether every rank has the same first batch, and so the stream does not shard itself. And the whole stream."""
    first = list(islice(batches, 1))
    return len(set(channel.gather(_fingerprint(first)))) == 1, chain(first, batches)


def _fingerprint(batch: Any) -> bytes:
    digest = hashlib.blake2b()

    class Digester(pickle.Pickler):
        def persistent_id(self, obj: Any) -> Any:
            if isinstance(obj, torch.Tensor):  # the pickle of a tensor holds its address
                flat = obj.detach().to_dense().cpu().contiguous().view(-1)
                return flat.view(torch.uint8).numpy().tobytes()
            return None

    class Sink:
        write = digest.update

    digester = Digester(Sink())
    digester.fast = True  # no memo, which would tell equal objects from identical ones
    with suppress(Exception):  # what was hashed so far still tells most batches apart
        digester.dump(batch)
    return digest.digest()


def size_of(batch: Any) -> int | None:
    """The first dimension of the first array in a batch."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else None
    parts: Iterable[Any]
    if isinstance(batch, Mapping):
        parts = batch.values()
    else:
        parts = batch if isinstance(batch, list | tuple) else getattr(batch, "__dict__", {}).values()
    return next((size for size in map(size_of, parts) if size is not None), None)


def rows_of(batch: Any, rows: range, size: int) -> Any:
    """A batch with only those rows of each array, and of each list of strings or numbers, that has `size` rows."""

    def cut(part: Any) -> Any:
        if isinstance(part, torch.Tensor | np.ndarray):
            return part[rows.start : rows.stop] if part.ndim and len(part) == size else part
        if len(part) == size and all(isinstance(item, str | bytes | int | float) for item in part):
            return part[rows.start : rows.stop]
        items = [rows_of(item, rows, size) for item in part]
        return type(part)(*items) if hasattr(part, "_fields") else type(part)(items)

    return apply_to_collection(batch, (torch.Tensor, np.ndarray, list, tuple), cut, allow_frozen=True)
