"""Where one step's batch is cut, and this rank's pieces of it. The cuts move when the pieces must be smaller."""

from typing import Any

from lightning_tune_dp._lightning.data import dealing
from lightning_tune_dp._lightning.data.batch import Batch
from lightning_tune_dp._lightning.data.batches import size_of
from lightning_tune_dp._lightning.data.pieces import Piece
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.rehearsal import borders
from lightning_tune_dp._lightning.step.team import Team


class Cutting:
    def __init__(self, parts: Parts, stage: str, team: Team, batch: Batch) -> None:
        self.loaded: list[Piece] | None = None
        """The pieces that no try has taken yet."""
        self.borders: list[borders.Border] = []
        """Between all ranks' pieces, if a `collate_fn` of the user's has made them."""
        self._parts, self._stage, self._team, self._batch = parts, stage, team, batch
        self._spans: dict[tuple[int | None, int], list[list[range]]] = {}

    @property
    def size(self) -> int | None:
        return size.size(training=self._stage == "train") if (size := self._parts.piece_size) else None

    @property
    def sharers(self) -> Team:
        """Those among whom the pieces are dealt out."""
        return Team(self._parts.call, alone=True) if self._parts.plans[self._stage].runs_in_sequence else self._team

    @property
    def spans(self) -> list[list[range]]:
        """For each rank."""
        if (key := (self.size, self.sharers.size)) not in self._spans:
            self._spans[key] = self._parts.spans(self._batch.samples, key[1], training=self._stage == "train")
        return self._spans[key]

    @property
    def count(self) -> int:
        """Of all ranks' pieces."""
        return sum(map(len, self.spans))

    @property
    def largest(self) -> int:
        return max(len(span) for spans in self.spans for span in spans)

    def load(self) -> list[Piece] | None:
        """None if `collate_fn` has made nothing of one."""
        if self.count == 1:
            whole = self._batch.whole()
            return None if whole is None else [Piece(whole, self._batch.samples, 0)]
        spans, rank = self.spans, self.sharers.rank
        pieces = self._batch.pieces(dealing.own_or_stand_in(spans, rank))
        return pieces if pieces is None or spans[rank] else [pieces[0]._replace(samples=0)]

    def load_on_all_ranks(self) -> bool:
        """Every rank calls this. Returns whether each has pieces that can be run."""
        pieces = self.loaded = self.load()
        has_other_rows = pieces and size_of(pieces[0].batch) != pieces[0].samples > 0
        if has_other_rows and self._parts.hooks.start_a_batch(self._stage):
            pieces = None  # what they log could not be weighed
        everyone = self._team.gather(pieces and borders.outlines_of(pieces), "loading a batch in pieces")
        self.borders = [] if None in everyone else borders.between(everyone)
        return None not in everyone

    def take(self) -> list[Piece] | None:
        """Each try gets its own, since a step may change its batch in place."""
        pieces, self.loaded = self.loaded or self.load(), None
        return pieces

    def whole(self) -> Any:
        loaded = self.loaded
        return loaded[0].batch if loaded and loaded[0].samples == self._batch.samples else self._batch.whole()
