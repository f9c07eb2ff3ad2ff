"""A tensor that is saved, pickled or queued remembers its ordinal, which may be another card for the receiver."""

import pickle
from multiprocessing.reduction import ForkingPickler

import torch
from torch import serialization
from torch.multiprocessing import reductions

from . import cards, memory


def _untyped(storage):
    return storage._untyped_storage if isinstance(storage, torch.TypedStorage) else storage


def _tag(storage):
    card = memory.holder(_untyped(storage))
    return card and str(card.device)


def _restore(storage, location):
    if location.partition(":")[0] != "cuda":
        return None
    card = cards.get(serialization._validate_device(location, "cuda").index).open("load")
    if memory.holder(_untyped(storage)) is card:
        return storage
    copy = storage.clone()
    memory.settle(_untyped(copy), card)
    return copy


def _reduce_for_queue(tensor):
    if memory.card_of(tensor):  # shared memory would drop the lease; plain pickle goes through _tag and _restore
        return pickle.loads, (pickle.dumps(tensor),)
    return reductions.reduce_tensor(tensor)


def patch():
    serialization.register_package(1, _tag, _restore)  # ahead of torch's CPU entry, which would claim every storage
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, _reduce_for_queue)
