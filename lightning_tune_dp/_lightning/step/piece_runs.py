"""One rank runs its pieces of one batch in turn, so that the user's code is left with what one batch would leave.

Lightning takes the batch through its hooks as ever, but with the first piece in its place, which stays on the host.
Inside the step each piece is moved to the device, passes the hooks that look at a batch, and runs.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device

from lightning_tune_dp._lightning.data import batch_pieces, weights
from lightning_tune_dp._lightning.data.batches import size_of
from lightning_tune_dp._lightning.data.pieces import Piece
from lightning_tune_dp._lightning.effects import joining
from lightning_tune_dp._lightning.effects.appends import Appends
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.effects.record import holds
from lightning_tune_dp._lightning.effects.walk import Kind, Node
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
    def __init__(self, parts: Parts, reach: Reach, fetched: Any, place: tuple[int, int]) -> None:
        """`place` is the loader's number and the batch's."""
        self.reach = reach
        self.keeps_batches = False
        """For an optimizer that runs the step several times."""
        self._parts, self._stage, self._fetched, self._place = parts, reach.stage, fetched, place
        self._appends: Appends | None = None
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
        self._appended: defaultdict[Node, dict[int, list[Any]]] = defaultdict(dict)
        if self._appends is not None:
            self._appends.close()
        self._appends = None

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
        return self._parts.noise.of(kind, self._stage, *self._place, piece.start, generators=self.reach.generators)

    def on_the_device(self, piece: Piece) -> Any:
        batch = copy.deepcopy(piece.batch) if self.keeps_batches else piece.batch
        batch = transfer.run(self._parts.trainer, batch, self._place[0])
        self._parts.piece_hooks.start_piece(batch)
        return batch

    @contextmanager
    def take(self, index: int, metric_share: float, loss_factor: float = 1.0) -> Iterator[PieceRun]:
        """The caller runs the step on the run's batch, and fills in its output and its loss."""
        parts, given = self._parts, self.weights.given
        piece = self.running = self.cut.pieces[index]
        run = PieceRun(piece, self.weights.coefficients[index], given[index] if given else None, self._counters())
        shares = metric_share * piece.samples / (self.samples or 1), metric_share * loss_factor * run.coefficient
        if index == 0 and len(self.cut.pieces) > 1:
            self._appends = Appends(self.reach, lambda node: True)
        with ExitStack() as stack:
            if is_watched := index == 1 and parts.notices.is_time_to_look(f"pieces in {self._stage}"):
                stack.enter_context(repeats.watching(parts, self.reach))
            stack.enter_context(self.noise(self._stage, piece))
            stack.enter_context(parts.logged.holding(run.calls))
            stack.enter_context(replaced(parts.metrics, "piece_shares", shares))
            run.batch = self.on_the_device(piece)
            run.rows = size_of(run.batch) or piece.samples
            yield run
        if self._stage not in parts.piece_hooks.read_the_batch:
            run.batch = None
        elif len(self.cut.pieces) > 1:
            run.batch = move_data_to_device(run.batch, CPU)
        if is_watched and run.loss is not None and piece.samples > 1:
            parts.metrics.look_for(run.loss)
        self.taken.append(run)
        for node, entries in self._appends.take() if self._appends else ():
            if node.kind is Kind.SEQUENCE:
                self._appended[node][index] = entries

    def finish(self, loss_factor: float = 1.0) -> None:
        """After the last piece: what they have logged and appended becomes the batch's."""
        if self.samples:
            logged = [
                piece_values.Logged(run.piece.samples, run.loss, run.coefficient, run.calls, run.rows, run.weight)
                for run in self.taken
            ]
            piece_values.log_once(logged, loss_factor)
        if (appends := self._appends) is None:
            return
        self._appends = None
        appends.close()
        for name in appends.overflowed():  # it may have lost entries that one device would keep
            self._warn_of_entries(name)
        for node, by_piece in self._appended.items():
            entries = [entry for each in by_piece.values() for entry in each]
            are_left_there = holds(list(islice(reversed(node.obj), len(entries))), entries[::-1])
            if are_left_there and all(by_piece.values()) and len(node.obj) != getattr(node.obj, "maxlen", None):
                self._fuse(node, [by_piece.get(index, []) for index in range(len(self.taken))])

    def _fuse(self, node: Node, by_piece: list[list[Any]]) -> None:
        appended = joining.Appended(by_piece, [run.origin for run in self.taken])
        witness = self._parts.witnesses.setdefault((self._stage, node.name), appended)
        fused, is_exact = joining.fuse_pieces(appended, witness)
        for _ in range(sum(map(len, by_piece))):
            node.obj.pop()
        node.obj.extend(fused)
        for log in self.reach.logs:
            log.restate(node.obj, fused)
        if not is_exact:
            self._warn_of_entries(node.name)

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
        outputs, witnesses = [(run.output, run.origin) for run in self.taken], self._parts.witnesses
        if len(outputs) > 1 and (self._stage, "") not in witnesses:
            witnesses[self._stage, ""] = [(move_data_to_device(output, CPU), origin) for output, origin in outputs]
        return joining.join(outputs, witnesses.get((self._stage, ""), []) if len(outputs) > 1 else [], APART)

    def _joined_batch(self) -> Any:
        is_known = self.cut.is_collated_by_torch and not self._parts.hooks.change_the_batch
        return joining.join(
            [(run.batch, run.origin._replace(has_samples_first=is_known)) for run in self.taken], [], APART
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
            return [(with_the_loss(run.output), on_the_device(run.batch)) for run in self.taken]
        return [(with_the_loss(joined) if reads_outputs and self._stage == "train" else outputs, on_the_device(batch))]
