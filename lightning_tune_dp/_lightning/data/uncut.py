"""A batch that has been fetched, and is loaded once its step has chosen the pieces."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, cast

from lightning_tune_dp._lightning.data.batches import size_of
from lightning_tune_dp._lightning.data.collating import Collated
from lightning_tune_dp._lightning.data.piece_maker import PieceMaker
from lightning_tune_dp._lightning.data.pieces import Order
from lightning_tune_dp._ranks.process.randomness import RandomState


@dataclass
class Uncut:
    """What our loaders give Lightning in place of a batch. How it is cut may change until its step is over."""

    order: Order
    load: Callable[[Order], Any]
    maker: PieceMaker
    loaded: list[Collated] | None = None
    """The pieces of `order`, from a worker."""
    settings: Sequence[dict[str, Any]] = ()
    """The attributes with which it is loaded."""
    is_in_order: bool = False
    """Its samples depend on those that were loaded before, so it cannot be loaded in parts or twice."""
    has_drawn: bool = False
    is_sorted: bool = False
    """As a rehearsal has shown."""
    _before_the_whole: RandomState | None = None

    @property
    def can_be_cut(self) -> bool:
        return self.maker.lists_samples

    @property
    def is_certain(self) -> bool:
        return self.maker.is_certain

    @property
    def samples(self) -> int:
        return len(self.order.items) if self.can_be_cut or not self.loaded else size_of(self.loaded[0].batch) or 1

    def whole(self) -> Any:
        """A second time it draws the same numbers, and leaves no trace of that."""
        sources = self.maker.device, self.maker.generators
        before, now = self._before_the_whole, RandomState.capture(*sources)
        self._before_the_whole = before or now
        if before is not None:
            before.restore(*sources)
        batch = self.pieces([range(len(self.order.items))])[0].batch
        if before is not None:
            now.restore(*sources)
        return batch

    def pieces(self, spans: list[range]) -> list[Collated]:
        loaded, self.loaded = self.loaded, None
        if loaded is None or spans != self.order.spans:
            loaded = self.load(self.order._replace(spans=spans))
        self.has_drawn |= any(each.has_drawn for each in loaded)
        return loaded

    def to_try(self, spans: list[range], *, with_a_twin: bool) -> list[Collated] | str:
        items: Any = self.order.items
        if with_a_twin:
            items = copy.copy(items)
            items[spans[0][-1]] = items[spans[0][0]]
        made: list[Collated] | str = [Collated(None)]
        with suppress(Exception) if with_a_twin else nullcontext():  # h5py refuses an index that comes twice
            order = self.order._replace(items=items, spans=spans, is_for_a_rehearsal=True)
            made = cast(list[Collated] | str, self.load(order))
        if isinstance(made, str):
            return made
        self.has_drawn |= made[0].has_drawn
        self.is_sorted |= made[0].is_sorted
        return made
