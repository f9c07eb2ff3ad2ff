"""Runs the user's code, tells what it has changed, and puts that back."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.distributed.tensor import DTensor

from lightning_tune_dp._lightning.effects import copies
from lightning_tune_dp._lightning.effects.kinds import Kind
from lightning_tune_dp._lightning.effects.record import Record
from lightning_tune_dp._lightning.effects.walk import Node
from lightning_tune_dp._lightning.effects.watch import Watch

FEW = 7
"""The samples of a rehearsal."""


class Objection(BaseException):
    """Why work cannot be divided. The user's `except Exception` does not stop it."""

    def without_frames(self) -> "Objection":
        """To be kept. The frames of the error behind it hold the activations of the run that has failed."""
        self.__cause__ = self.__context__ = None
        return self.with_traceback(None)


class Inconclusive(Objection):
    """These samples show nothing either way."""


class FailsTogether(Inconclusive):
    """The code has raised an error on all the samples that were tried, before any part of them."""


@contextmanager
def undone(watch: Watch, *, with_weights: bool = True) -> Iterator[Record]:
    """The code is stopped before it touches an object whose changes could not be put back."""
    is_running = False

    def save(node: Node) -> copies.Saved | None:
        if isinstance(node.obj, DTensor) or (isinstance(node.obj, nn.Parameter) and not with_weights):
            return None
        saved = copies.Saved() if node.kind is Kind.ITERATOR else copies.copy_of(node, on_the_host=True)
        if saved.is_blind and is_running:
            raise Objection(f"it uses `{node.name}`, whose changes cannot be seen")
        return None if saved.is_blind else saved

    record = Record(watch, save)
    is_running = True
    try:
        if iterator := next((node for node in record.nodes.values() if node.kind is Kind.ITERATOR), None):
            raise Objection(f"it may use `{iterator.name}`, whose changes cannot be seen")  # no wire guards it
        with watch.of_batch(watch.position or 0):
            yield record
    finally:
        record.undo()


def spans_to_try(rows: int, start: int = 0) -> list[range]:
    """All of a few rows, and two parts of unequal size. Code such as `squeeze()` is spared a single row."""
    first = max(2, 2 * rows // 7) if rows > 3 else 1
    return [range(start, start + rows), range(start, start + first), range(start + first, start + rows)]


def tries(rows: int, piece_size: int | None) -> list[tuple[int, bool]]:
    """How many rows to take, and whether to compare gradients. Each next one is for when the memory has run out."""
    most = min(rows, FEW)
    with_gradients = [(most, True)] if most <= 2 * (piece_size or most) else []
    return [*with_gradients, *((count, False) for count in sorted({most, min(most, 3), 2}, reverse=True))]


def rows_for_hooks(rows: int, piece_size: int | None) -> int:
    """For a second look with gradients, if the first had none and has found hooks on them."""
    return min(rows, FEW, 2 * (piece_size or 1))


def many_rows(rows: int, at_a_time: int, times: int = 4) -> int | None:
    """For a second look, which shows the hardest ten samples or a rare mask. None if it would show nothing new.

    It keeps no activations, and so has room for several times the rows of a training pass.
    """
    many = min(rows, times * at_a_time)
    return many if many > FEW else None
