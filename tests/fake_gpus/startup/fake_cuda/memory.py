"""Data never leaves the CPU. A storage is "on" a card while it holds a lease there, so all of its views agree."""

from contextlib import suppress

import torch

from . import cards, journal


class Lease:
    """Bytes of one card, given back when the storage that holds the lease dies."""

    LARGE = cards.LARGE

    def __init__(self, card):
        self.card, self.nbytes = card, 0

    def resize(self, nbytes):
        card, growth = self.card, nbytes - self.nbytes
        allowance = int(card.fraction * cards.CAPACITY)
        is_large = abs(growth) >= cards.LARGE
        free = card.free - (card.held_by_other_processes() if is_large else 0)
        if growth > 0 and (growth > free or card.used + growth > allowance):
            card.failures += 1
            text = (
                f"CUDA out of memory. Tried to allocate {growth} bytes. GPU {card.ordinal} has {free} bytes free; "
                f"this process uses {card.used} of the {allowance} allowed."
            )
            journal.fail(torch.OutOfMemoryError(text))
        self.nbytes = nbytes
        card.used += growth
        card.peak = max(card.peak, card.used)
        if is_large:
            card.publish()

    def __del__(self):
        self.card.used -= self.nbytes
        if self.nbytes >= self.LARGE:
            with suppress(Exception):  # Python may be shutting down
                self.card.publish()


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += tensors_in(*value)
        elif isinstance(value, torch.Tensor):
            found.append(value)
    return found


def backing(tensor):
    """The storage behind a tensor, or behind a DTensor's shard. Meta and sparse tensors have none to follow."""
    with torch._C.DisableTorchFunction():
        local = getattr(tensor, "_local_tensor", tensor)
        if local.is_cpu and torch._C._has_storage(local):
            return local.untyped_storage()
    return None


def holder(storage):
    """The card that a storage is on. None means the host."""
    lease = getattr(storage, "fake_lease", None)
    return lease and lease.card


def card_of(tensor):
    return holder(backing(tensor))


def settle(storage, card):
    """Put a new storage on a card. One that has a card already stays there."""
    if storage is not None and holder(storage) is None:
        lease = Lease(card)
        lease.resize(storage.nbytes())
        storage.fake_lease = lease


def _resize_storage(storage, nbytes):
    if holder(storage):
        storage.fake_lease.resize(nbytes)
    return torch._C.StorageBase.resize_(storage, nbytes)


def patch():
    torch.UntypedStorage.resize_ = _resize_storage  # how fully_shard frees gathered parameters
