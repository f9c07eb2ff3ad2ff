"""The part of our loaders that turns the batches of the user's into `Uncut` ones."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

from torch.utils.data import DataLoader

from lightning_tune_dp._lightning.data.attributes import Attributes
from lightning_tune_dp._lightning.data.collating import Collated
from lightning_tune_dp._lightning.data.loader_copies import for_one_use
from lightning_tune_dp._lightning.data.noise import Noise
from lightning_tune_dp._lightning.data.piece_maker import PieceMaker, as_made
from lightning_tune_dp._lightning.data.pieces import Order, Samples
from lightning_tune_dp._lightning.data.uncut import Uncut
from lightning_tune_dp._ranks.internals import torch_internals


class PieceLoading:
    """For one loader."""

    def __init__(
        self,
        noise: Noise,
        name: object,
        foresee: Callable[[int, bool], list[range]],
        tried: Callable[[], frozenset[str]],
        *,
        pins_noise: bool,
        never_cut: int,
    ) -> None:
        """`foresee` tells which parts of a batch of so many samples this rank is likely to want.

        Its second argument says whether torch collates them. `tried` is for each `Order`. A batch of up to
        `never_cut` samples stays whole in any case.
        """
        self._noise, self._name, self._foresee, self._tried, self._pins_noise = noise, name, foresee, tried, pins_noise
        self.never_cut = never_cut
        self._ordered: deque[Order] = deque()
        """Those whose pieces have not come out of the loader yet."""

    def start_pass(self, loader: DataLoader[Any], key: object = None, *, whole: bool = False) -> dict[str, Any]:
        """Returns what a copy of the loader needs to take orders.

        `key` is that of a pass which others have begun. If `whole`, each batch must be loaded once, and uncut.
        """
        self._attributes = Attributes(loader)
        self._is_in_order = whole or self._attributes.has_an_iterator
        self._maker = PieceMaker(loader, self._noise.device, pins_noise=self._pins_noise, loads_once=whole)
        self.key_of_the_pass, self._positions = key or self._noise.key(self._name), count()
        self._ordered.clear()
        taking_orders = {"dataset": self._maker, "collate_fn": as_made, "worker_init_fn": self._maker.init_worker}
        self._loader = torch_internals.copy_of_loader(loader, **taking_orders, batch_sampler=[])
        return taking_orders

    def order(self, indices: Any, position: int) -> Order:
        """Without workers nothing is gained by loading before the step has chosen its way."""
        items, spans = list(indices) if self._maker.lists_samples else [indices], []
        if self._loader.num_workers:
            spans = [range(len(items))] if self._is_in_order else self._foresee(len(items), self._maker.is_certain)
        self._ordered.append(self._order(items, spans, position))
        return self._ordered[-1]

    def _order(self, items: Sequence[Any], spans: list[range], *place: int) -> Order:
        return Order(items, spans, (self.key_of_the_pass, *place), self._tried())

    def next_ordered(self, loaded: list[Collated]) -> Uncut:
        order = self._ordered.popleft()
        if self._loader.num_workers:
            return Uncut(order, self._load_in_a_worker, self._maker, loaded or None, is_in_order=self._is_in_order)
        return self._to_load_here(order, is_in_order=self._is_in_order)

    def of_samples(self, samples: Samples, rank: int = 0) -> Uncut:
        """`rank` is for samples that only this rank has."""
        return self._to_load_here(self._order(samples, [], next(self._positions), rank))

    def _to_load_here(self, order: Order, *, is_in_order: bool = False) -> Uncut:
        load = partial(self._attributes.load_as_at, now := self._attributes.now(), self._maker.__getitems__)
        return Uncut(order, load, self._maker, settings=now, is_in_order=is_in_order)

    def _load_in_a_worker(self, order: Order) -> Any:
        (loaded,) = for_one_use(self._loader, [order])
        return loaded
