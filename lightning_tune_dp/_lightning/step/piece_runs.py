"""One rank runs its pieces of one batch in turn, so that the user's code is left with what one batch would leave.

Lightning takes the batch through its hooks as ever, but with the first piece in its place, which stays on the host.
Inside the step each piece is moved to the device, passes the hooks that look at a batch, and runs.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device

from lightning_tune_dp._lightning.data import batch_pieces, weights
from lightning_tune_dp._lightning.data.batches import size_of
from lightning_tune_dp._lightning.data.pieces import Piece
from lightning_tune_dp._lightning.effects import joining
from lightning_tune_dp._lightning.effects.bookmark import Holders
from lightning_tune_dp._lightning.internals import transfer
from lightning_tune_dp._lightning.step import repeats
from lightning_tune_dp._lightning.step.logged import piece_values
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.piece_hooks import WHAT_CAN_BE_JOINED
from lightning_tune_dp._ranks.process.randomness import CPU
from lightning_tune_dp._upstream import replaced

APART = object()
"""Stands for outputs that cannot be joined."""


@dataclass
class PieceRun:
    """What one piece has left."""

    piece: Piece
    coefficient: float
    weight: float | None
    counters: set[int]
    batch: Any = None
    rows: int = 1
    output: Any = None
    loss: torch.Tensor | None = None
    calls: list[piece_values.Held] = field(default_factory=list)

    @property
    def origin(self) -> joining.Origin:
        means = [call.number for call in self.calls if call.reduction == "mean" and call.number is not None]
        return joining.Origin(self.piece.samples, self.loss, self.coefficient, means, self.counters)


class PieceRuns:
    def __init__(self, parts: Parts, holders: Holders, stage: str, fetched: Any, place: tuple[int, int]) -> None:
        """`place` is the loader's number and the batch's."""
        self.holders = holders
        self.keeps_batches = False
        """For an optimizer that runs the step several times."""
        self._parts, self._stage, self._fetched, self._place = parts, stage, fetched, place
        self.cut_anew()

    def cut_anew(self) -> None:
        """In training every rank calls this."""
        parts, training = self._parts, self._stage == "train"
        size = parts.piece_size.size(training=training) if parts.piece_size else None
        self.cut = batch_pieces.cut(self._fetched, size, parts.channel, parts.notices)
        parts.noise.drawn_by_data |= self.cut.has_drawn
        pieces = self.cut.pieces
        is_weighed = (training or (len(pieces) > 1 and self._stage != "predict")) and pieces[0].batch is not None
        self.weights = weights.weigh(
            pieces,
            parts.loss_weight if is_weighed else None,
            (lambda own: sum(parts.channel.gather(own, "weighing a batch"))) if training else float,
        )
        self.samples = sum(piece.samples for piece in pieces)
        self.start_over()

    def start_over(self) -> None:
        self.taken: list[PieceRun] = []
        self.running = self.cut.pieces[0]
        self._lists = [self.holders.lists()] if len(self.cut.pieces) > 1 else []

    @contextmanager
    def in_lightnings_hands(self) -> Iterator[Any]:
        """Yields what Lightning is to take for the batch."""
        with (
            transfer.skipped(self._parts.trainer),
            self._parts.piece_hooks.of_a_batch(self._for_the_end),
            replaced(self._parts.logged, "piece_sizes", self._sizes),
        ):
            yield self.cut.pieces[0].batch

    def _sizes(self) -> list[tuple[int, int]]:
        return [(size_of(piece.batch) or piece.samples, piece.samples) for piece in self.cut.pieces if piece.samples]

    def noise(self, kind: str, piece: Piece) -> Any:
        return self._parts.noise.of(kind, self._stage, *self._place, piece.start, generators=self.holders.generators)

    def on_the_device(self, piece: Piece) -> Any:
        batch = copy.deepcopy(piece.batch) if self.keeps_batches else piece.batch
        batch = transfer.run(self._parts.trainer, batch, self._place[0])
        self._parts.piece_hooks.start_piece(batch)
        return batch

    @contextmanager
    def take(self, index: int, metric_share: float, loss_factor: float = 1.0) -> Iterator[PieceRun]:
        """The caller runs the step on the turn's batch, and fills in its output and its loss."""
        parts, given = self._parts, self.weights.given
        piece = self.running = self.cut.pieces[index]
        turn = PieceRun(piece, self.weights.coefficients[index], given[index] if given else None, self._counters())
        shares = metric_share * piece.samples / (self.samples or 1), metric_share * loss_factor * turn.coefficient
        with ExitStack() as stack:
            if is_watched := index == 1 and parts.notices.is_time_to_look(f"pieces in {self._stage}"):
                stack.enter_context(repeats.watching(parts, self._stage))
            stack.enter_context(self.noise(self._stage, piece))
            stack.enter_context(parts.logged.holding(turn.calls))
            stack.enter_context(replaced(parts.metrics, "piece_shares", shares))
            turn.batch = self.on_the_device(piece)
            turn.rows = size_of(turn.batch) or piece.samples
            yield turn
        if self._stage not in parts.piece_hooks.read_the_batch:
            turn.batch = None
        elif len(self.cut.pieces) > 1:
            turn.batch = move_data_to_device(turn.batch, CPU)
        if is_watched and turn.loss is not None and piece.samples > 1:
            parts.metrics.look_for(turn.loss)
        self.taken.append(turn)
        if self._lists:
            self._lists.append(self.holders.lists())

    def finish(self, loss_factor: float = 1.0) -> None:
        """After the last piece: what they have logged and appended becomes the batch's."""
        if self.samples:
            logged = [
                piece_values.Logged(turn.piece.samples, turn.loss, turn.coefficient, turn.calls, turn.rows, turn.weight)
                for turn in self.taken
            ]
            piece_values.log_once(logged, loss_factor)
        for key, (name, items, _, last) in self._lists[-1].items() if self._lists else ():
            edges = [lists[key].length if key in lists else 0 for lists in self._lists]
            if edges[-1] == getattr(items, "maxlen", None):  # it may have lost entries that one device would keep
                if key not in self._lists[0] or self._lists[0][key].last is not last:
                    self._warn_of_entries(name)
            elif edges[0] < edges[-1] and edges == sorted(edges):
                self._fuse(name, items, edges)

    def _fuse(self, name: str, items: Any, edges: list[int]) -> None:
        added = [items.pop() for _ in range(edges[-1] - edges[0])][::-1]
        by_piece = [added[start - edges[0] : end - edges[0]] for start, end in pairwise(edges)]
        appended = joining.Appended(by_piece, [turn.origin for turn in self.taken])
        fused, is_exact = joining.fuse_pieces(appended, self._parts.witnesses.setdefault((self._stage, name), appended))
        items.extend(fused)
        if not is_exact:
            self._warn_of_entries(name)

    def _warn_of_entries(self, name: str) -> None:
        self._parts.notices.warn_of(
            [name],
            f"{{}} holds an entry for each piece, where one device would have one for the batch. {WHAT_CAN_BE_JOINED}",
        )

    def _counters(self) -> set[int]:
        trainer = self._parts.trainer
        return {*self._place, trainer.current_epoch, trainer.global_step, trainer.fit_loop.epoch_loop.batch_idx}

    def joined_outputs(self) -> Any:
        """`APART` if they cannot be."""
        outputs, witnesses = [(turn.output, turn.origin) for turn in self.taken], self._parts.witnesses
        if len(outputs) > 1 and (self._stage, "") not in witnesses:
            witnesses[self._stage, ""] = [(move_data_to_device(output, CPU), origin) for output, origin in outputs]
        return joining.join(outputs, witnesses.get((self._stage, ""), []) if len(outputs) > 1 else [], APART)

    def _joined_batch(self) -> Any:
        is_known = self.cut.is_collated_by_torch and not self._parts.hooks.change_the_batch
        return joining.join(
            [(turn.batch, turn.origin._replace(has_samples_first=is_known)) for turn in self.taken], [], APART
        )

    def _for_the_end(self, outputs: Any, reads_outputs: bool, reads_batch: bool) -> list[tuple[Any, Any]]:
        def on_the_device(batch: Any) -> Any:
            return move_data_to_device(batch, self._parts.call.device) if len(self.taken) > 1 else batch

        def with_the_loss(output: Any) -> Any:
            return outputs | output if self._stage == "train" and outputs else output

        if not self.taken:
            return [(outputs, self.cut.pieces[0].batch)]
        batch = self._joined_batch() if reads_batch else None
        joined = self.joined_outputs() if reads_outputs else None
        if batch is APART or joined is APART:
            return [(with_the_loss(turn.output), on_the_device(turn.batch)) for turn in self.taken]
        return [(with_the_loss(joined) if reads_outputs and self._stage == "train" else outputs, on_the_device(batch))]
