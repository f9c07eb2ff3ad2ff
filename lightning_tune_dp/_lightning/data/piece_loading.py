"""The part of our loaders that turns the batches of the user's into `Uncut` ones."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_tune_dp._lightning.data import dealing, pieces
from lightning_tune_dp._lightning.data.collating import Collated
from lightning_tune_dp._lightning.data.noise import PieceNoise
from lightning_tune_dp._lightning.data.piece_size import PieceSize
from lightning_tune_dp._lightning.data.pieces import Order, PieceMaker, Samples, Uncut
from lightning_tune_dp._ranks.internals import torch_internals


class PieceLoading:
    """For one loader."""

    def __init__(self, piece_size: PieceSize, noise: PieceNoise, name: object, rank: int, *, training: bool) -> None:
        self._piece_size, self._noise, self._name, self._rank, self._training = piece_size, noise, name, rank, training
        self._ordered: deque[Order] = deque()
        """Those whose pieces have not come out of the loader yet."""

    def start_pass(self, loader: DataLoader[Any], dealer: dealing.Dealer, key: object = None) -> dict[str, Any]:
        """Returns what a copy of the loader needs to take orders. `key` is that of a pass which others have begun."""
        self._loader, self._dealer, self._maker = loader, dealer, PieceMaker(loader)
        self.key_of_the_pass, self._positions = key or self._noise.key(self._name), count()
        self._ordered.clear()
        return self._taking_orders()

    def _taking_orders(self) -> dict[str, Any]:
        return {"dataset": self._maker, "collate_fn": pieces.as_made, "worker_init_fn": self._maker.init_worker}

    def order(self, indices: Any, position: int) -> Order:
        items = list(indices) if self._maker.lists_samples else [indices]
        plan = self._dealer.pieces(len(items), self._piece_size.size(training=self._training))
        spans = dealing.own_or_stand_in(plan, self._rank if self._dealer.ranks > 1 else 0)
        self._ordered.append(self._order(items, spans, position))
        return self._ordered[-1]

    def _order(self, items: Sequence[Any], spans: list[range], *place: int) -> Order:
        return Order(items, spans, (self.key_of_the_pass, *place), self._noise.watches(self._name))

    def next_ordered(self, loaded: list[Collated]) -> Uncut:
        maker = self._maker
        return Uncut(
            self._ordered.popleft(), self._load_again, self._dealer, maker.is_certain, maker.lists_samples, loaded
        )

    def of_samples(self, samples: Samples, *, alone: bool = False) -> Uncut:
        order = self._order(samples, [], next(self._positions), self._rank if alone else 0)
        dealer = replace(self._dealer, ranks=1) if alone else self._dealer
        return Uncut(order, self._maker.__getitems__, dealer, self._maker.is_certain, is_this_ranks_alone=alone)

    def _load_again(self, order: Order) -> list[Collated]:
        """In a worker if the user has any, since the dataset may count on `worker_init_fn`."""
        options = {"num_workers": min(self._loader.num_workers, 1), "persistent_workers": False}
        attributes = self._taking_orders() | options | {"batch_sampler": [order], "generator": torch.Generator()}
        loader = torch_internals.copy_of_loader(self._loader, **attributes)
        (loaded,) = loader
        return loaded  # type: ignore[no-any-return]
