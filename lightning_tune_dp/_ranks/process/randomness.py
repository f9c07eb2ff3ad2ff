"""The random generators of a process: Python's, NumPy's, torch's and cuDNN's."""

import ctypes
import hashlib
import pickle
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_tune_dp._ranks.internals import cudnn_dropout

CPU = torch.device("cpu")
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


Generators = Mapping[Any, Any]
"""The user's own, by any names that are the same on all ranks."""
_NONE: Generators = {}


@dataclass(frozen=True)
class RandomState:
    """Of the process's generators, and of any others that it is given."""

    states: dict[Any, bytes]

    @classmethod
    def capture(cls, device: torch.device = CPU, generators: Generators = _NONE) -> "RandomState":
        return cls({name: state_of(each) for name, each in _all(device, generators).items()})

    def restore(self, device: torch.device = CPU, generators: Generators = _NONE) -> None:
        for name, generator in _all(device, generators).items():
            if name in self.states:
                set_state(generator, self.states[name])

    def following(self, before: "RandomState", after: "RandomState") -> "RandomState":
        """This state, with each generator that stands where it did `before` moved on to `after`."""
        moved = {name: after.states[name] for name, own in self.states.items() if own == before.states[name]}
        return RandomState(self.states | moved)


def _all(device: torch.device, generators: Generators) -> dict[Any, Any]:
    found = {"python": random, "numpy": np.random, "torch": torch.default_generator, **generators}
    return found | {"cuda": device} if device.type == "cuda" else found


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


def seed_torch(key: object, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed := _digest(key))  # `torch.manual_seed` takes as long as a small step
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def seeded(
    key: object, device: torch.device = CPU, generators: Generators = _NONE, *, by_the_key_alone: bool = False
) -> Iterator[Callable[[], bool]]:
    """Inside, all numbers follow from the key, and the user's generators' states. Afterwards each is where it was.

    It gives a function that says whether any has been drawn. That starts the numbers over, so it comes last.
    """
    before, number = RandomState.capture(device, generators), _digest(key)

    def seed() -> None:
        random.seed(number)
        np.random.seed(_digest(number) % 2**32)
        seed_torch(number, device)
        for name, generator in generators.items():
            _seed(generator, _digest(number, name, by_the_key_alone or before.states[name]))

    def has_drawn() -> bool:
        now = RandomState.capture(device, generators)
        seed()
        return now != RandomState.capture(device, generators)

    seed()
    try:
        yield has_drawn
    finally:
        before.restore(device, generators)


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


def state_of(generator: Any) -> bytes:
    """For one of `GENERATORS`, a module that acts as one, or a card. Equal states give equal bytes."""
    if isinstance(generator, torch.Generator):
        return pickle.dumps(_bytes_of(generator.get_state()), 4)
    if isinstance(generator, torch.device):
        return pickle.dumps(_bytes_of(torch.cuda.get_rng_state(generator)) + cudnn_dropout.state_of(generator), 4)
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state, 4)
    if generator is np.random:
        return _state_of_numpy()
    return pickle.dumps(generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False), 4)


def _bytes_of(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), len(state))


_last_of_numpy: dict[bytes, bytes] = {}


def _state_of_numpy() -> bytes:
    """Asking for it takes as long as a small layer, so the answer is kept while the generator's memory is the same."""
    source = np.random.get_bit_generator()  # type: ignore[attr-defined]
    memory = ctypes.string_at(source.ctypes.state_address, 4 * 625) if type(source) is np.random.MT19937 else b""
    if memory not in _last_of_numpy:
        state = np.random.get_state(False)
        if state["has_gauss"] or not memory:  # a normal number that is kept for the next draw is not in that memory
            return pickle.dumps(state, 4)
        _last_of_numpy.clear()
        _last_of_numpy[memory] = pickle.dumps(state, 4)
    return _last_of_numpy[memory]


def set_state(generator: Any, pickled: bytes) -> None:
    if generator is np.random:
        _last_of_numpy.clear()
    if isinstance(state := pickle.loads(pickled), bytes):
        state = torch.frombuffer(bytearray(state), dtype=torch.uint8)
    if isinstance(generator, torch.device):
        size = len(torch.cuda.get_rng_state(generator))
        torch.cuda.set_rng_state(state[:size], generator)
        cudnn_dropout.set_state(generator, _bytes_of(state[size:]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)
