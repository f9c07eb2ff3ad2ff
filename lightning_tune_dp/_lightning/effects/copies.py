"""Saving the state of what has no parts to walk: arrays, random generators, iterators and sealed objects."""

import pickle
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from lightning_tune_dp._lightning.effects.kinds import Kind
from lightning_tune_dp._lightning.effects.walk import Node, elements_in
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.transport.digests import digest


class Saved(NamedTuple):
    """With neither part, a change cannot be seen, and is taken to have happened."""

    copy: Any = None
    mark: bytes | None = None
    """A digest, which shows a change and cannot undo it."""

    @property
    def is_blind(self) -> bool:
        return self.copy is None and self.mark is None

    def digest(self) -> bytes:
        return self.mark or digest(self.copy)

    def holds_for(self, node: Node) -> bool:
        if self.is_blind:
            return False
        return _are_equal_where_they_are(state := state_of(node), self.copy) or self.digest() == digest(state)


def _are_equal_where_they_are(one: Any, other: Any) -> bool:
    """Much faster than two digests, which are still needed where there is a NaN."""
    are_plain = all(type(each) is torch.Tensor and each.layout == torch.strided for each in (one, other))
    return are_plain and (one.dtype, one.device) == (other.dtype, other.device) and torch.equal(one, other)


def has_state(node: Node) -> bool:
    if node.kind is not Kind.ARRAY:
        return node.kind in (Kind.GENERATOR, Kind.ITERATOR, Kind.SEALED)
    if isinstance(array := node.obj, torch.Tensor):
        return not (torch.nn.parameter.is_lazy(array) or array.is_meta or array.is_nested)
    return bool(array.flags.writeable)


def is_small(node: Node) -> bool:
    return node.kind is Kind.GENERATOR or (
        (node.kind is Kind.ARRAY or _is_a_frame(node.obj)) and elements_in(node.obj) <= 2**18
    )


def is_a_large_weight(node: Node) -> bool:
    """A copy of each of those would be a second model."""
    return isinstance(node.obj, torch.nn.Parameter) and node.obj.numel() > 2**22


def state_of(node: Node) -> Any:
    """An array itself, a file's position, and otherwise bytes. None for what cannot be pickled, or will not tell."""
    if isinstance(obj := node.obj, torch.Tensor):
        return (obj.to_local() if isinstance(obj, DTensor) else obj).detach()
    if node.kind is Kind.ARRAY:
        return obj
    with suppress(Exception):
        if node.kind is Kind.OUTSIDE:
            return obj.tell()
        return randomness.state_of(obj) if node.kind is Kind.GENERATOR else pickle.dumps(obj, protocol=5)
    return None


def mark_of(node: Node) -> Saved:
    return Saved() if (state := state_of(node)) is None else Saved(mark=digest(state))


def copy_of(node: Node, *, on_the_host: bool = False) -> Saved:
    if not isinstance(state := state_of(node), torch.Tensor):
        return Saved(state.copy() if node.kind is Kind.ARRAY else state)
    return Saved(state.cpu(), digest(state)) if on_the_host and state.is_cuda else Saved(state.clone())


def put_back(node: Node, copy: Any) -> None:
    """In place wherever that can be done, since there may be several ways to the object."""
    if isinstance(obj := node.obj, torch.Tensor):
        own = state_of(node)
        if (own.shape, own.dtype, own.layout) == (copy.shape, copy.dtype, torch.strided) and 0 not in own.stride():
            own.data.copy_(copy)
        else:
            obj.data = copy.to(own.device, copy=True)
    elif node.kind is Kind.ARRAY:
        obj[...] = copy
    elif node.kind is Kind.GENERATOR:
        randomness.set_state(obj, copy)
    elif node.kind is Kind.OUTSIDE:
        obj.seek(copy)
    else:
        earlier = pickle.loads(copy)
        with suppress(AttributeError, IndexError, TypeError):
            if hasattr(obj, "__setstate__"):
                obj.__setstate__(earlier.__reduce_ex__(4)[2])
            else:
                obj[:] = earlier
        if node.parent is not None and state_of(node) != pickle.dumps(earlier, protocol=5) and not _is_a_frame(obj):
            node.parent.put(node.key, earlier)


def _is_a_frame(obj: Any) -> bool:
    return hasattr(type(obj), "iloc")
