"""The random generators of a process: Python's, NumPy's and torch's."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


@dataclass(frozen=True)
class RandomState:
    python: Any
    numpy: Any
    torch_cpu: bytes
    torch_cuda: bytes | None

    @classmethod
    def capture(cls, device: torch.device = CPU) -> "RandomState":
        cuda = torch.cuda.get_rng_state(device).numpy().tobytes() if device.type == "cuda" else None
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes(), cuda)

    def restore(self, device: torch.device = CPU) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(_as_tensor(self.torch_cpu))
        if self.torch_cuda is not None and device.type == "cuda":
            torch.cuda.set_rng_state(_as_tensor(self.torch_cuda), device)


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def diverge(*salt: int) -> None:
    """Reseed each generator from its own state and `salt`, so that whichever of them the user seeded stays seeded."""
    random.seed(_digest(random.getrandbits(64), salt))
    np.random.seed(_digest(np.random.randint(2**31), salt) % 2**32)
    torch.manual_seed(_digest(draw_seed(), salt))


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Takes from torch's generator exactly what a DataLoader takes for the seed of its workers."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def forget_seeds() -> None:
    random.seed()
    np.random.seed()
    torch.manual_seed(random.getrandbits(63))


class PrivateStream:
    """CPU generators of its own, which stand in for those of the process inside `active`."""

    def __init__(self, seed: int) -> None:
        outer = RandomState.capture()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        self._state = RandomState.capture()
        outer.restore()

    @contextmanager
    def active(self) -> Iterator[None]:
        outer = RandomState.capture()
        self._state.restore()
        try:
            yield
        finally:
            self._state = RandomState.capture()
            outer.restore()
