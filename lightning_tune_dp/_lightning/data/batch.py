"""What a loop has fetched for one step, which with several loaders is a collection of batches."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection

from lightning_tune_dp._lightning.data import in_order
from lightning_tune_dp._lightning.data.batches import Slice, size_of
from lightning_tune_dp._lightning.data.collating import Collated
from lightning_tune_dp._lightning.data.pieces import Finished, Piece
from lightning_tune_dp._lightning.data.uncut import Uncut

_OURS = (Slice, Uncut, Finished)


class Batch:
    def __init__(self, fetched: Any) -> None:
        self._fetched, self._parts = fetched, list(_members(fetched))
        counts = [each.samples if isinstance(each, _OURS) else size_of(each) or 1 for each in self._parts]
        self.samples = max(counts, default=1)
        self.is_this_ranks_own = any(isinstance(each, Slice) for each in self._parts)
        self.why_it_cannot_be_cut = ""
        if not (self._parts and all(isinstance(each, Uncut) and each.can_be_cut for each in self._parts)):
            self.why_it_cannot_be_cut = "the loader yields finished batches"
        elif any(each.is_in_order for each in self._parts):
            self.why_it_cannot_be_cut = in_order.REASON
        elif len(set(counts)) > 1:
            self.why_it_cannot_be_cut = "the loaders' batches differ in size"

    @property
    def is_collated_by_torch(self) -> bool:
        return all(each.is_certain for each in self._parts)

    @property
    def is_sorted(self) -> bool:
        return any(isinstance(each, Uncut) and each.is_sorted for each in self._parts)

    @property
    def settings(self) -> list[dict[str, Any]]:
        return [table for each in self._parts if isinstance(each, Uncut) for table in each.settings]

    @property
    def has_drawn(self) -> bool:
        return any(isinstance(each, Uncut) and each.has_drawn for each in self._parts)

    def with_each(self, function: Callable[[Any], Any]) -> Any:
        """The same collection, with what the function makes of each loader's batch."""
        if isinstance(self._fetched, _OURS):
            return function(self._fetched)
        if not _holds_ours(self._fetched):
            return self._fetched
        return apply_to_collection(self._fetched, _OURS, function, allow_frozen=True)

    def whole(self) -> Any:
        """Each time anew, since a step may change its batch in place."""
        return self.with_each(lambda each: each.whole() if isinstance(each, Uncut) else each.batch)

    def pieces(self, spans: list[range]) -> list[Piece] | None:
        """None if `collate_fn` has made nothing of one."""
        return self._zipped([each.pieces(spans) for each in self._parts], spans)

    def to_try(self, spans: list[range], *, with_a_twin: bool = False) -> list[Piece] | str | None:
        """For a rehearsal. A text says what speaks against collating in parts. A twin is the first sample, as last."""
        made = [each.to_try(spans, with_a_twin=with_a_twin) for each in self._parts]
        return next((each for each in made if isinstance(each, str)), None) or self._zipped(made, spans)

    def _zipped(self, made: Sequence[Sequence[Collated]], spans: list[range]) -> list[Piece] | None:
        if any(each.batch is None for of_a_loader in made for each in of_a_loader):
            return None
        return list(map(self._piece, zip(*made, strict=True), spans))

    def _piece(self, of_each_loader: Sequence[Collated], span: range) -> Piece:
        remaining, outline = iter(of_each_loader), frozenset[str]().union(*(each.outline for each in of_each_loader))
        return Piece(self.with_each(lambda _: next(remaining).batch), len(span), span.start, outline)


def _members(value: Any) -> list[Any]:
    """The collections of a CombinedLoader are plain ones. None stands for a loader that has run out."""
    if isinstance(value, _OURS) or not _holds_ours(value):
        return [] if value is None else [value]
    return [each for inner in (value.values() if isinstance(value, dict) else value) for each in _members(inner)]


def _holds_ours(value: Any) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, _OURS) or any(map(_holds_ours, members))
