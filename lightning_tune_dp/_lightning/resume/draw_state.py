"""All on one rank that decides what is drawn next: every generator, and what the samplers keep for themselves.

It is made of plain values and tensors, so that a checkpoint with one loads under `weights_only`.
"""

import copy
import pickle
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from lightning_tune_dp._lightning.data import collating
from lightning_tune_dp._lightning.data.loaders import original_of
from lightning_tune_dp._lightning.internals import data as lightning_data
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.internals.position import Position
from lightning_tune_dp._ranks.internals import cudnn_dropout
from lightning_tune_dp._ranks.internals.autograd_internals import layers_in
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.process.randomness import RandomState

DrawState = dict[str, Any]
_TWISTER_WORDS = 624
_NAMED_APART = ("python", "numpy", "cuda")


class DrawStates:
    def __init__(self, trainer: Trainer, position: Position) -> None:
        self._trainer, self._position = trainer, position
        self._loaders: dict[str, _Loader] = {}

    def capture(self, *, is_for_steps: bool = False) -> DrawState:
        """Otherwise it is only to start loaders again, and does without cuDNN's large state."""
        loaders, device = self._current_loaders(), self._trainer.strategy.root_device
        if is_for_steps:
            cudnn_dropout.follow(layers_in(self._trainer.lightning_module))
        state = RandomState.capture(device if is_for_steps else randomness.CPU, self._generators(loaders))
        packed = {name: _packed(pickle.loads(each)) for name, each in state.states.items()}
        if device.type == "cuda" and not is_for_steps:
            packed["cuda"] = torch.cuda.get_rng_state(device)
        return {
            **{name: packed.pop(name, None) for name in _NAMED_APART},
            "generators": packed,
            "samplers": {name: loader.changes() for name, loader in loaders.items()},
        }

    def restore(self, saved: DrawState) -> None:
        loaders = self._current_loaders()
        packed = saved["generators"] | {name: saved[name] for name in _NAMED_APART if saved[name] is not None}
        state = RandomState({name: unpacked(each) for name, each in packed.items()})
        state.restore(self._trainer.strategy.root_device, self._generators(loaders))
        for name in loaders.keys() & saved["samplers"].keys():
            loaders[name].change_to(saved["samplers"][name])

    def _current_loaders(self) -> dict[str, "_Loader"]:
        found = {}
        for loop_name, loop in self._position.loops.items():
            for number, loader in enumerate(lightning_data.loaders_of(loop)):
                name, original = f"{loop_name} loader {number}", original_of(loader)
                known = self._loaders.get(name)
                found[name] = known if known is not None and known.original is original else _Loader(original)
        self._loaders = found
        return found

    def _generators(self, loaders: dict[str, "_Loader"]) -> dict[str, Any]:
        return {
            f"{name}, {number}": each
            for name, loader in loaders.items()
            for number, each in enumerate(loader.generators)
        }


class _Loader:
    """A sampler may count its passes, or shuffle a list in place."""

    def __init__(self, original: Any) -> None:
        self.original = original
        samplers = [getattr(original, name, None) for name in ("sampler", "batch_sampler")]
        samplers += [getattr(each, "sampler", None) for each in samplers]
        source = original.dataset if isinstance(original, DataLoader) else original
        keeps_order = isinstance(source, IterableDataset) or source is original
        self._owners = [each for each in (*samplers, source if keeps_order else None) if hasattr(each, "__dict__")]
        self._at_first = [
            {name: _plain_copy(value) for name, value in _order_in(each).items()} for each in self._owners
        ]
        named = (getattr(owner, "generator", None) for owner in (original, *samplers))
        self.generators = [
            *(each for each in named if isinstance(each, randomness.GENERATORS)),
            *collating.generators_among(samplers).values(),
            *collating.generators_in(original).values(),
        ]

    def changes(self) -> list[dict[str, Any]]:
        return [
            {name: _plain(value) for name, value in _order_in(owner).items() if not _is_same(value, first.get(name))}
            for owner, first in zip(self._owners, self._at_first, strict=True)
        ]

    def change_to(self, changes: list[dict[str, Any]]) -> None:
        for owner, first, changed in zip(self._owners, self._at_first, changes, strict=False):
            still_an_order = first.keys() & _order_in(owner).keys()  # an empty list may have filled with samples
            for name, value in ({name: first[name] for name in still_an_order} | changed).items():
                own = vars(owner).get(name)
                if isinstance(own, torch.Tensor) and own.shape == getattr(value, "shape", None):
                    own.copy_(value)  # the user may hold it too
                elif isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor):
                    vars(owner)[name] = value.to(own.device, copy=True)
                elif not _is_same(value, own):
                    vars(owner)[name] = np.array(value) if isinstance(own, np.ndarray) else _plain_copy(value)


def _order_in(owner: object) -> dict[str, Any]:
    """Its numbers, its sequences of whole numbers, and a sampler's weights."""

    def counts(value: Any) -> bool:
        if isinstance(value, np.ndarray | torch.Tensor):
            return value.ndim == 1 and ("int" in str(value.dtype) or isinstance(owner, Sampler))
        if type(value) is list:
            return all(isinstance(item, int | np.integer) for item in value)
        return isinstance(value, int | float | np.integer)

    return {name: value for name, value in vars(owner).items() if counts(value)}


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):  # NumPy would call any on a card different
        return torch.equal(one, other.to(one.device))
    return other is not None and bool(_plain(one) == _plain(other) if np.isscalar(one) else np.array_equal(one, other))


def tensors_among(metrics: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value.detach().clone() for name, value in metrics.items() if isinstance(value, torch.Tensor)}


def _plain_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)


def _plain(value: Any) -> Any:
    if type(value) is list:
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else _plain_copy(value)


def _packed(state: Any) -> Any:
    """A generator's state, with a Mersenne Twister's words as one tensor: `torch.save` makes calls for each number."""
    if isinstance(state, bytes):
        return torch.frombuffer(bytearray(state), dtype=torch.uint8)
    if isinstance(state, tuple | np.ndarray) and len(state) >= _TWISTER_WORDS:
        return torch.from_numpy(np.array(state, dtype=np.int64))
    if isinstance(state, dict):
        return {name: _packed(value) for name, value in state.items()}
    return tuple(map(_packed, state)) if isinstance(state, tuple) else _plain(state)


def unpacked(state: Any) -> bytes:
    return pickle.dumps(_unpacked(state))


def _unpacked(state: Any) -> Any:
    if isinstance(state, torch.Tensor):  # torch's own generators keep bytes
        return state.cpu().numpy().tobytes() if state.dtype == torch.uint8 else tuple(state.tolist())
    if isinstance(state, dict):
        return {name: _unpacked(value) for name, value in state.items()}
    return tuple(map(_unpacked, state)) if isinstance(state, tuple) else state
