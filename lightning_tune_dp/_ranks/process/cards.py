"""Physical cards, as NVML sees them. Asking makes no CUDA context."""

from dataclasses import dataclass
from functools import cache

import pynvml

GB = 2**30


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
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        return [_read(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []
    finally:
        pynvml.nvmlShutdown()


def _read(index: int) -> Card:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    return Card(index, uuid, name, memory.total / GB, memory.free / GB)


@cache
def label(uuid: str) -> str:
    """ "gpu3" for the card that nvidia-smi lists as 3."""
    return next((f"gpu{card.index}" for card in survey() if card.uuid == uuid), f"gpu{uuid[3:12]}")
