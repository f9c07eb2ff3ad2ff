"""Arrays whose memory is a file's. A rank on the same machine maps that file too, and nothing is copied."""

import bisect
import mmap
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

SMALLEST = 64 * 1024


class Stretch(NamedTuple):
    path: str
    offset: int
    size: int
    is_writable: bool

    def open(self, *, for_torch: bool = False) -> memoryview:
        """torch takes all memory to be writable, so for it a read-only file is mapped copy-on-write."""
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        access = mmap.ACCESS_WRITE if self.is_writable else mmap.ACCESS_COPY if for_torch else mmap.ACCESS_READ
        with open(self.path, "r+b" if self.is_writable else "rb") as file:
            return memoryview(mmap.mmap(file.fileno(), lead + self.size, access=access, offset=self.offset - lead))[
                lead:
            ]


class MappedFiles:
    """Those of this process. Nothing else leads from a tensor back to the `np.memmap` that it was made from."""

    @cached_property
    def _mappings(self) -> list[tuple[int, int, list[str]]]:
        found = []
        with suppress(OSError):  # only Linux has this
            for line in Path("/proc/self/maps").read_text().splitlines():
                span, *fields = line.split(maxsplit=5)
                if fields[0].endswith("s") and len(fields) == 5 and not fields[4].startswith("/dev/shm/torch_"):
                    start, end = (int(address, 16) for address in span.split("-"))
                    found.append((start, end, fields))
        return found

    def holding(self, address: int, size: int) -> Stretch | None:
        """A private mapping, such as `mode="c"` makes, may differ from its file, and is not found."""
        if size < SMALLEST or not (index := bisect.bisect(self._mappings, address, key=lambda each: each[0])):
            return None
        start, end, (permissions, offset, _, inode, path) = self._mappings[index - 1]
        with suppress(OSError):  # it has been deleted
            if address + size <= end and os.stat(path).st_ino == int(inode):
                return Stretch(path, int(offset, 16) + address - start, size, "w" in permissions)
        return None

    def reduce(self, array: np.ndarray[Any, Any]) -> Any:
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.filename and array.mode != "c":
            mode, order = "r" if array.mode == "r" else "r+", "F" if np.isfortran(array) else "C"
            return np.memmap, (array.filename, array.dtype, mode, array.offset, array.shape, order)
        if array.flags.owndata or array.dtype.hasobject or not array.size:
            return NotImplemented
        reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
        behind, size = -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + array.itemsize
        if (stretch := self.holding(array.ctypes.data - behind, size)) is None:
            return NotImplemented
        return _array, (stretch, type(array), array.shape, array.dtype, behind, array.strides)


def _array(stretch: Stretch, kind: type, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, stretch.open(), offset, strides).view(kind)
