"""Physical cards, as NVML sees them. Asking makes no CUDA context."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import pynvml

GB = 2**30
CONTEXT_GB = 1.0
"""What a process takes of a card outside torch's allocator: CUDA's context, NCCL's buffers, the libraries' handles."""


def cap_gb(fraction: float, total_gb: float) -> float:
    """What a rank may allocate, so that it stays within its share of the card with its context on top."""
    share = fraction * total_gb
    return share if fraction == 1 else max(share - CONTEXT_GB, share / 2)


@dataclass(frozen=True)
class Card:
    index: int
    uuid: str
    name: str
    total_gb: float
    free_gb: float

    def is_called(self, entry: str) -> bool:
        """Whether an entry of `CUDA_VISIBLE_DEVICES`, or an id from Ray, means this card."""
        return entry == str(self.index) or (entry.startswith("GPU-") and self.uuid.startswith(entry))

    def describe_busy(self, room_gb: float) -> str:
        return f"gpu{self.index} is busy, with {room_gb:.1f} of {self.total_gb:.1f} GB free"


def survey() -> list[Card]:
    """Every card of this machine, whatever the mask. Empty where there is no NVIDIA driver."""
    found = []
    with suppress(pynvml.NVMLError), _nvml():
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # one that has fallen off the bus must not hide the others
                found.append(_read(index))
    return found


def called(entry: str) -> Card | None:
    return next((card for card in survey() if card.is_called(entry)), None)


def _started_cuda() -> Any:
    """Another thread may be in the middle of importing it."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "is_initialized", bool)() else None


def reserved_by_torch_gb() -> float:
    """Like the next three, it is about this process and its current card."""
    return cuda.memory_reserved() / GB if (cuda := _started_cuda()) else 0.0


def peak_of_torch_gb() -> float:
    return cuda.max_memory_reserved() / GB if (cuda := _started_cuda()) else 0.0


def forget_peak() -> None:
    if cuda := _started_cuda():
        cuda.reset_peak_memory_stats()


def failed_allocations() -> int:
    """Whether or not the program has caught their errors."""
    return cuda.memory_stats().get("num_ooms", 0) if (cuda := _started_cuda()) else 0


def cuda_of_driver() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports."""
    with suppress(pynvml.NVMLError), _nvml():
        major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
        return major, rest // 10
    return None


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _read(index: int) -> Card:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    except pynvml.NVMLError_NotSupported:  # it uses the host's memory, as the GB10 does
        total, free = psutil.virtual_memory().total, psutil.virtual_memory().available
    return Card(index, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), total / GB, free / GB)


@cache
def label(uuid: str) -> str:
    """ "gpu3" for the card that nvidia-smi lists as 3."""
    return next((f"gpu{card.index}" for card in survey() if card.uuid == uuid), f"gpu{uuid[3:12]}")
