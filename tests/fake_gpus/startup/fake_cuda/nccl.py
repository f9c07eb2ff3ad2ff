"""What NCCL would accept from one process group."""

import os
from datetime import timedelta

import torch.distributed as dist

from . import cards, journal

PATIENCE = timedelta(seconds=30)


class NcclRules:
    def __init__(self, group, store, device_types, bound_card):
        self.rank, self.size = group.rank(), group.size()
        self.store = dist.PrefixStore("fake_nccl", store)
        self.device_types = device_types
        self.bound_card = bound_card
        self.communicators = []  # one card each, oldest first

    def admit(self, places, meets_everyone):
        """Judge a call by where its tensors are: a set of cards, with None for the host."""
        if None in places and "cpu" not in self.device_types:
            journal.fail(RuntimeError("No backend type associated with device type cpu"))
        if len(places) > 1:
            journal.fail(ValueError("Expecting all tensors on the same device"))
        for card in filter(None, places):
            if self.bound_card and card is not self.bound_card:
                text = f"Tensor found on device {card.device} but backend constrained to {self.bound_card.device}"
                journal.fail(dist.DistBackendError(text))
            if meets_everyone:
                self.join(card)

    def barrier_card(self, device_ids):
        if device_ids:
            return cards.get(device_ids[0])
        if self.communicators:
            return self.communicators[0]
        return cards.get(dist.get_rank() % len(cards.visible()))  # NCCL's guess

    def join(self, card):
        """The first collective on a card builds a communicator, and that takes every rank."""
        if card in self.communicators:
            return
        world_rank = dist.get_rank() if dist.is_initialized() else self.rank
        card.open("nccl").note("nccl", f"rank {self.rank} of {self.size}", rank=world_rank, size=self.size)
        owners = {}
        for rank, physical in enumerate(self._exchange(card)):
            if owners.setdefault(physical, rank) != rank:
                text = (
                    f"Duplicate GPU detected : rank {owners[physical]} and rank {rank} both on CUDA device {physical}"
                )
                journal.fail(dist.DistBackendError(f"NCCL error: {text}"))
        self.communicators.append(card)

    def _exchange(self, card):
        seats = [f"communicator{len(self.communicators)}.rank{rank}" for rank in range(self.size)]
        self.store.set(seats[self.rank], f"{card.physical} {os.environ.get('NCCL_HOSTID', '')}".strip())
        if self.communicators:  # the first meeting may be slow to fill; a second that stays empty is a bug
            try:
                self.store.wait(seats, PATIENCE)
            except RuntimeError:
                text = f"NCCL would hang: no other rank followed rank {self.rank} when it changed to {card.device}"
                journal.fail(dist.DistBackendError(text))
        return [self.store.get(seat).decode() for seat in seats]
