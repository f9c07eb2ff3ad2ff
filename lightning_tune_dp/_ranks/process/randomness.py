"""The random generators of a process: Python's, NumPy's and torch's."""

import hashlib
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


@dataclass(frozen=True)
class RandomState:
    python: Any
    numpy: bytes
    torch_cpu: bytes
    torch_cuda: bytes | None

    @classmethod
    def capture(cls, device: torch.device = CPU) -> "RandomState":
        cuda = torch.cuda.get_rng_state(device).numpy().tobytes() if device.type == "cuda" else None
        return cls(
            random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes(), cuda
        )

    def restore(self, device: torch.device = CPU) -> None:
        random.setstate(self.python)
        np.random.set_state(pickle.loads(self.numpy))
        torch.set_rng_state(_as_tensor(self.torch_cpu))
        if self.torch_cuda is not None and device.type == "cuda":
            torch.cuda.set_rng_state(_as_tensor(self.torch_cuda), device)

    def following(self, before: "RandomState", after: "RandomState") -> "RandomState":
        """This state, with each generator that stands where it did `before` moved on to `after`."""
        states = zip(vars(self).values(), vars(before).values(), vars(after).values(), strict=True)
        return RandomState(*(new if own == old else own for own, old, new in states))


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def diverge(*salt: object) -> None:
    """Reseed each generator from its own state and `salt`, so that whichever of them the user seeded stays seeded."""
    random.seed(_digest(random.getrandbits(64), salt))
    np.random.seed(_digest(np.random.randint(2**31), salt) % 2**32)
    torch.manual_seed(_digest(int(torch.empty((), dtype=torch.int64).random_()), salt))


def seed_from_torch() -> int:
    """Follows from the state of torch's generator, and leaves that as it is."""
    return _digest(torch.get_rng_state().numpy().tobytes())


class Seeding:
    def __init__(self, key: object, device: torch.device, generators: Sequence[Any]) -> None:
        self.before = RandomState.capture(device)
        self._own_before = list(map(state_of, generators))
        self._key, self._device, self._generators = key, device, generators

    def seed(self) -> None:
        seed = _digest(self._key)
        random.seed(seed)
        np.random.seed(_digest(seed) % 2**32)
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` takes as long as a small step
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)
        for number, (generator, state) in enumerate(zip(self._generators, self._own_before, strict=True)):
            _seed(generator, _digest(seed, number, _as_bytes(state)))

    def has_drawn(self) -> bool:
        """It starts the numbers over, so it comes last."""
        now = self._states()
        self.seed()
        return now != self._states()

    def _states(self) -> object:
        return RandomState.capture(self._device), [_as_bytes(state_of(each)) for each in self._generators]

    def undo(self) -> None:
        self.before.restore(self._device)
        for generator, state in zip(self._generators, self._own_before, strict=True):
            set_state(generator, state)


@contextmanager
def seeded(key: object, device: torch.device = CPU, generators: Sequence[Any] = ()) -> Iterator[Seeding]:
    """Inside, all numbers follow from the key. Afterwards every generator is where it was."""
    seeding = Seeding(key, device, generators)
    seeding.seed()
    try:
        yield seeding
    finally:
        seeding.undo()


def _as_bytes(state: Any) -> bytes:
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else repr(_as_lists(state)).encode()


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict | tuple):
        return list(map(_as_lists, state.values() if isinstance(state, dict) else state))
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def forget_seeds() -> None:
    random.seed()
    np.random.seed()
    torch.manual_seed(random.getrandbits(63))


def state_of(generator: Any) -> Any:
    """For one of `GENERATORS`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
