"""Values inside containers and plain objects, each under a path that is the same in every process."""

import copy
from collections.abc import Container, Mapping
from typing import Any

import torch

from lightning_tune_dp._lightning.effects.kinds import Kind, kind_of, slots_of

Path = tuple[Any, ...]


def children(value: Any) -> dict[Any, Any] | None:
    """None for a leaf. torch's pytree would not look into a dataclass or the cache of a language model."""
    kind = kind_of(type(value))
    if kind is Kind.SEQUENCE or kind is Kind.TUPLE:
        return dict(enumerate(value))
    if kind is Kind.MAPPING or (kind is Kind.OBJECT and isinstance(value, Mapping)):
        return dict(value.items())
    if kind is not Kind.OBJECT or callable(value) or hasattr(type(value), "state_dict"):
        return None
    slots = {name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)}
    return dict(getattr(value, "__dict__", {})) | slots


def is_too_deep(path: Path) -> bool:
    """Objects may refer to each other."""
    return len(path) > 10


def below(path: Path, key: Any) -> Path:
    return (*path, key if type(key) in (str, int) else repr(key))


def leaves(value: Any, stop: Container[Path] = (), path: Path = ()) -> dict[Path, Any]:
    """What lies at a path in `stop` counts as a leaf."""
    if path in stop or is_too_deep(path) or (inner := children(value)) is None:
        return {path: value}
    found: dict[Path, Any] = {}
    for key, child in inner.items():
        found |= leaves(child, stop, below(path, key))
    return found


def tensors(value: Any) -> dict[Path, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(value).items() if isinstance(leaf, torch.Tensor)}


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def with_leaves(value: Any, new: Mapping[Path, Any]) -> Any:
    """A copy of only those containers in which something is new."""
    return _rebuilt(value, new, {path[:length] for path in new for length in range(len(path))}, ())


def _rebuilt(value: Any, new: Mapping[Path, Any], on_the_way: set[Path], path: Path) -> Any:
    if path not in on_the_way or (inner := children(value)) is None:
        return new.get(path, value)
    made = {key: _rebuilt(child, new, on_the_way, below(path, key)) for key, child in inner.items()}
    if not (changed := {key: child for key, child in made.items() if child is not inner[key]}):
        return value
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(list(made.values()))
    result = copy.copy(value)
    for key, child in changed.items():
        if hasattr(type(value), "__setitem__") and (isinstance(value, Mapping) or type(key) is int):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result
