"""How much memory one rank has used in a call, and how fast it trains."""

import re
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from lightning_tune_dp._ranks.process.cards import GB


class Meter:
    def __init__(self, device: torch.device, *, restart_peak: bool) -> None:
        """`restart_peak` is for trials, where the peak of an earlier one in this process must not count."""
        self._device = device
        self._samples = self._forgotten_peak = 0
        self._since = time.perf_counter()
        self.batch_size: int | None = None
        if restart_peak and device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        elif restart_peak:
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")

    def count(self, samples: int) -> None:
        self._samples += samples
        self.batch_size = samples or self.batch_size

    def read(self) -> tuple[float, float | None]:
        """Peak memory in GB, and samples a second since the last reading, if any have ever been counted."""
        now = time.perf_counter()
        speed = None if self.batch_size is None else self._samples / (now - self._since)
        self._samples, self._since = 0, now
        return self._peak_bytes() / GB, speed

    def forget_a_failed_try(self) -> None:
        """It has filled the card, so that torch's peaks no longer say what a step needs. `read` still counts it."""
        if self._device.type == "cuda":
            self._forgotten_peak = self._peak_bytes()
            torch.cuda.reset_peak_memory_stats(self._device)

    def _peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return max(torch.cuda.max_memory_allocated(self._device), self._forgotten_peak)
        with suppress(OSError):
            if match := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
                return int(match[1]) * 1024
        return int(psutil.Process().memory_info().rss)
