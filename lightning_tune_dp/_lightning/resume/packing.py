"""STORED FORMAT: the pickle of a fit's changes, and the file beside Lightning's that holds those of all ranks.

An object that the fit began with is stored as its address, so that the resumed fit's own takes its place.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import nn

from lightning_tune_dp._lightning.effects.record import Record
from lightning_tune_dp._lightning.effects.walk import ABSENT, Node
from lightning_tune_dp._lightning.effects.watch import Watch, kept_by_lightning
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.digests import digest
from lightning_tune_dp._ranks.transport.faithful import Faithful, names_a_card

FILENAME = "lightning_tune_dp_changes.pt"
NOT_FOUND: Any = object()
_OWN_CARD = "own card"


class Packed(NamedTuple):
    body: bytes
    tensors: dict[str, torch.Tensor]
    """By names that are the same on all ranks where the values are."""


class Packing:
    def __init__(self, trainer: Trainer, watch: Watch, record: Record) -> None:
        self._trainer, self._watch, self._record = trainer, watch, record

    def _named(self) -> dict[str, object]:
        named = {"absent": ABSENT, "as it is": NOT_FOUND, **self._watch.roots, **kept_by_lightning(self._trainer)}
        for number, optimizer in enumerate(self._trainer.optimizers):  # Lightning's checkpoint replaces these
            parts = (optimizer.state, optimizer.param_groups, *optimizer.param_groups)
            named |= {f"optimizers[{number}] {index}": part for index, part in enumerate(parts)}
        return named

    def find(self, keys: tuple[Any, ...]) -> Node | None:
        """None for what another config, or a loader that has not been asked for yet, does not have."""
        with suppress(LookupError, TypeError):
            return self._record.nodes.get(id(self._record.find(keys).obj))
        return None

    def dumps(self, moment: str, value: Any) -> Packed:
        file, nodes = io.BytesIO(), self._record.nodes
        tensors: dict[str, torch.Tensor] = {}
        named = {id(obj): name for name, obj in self._named().items() if obj is not None}
        memory = {memory_of(node.obj): node for node in nodes.values() if type(node.obj) in _TENSORS}
        seen: dict[int, tuple[Any, Any]] = {}
        numbers: dict[object, int] = {}

        def reference_to(tensor: torch.Tensor) -> tuple[Any, ...]:
            if type(tensor) not in _TENSORS:
                raise pickle.PicklingError("it is sharded or has no values yet")
            if tensor.numel() and memory_of(tensor) and (base := memory.get(memory_of(tensor))) is not None:
                offset = tensor.storage_offset() - base.obj.storage_offset()
                return "view", base.address.keys, offset, tuple(tensor.shape), tensor.stride()
            tensors[name := f"{moment} {len(tensors)} {digest(tensor)!r}"] = tensor.detach().to("cpu", copy=True)
            traits = tensor.is_cuda, tensor.requires_grad and tensor.is_leaf, type(tensor) is nn.Parameter
            if not (tensor.numel() and memory_of(tensor) and all(tensor.stride())):
                return "tensor", name, *traits, None
            place = numbers.setdefault(memory_of(tensor), len(numbers)), tensor.storage_offset(), tensor.stride()
            return "tensor", name, *traits, place

        class Pickler(Faithful, cloudpickle.Pickler):  # type: ignore[misc]
            known, shares_modules = nodes, True

            def persistent_id(self, obj: Any) -> Any:
                if id(obj) in named or id(obj) in nodes:
                    return ("named", named[id(obj)]) if id(obj) in named else ("held", nodes[id(obj)].address.keys)
                if names_a_card(obj):
                    return "named", _OWN_CARD
                if type(obj) is np.ndarray and id(obj.base) in nodes:
                    raise pickle.PicklingError("it would no longer be a view")
                if issubclass(type(obj), torch.Tensor):
                    return (
                        seen[id(obj)][1] if id(obj) in seen else seen.setdefault(id(obj), (obj, reference_to(obj)))[1]
                    )
                return None

        Pickler(file).dump(value)
        return Packed(file.getvalue(), tensors)

    def can_dump(self, value: Any) -> bool:
        with suppress(Exception):
            return bool(self.dumps("", value))
        return False

    @contextmanager
    def loaded(self, packed: Packed) -> Iterator[Any]:
        """Its tensors go to the card only at the end, so that those which they replace can be freed before."""
        named, find, device = self._named(), self.find, self._trainer.strategy.root_device
        named[_OWN_CARD] = device
        made: dict[str, torch.Tensor] = {}
        for_the_card: list[torch.Tensor] = []
        sharers: defaultdict[int, list[_View]] = defaultdict(list)

        def tensor(name: str, was_on_a_card: bool, requires_grad: bool, is_parameter: bool, place: Any) -> torch.Tensor:
            if name not in made:
                values = packed.tensors[name].clone()
                made[name] = (
                    nn.Parameter(values, requires_grad) if is_parameter else values.requires_grad_(requires_grad)
                )
                for_the_card.extend([made[name]] * was_on_a_card)
                if place is not None:
                    sharers[place[0]].append(_View(made[name], *place[1:]))
            return made[name]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                kind, key, *rest = reference
                if kind in ("named", "tensor"):
                    return named.get(key, NOT_FOUND) if kind == "named" else tensor(key, *rest)
                if (node := find(key)) is None or kind == "held":
                    return NOT_FOUND if node is None else node.obj
                return node.obj.detach().as_strided(rest[1], rest[2], node.obj.storage_offset() + rest[0])

        yield Unpickler(io.BytesIO(packed.body)).load()
        for each in for_the_card:
            each.data = each.data.to(device)
        for views in sharers.values():
            if len(views) > 1:
                _give_one_memory(views)


_TENSORS = (torch.Tensor, nn.Parameter)


class _View(NamedTuple):
    tensor: torch.Tensor
    offset: int
    stride: tuple[int, ...]

    @property
    def end(self) -> int:
        steps = zip(self.tensor.shape, self.stride, strict=True)
        return self.offset + sum((size - 1) * step for size, step in steps) + 1


def _give_one_memory(views: list[_View]) -> None:
    """As a copy of the model and its `state_dict` had, so that a write to one shows in the other."""
    start = min(view.offset for view in views)
    memory = views[0].tensor.new_empty(max(view.end for view in views) - start)
    for tensor, offset, stride in views:
        tensor.data = memory.as_strided(tensor.shape, stride, offset - start).copy_(tensor.data)


def memory_of(tensor: torch.Tensor) -> object:
    return tensor.layout == torch.strided and (tensor.device, tensor.untyped_storage().data_ptr(), tensor.dtype)


def of_all_ranks(own: dict[str, Packed], channel: Channel | None) -> dict[str, Any]:
    """Every rank calls this with its own, by their moments. Rank 0 gets the file's content, with no value twice."""
    bodies = {moment: each.body for moment, each in own.items()}
    tensors = {name: tensor for each in own.values() for name, tensor in each.tensors.items()}
    if channel is None:
        return {"ranks": [bodies], "tensors": tensors}
    known = channel.broadcast({*tensors, *map(digest, bodies.items())}, "comparing what a fit has changed")
    if channel.rank:
        bodies = dict(each for each in bodies.items() if digest(each) not in known)
        tensors = {name: each for name, each in tensors.items() if name not in known}
    everyone = channel.collect((bodies, tensors), "collecting what a fit has changed")
    return {
        "ranks": [bodies for bodies, _ in everyone],
        "tensors": dict(each for _, theirs in everyone for each in theirs.items()),
    }


def of_one_rank(stored: dict[str, Any], rank: int, ranks: int) -> dict[str, Packed]:
    """On another number of ranks, each gets rank 0's."""
    bodies = stored["ranks"][0] | (stored["ranks"][rank] if len(stored["ranks"]) == ranks else {})
    return {
        moment: Packed(body, {name: each for name, each in stored["tensors"].items() if name.startswith(moment)})
        for moment, body in bodies.items()
    }
