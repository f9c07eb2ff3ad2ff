"""This rank's pieces of what a loop has fetched, which with several loaders is a collection of batches."""

from typing import Any, NamedTuple

from lightning_utilities.core.apply_func import apply_to_collection

from lightning_tune_dp._lightning.data.batches import Slice, size_of
from lightning_tune_dp._lightning.data.piece_size import WHOLE
from lightning_tune_dp._lightning.data.pieces import Piece, Pieces, Uncut
from lightning_tune_dp._lightning.notices import Notices
from lightning_tune_dp._ranks.transport.channel import Channel


class Cut(NamedTuple):
    pieces: list[Piece]
    """Never empty."""
    slices: list[Slice]
    """For each training loader, how much of its batch this rank has."""
    most: int
    """How many pieces the busiest rank has."""
    largest: int
    can_be_cut: bool
    has_drawn: bool
    is_collated_by_torch: bool


def cut(fetched: Any, size: int | None, channel: Channel, notices: Notices) -> Cut:
    """In training every rank calls this."""
    found: list[Any] = []
    _replace(fetched, found.append)
    uncut = [each.batch if isinstance(each, Slice) else each for each in found]
    if not found:
        return Cut([Piece(fetched, size_of(fetched) or 1, 0)], [], 1, 0, False, False, False)
    most_samples = max((each.samples for each in uncut if isinstance(each, Uncut)), default=1)
    parts = [_pieces_of(each, size, most_samples, channel) for each in found]
    if _has_a_finished_batch(fetched) and any(len(each.own) > 1 for each in parts):
        notices.warn(
            "zipped with finished batches",
            "One of the zipped loaders yields finished batches, which cannot be cut, so such a step runs in one piece. "
            "The result is right, but no smaller than on one device. Give each a DataLoader with a `batch_size`.",
        )
        parts = [_pieces_of(each, WHOLE, most_samples, channel)._replace(can_be_cut=False) for each in found]
    elif size is not None and len({_proportions(each) for each in parts if each.own}) > 1:
        notices.warn(
            "several loaders",
            "The loaders' batches cannot be cut in the same proportions, so such a step runs in one piece. The result "
            "is right, but no faster and no smaller than on one device. Use batch sizes that are multiples of the "
            "number of pieces, with `drop_last=True`.",
        )
        parts = [_pieces_of(each, WHOLE, most_samples, channel)._replace(can_be_cut=False) for each in found]
    slices, most = [], max(len(theirs) for each in parts for theirs in each.sizes)
    for index, each in enumerate(found):
        if isinstance(each, Slice):
            parts[index], own, busiest = _share_out(each, parts[index], channel)
            slices.append(own)
            most = max(most, busiest)
    pieces = []
    for turn in range(max(len(each.own) for each in parts) or 1):
        own_pieces = [each.own[turn] if each.own else Piece(None, 0, 0) for each in parts]
        batches = iter([each.batch for each in own_pieces])
        first = next((each for each in own_pieces if each.samples), own_pieces[0])
        pieces.append(first._replace(batch=_replace(fetched, lambda _: next(batches))))  # noqa: B023
    return Cut(
        pieces,
        slices,
        most,
        max((samples for each in parts for theirs in each.sizes for samples in theirs), default=0),
        any(each.can_be_cut for each in parts),
        any(each.has_drawn for each in uncut if isinstance(each, Uncut)),
        all(isinstance(each, Uncut) and each.is_certain for each in uncut),
    )


def samples_in(fetched: Any) -> int:
    """Of an evaluation batch."""
    found: list[Uncut] = []
    _replace(fetched, found.append)
    return found[0].samples if found else size_of(fetched) or 1


def _replace(fetched: Any, function: Any) -> Any:
    """The collections of a CombinedLoader are plain ones. Anything else is a finished batch, and is not looked into."""
    if isinstance(fetched, Slice | Uncut):
        return function(fetched)
    if not _holds_ours(fetched):
        return fetched
    return apply_to_collection(fetched, (Slice, Uncut), function, allow_frozen=True)


def _holds_ours(value: Any) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, Slice | Uncut) or any(map(_holds_ours, members))


def _has_a_finished_batch(value: Any) -> bool:
    """Beside ours. Each piece would get all of it. None stands for a loader that has run out."""
    if isinstance(value, Slice | Uncut) or not _holds_ours(value):
        return not isinstance(value, Slice | Uncut | None)
    return any(map(_has_a_finished_batch, value.values() if isinstance(value, dict) else value))


def _pieces_of(fetched: Slice | Uncut, size: int | None, most_samples: int, channel: Channel) -> Pieces:
    """The size is that of the largest batch's pieces, and a smaller batch gets as many."""
    batch = fetched.batch if isinstance(fetched, Slice) else fetched
    if isinstance(batch, Uncut):
        return batch.cut(size and max(1, size * batch.samples // most_samples), channel)
    own = [] if batch is None else [Piece(batch, fetched.samples, channel.rank)]
    return Pieces(own, [[1] * len(own)], False)


def _proportions(pieces: Pieces) -> tuple[float, ...]:
    total = sum(map(sum, pieces.sizes))
    return tuple(samples / total for theirs in pieces.sizes for samples in theirs)


def _share_out(fetched: Slice, pieces: Pieces, channel: Channel) -> tuple[Pieces, Slice, int]:
    """Where each rank has data of its own, they tell each other how much."""
    if not isinstance(fetched.batch, Uncut):
        return pieces, fetched, 1
    own, sizes = pieces.own, pieces.sizes
    if fetched.batch.is_this_ranks_alone:
        own = own if fetched.samples else [piece._replace(samples=0) for piece in own[:1]]
        everyone = channel.gather([piece.samples for piece in own], "cutting a batch")
        sizes = [list(filter(None, theirs)) for theirs in everyone]
        if not any(sizes):
            own = []
        elif not all(everyone):
            donor = next(rank for rank, theirs in enumerate(sizes) if theirs)
            lent = channel.gather(own[0] if channel.rank == donor else None, "lending a batch")[donor]
            own = own or [lent._replace(samples=0)]  # type: ignore[union-attr]
    samples = sum(piece.samples for piece in own)
    return pieces._replace(own=own), Slice(None, samples, sum(map(sum, sizes))), max(map(len, sizes))
