"""NumPy arrays that share memory with each other or with a tensor. A pickle would make each a copy of its own."""

from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_tune_dp._ranks.transport import pickling

Block = np.ndarray[Any, Any] | torch.UntypedStorage


class _Extent(NamedTuple):
    start: int
    end: int
    size: int
    block: Block


def key_of(block: Block) -> Hashable:
    if isinstance(block, np.ndarray):
        return _address(block), block.shape, block.strides, block.dtype
    return block.data_ptr(), block.nbytes()


class Overlaps:
    def __init__(self) -> None:
        self._extents: dict[Hashable, _Extent] = {}

    def note(self, block: Block) -> None:
        if isinstance(block, torch.UntypedStorage):
            start, size = block.data_ptr(), block.nbytes()
            self._extents[key_of(block)] = _Extent(start, start + size, size, block)
        elif block.size and block.flags.writeable and not block.dtype.hasobject:
            reaches = [(length - 1) * stride for length, stride in zip(block.shape, block.strides, strict=True)]
            start = _address(block) + sum(reach for reach in reaches if reach < 0)
            end = start + sum(map(abs, reaches)) + block.itemsize
            self._extents[key_of(block)] = _Extent(start, end, block.nbytes, block)

    def reductions(self) -> dict[Hashable, Any]:
        """For those that overlap, as views of one array. Two columns of a wide table are not worth all of it."""
        runs: list[list[_Extent]] = []
        end = 0
        for extent in sorted(self._extents.values(), key=lambda each: each.start):
            if extent.start >= end:
                runs.append([])
            runs[-1].append(extent)
            end = max(end, extent.end)
        found: dict[Hashable, Any] = {}
        for run in runs:
            start, size = run[0].start, max(each.end for each in run) - run[0].start
            has_an_array = any(isinstance(each.block, np.ndarray) for each in run)
            if len(run) > 1 and has_an_array and size <= 2 * sum(each.size for each in run):
                layout = {"data": (start, False), "shape": (size,), "typestr": "|u1", "version": 3}
                whole = np.asarray(SimpleNamespace(__array_interface__=layout, owners=run))
                found |= {key_of(each.block): _reduce(each.block, whole, start) for each in run}
        return found


def _address(array: np.ndarray[Any, Any]) -> int:
    return int(array.__array_interface__["data"][0])


def _reduce(block: Block, whole: np.ndarray[Any, Any], start: int) -> Any:
    if isinstance(block, np.ndarray):
        return np.ndarray, (block.shape, block.dtype, whole, _address(block) - start, block.strides)
    return _storage_in, (whole, block.data_ptr() - start, block.nbytes())


def _storage_in(whole: np.ndarray[Any, Any], start: int, size: int) -> torch.TypedStorage:
    return pickling.storage_of(whole[start : start + size], was_on_gpu=False)
