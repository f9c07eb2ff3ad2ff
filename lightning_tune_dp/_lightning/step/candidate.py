"""Runs a step on a part of its batch, and gathers all that it gives, logs and appends. None of that takes effect."""

import zlib
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from lightning_tune_dp._lightning.data.batches import size_of
from lightning_tune_dp._lightning.data.pieces import Piece
from lightning_tune_dp._lightning.effects import optimizer_settings
from lightning_tune_dp._lightning.effects.glance import Glance
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.internals import results, transfer
from lightning_tune_dp._lightning.step import loss_weight
from lightning_tune_dp._lightning.step.held import Held
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.rehearsal import calm, graph, tracing, trees
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import Inconclusive
from lightning_tune_dp._upstream import replaced

LOSS, SAMPLES, WEIGHT = ("loss",), ("samples",), ("weight",)


class Outcome(NamedTuple):
    values: dict[str, Any]
    """No graph hangs on them."""
    loss: torch.Tensor | None = None
    head: graph.Head = graph.Head("", [], [], False)
    marks: Set[int] = frozenset()
    """Of an evaluation: what its pieces must have in common, and a graph would have shown."""


class Task(NamedTuple):
    """The user's step for one batch."""

    run: Callable[[Any], Any]
    """It takes a batch that is on the device."""
    loader: int
    position: int
    shows_shapes: bool
    """For a `collate_fn` that may pad each part to another length."""


class Candidate:
    """For the steps of one epoch, or of one evaluation loader."""

    def __init__(self, parts: Parts, reach: Reach) -> None:
        self.reach, self.is_training, self.is_new = reach, reach.stage == "train", True
        self._parts, self._held = parts, Held(reach)
        self.weights = {id(each): zlib.crc32(name.encode()) for name, each in reach.parameters.items()}
        self._wants_the_batch = bool(parts.hooks.read_the_batch_afterwards(reach.stage))
        self._wants_outputs = reach.stage == "predict" or parts.hooks.read_the_outputs(reach.stage)
        self.glance = Glance(reach, optimizer_settings.tables(parts.trainer))

    @property
    def runs_in_sequence(self) -> bool:
        return self._parts.plans[self.reach.stage].runs_in_sequence

    def run(self, task: Task, piece: Piece, *, passes_on: bool = False) -> Outcome:
        values: dict[str, Any] = {"samples": piece.samples}
        if self._parts.loss_weight is not None and self.reach.stage != "predict":
            values["weight"] = loss_weight.of(self._parts.loss_weight, piece.batch)
        if task.shows_shapes:
            values["shapes"] = _shapes_in(piece.batch)
        divisors, marks = list[Any](), set[int]()
        with self._held.holding(divisors, passes_on=passes_on) as calls, self._without_stopping(), self._shards_kept():
            batch = transfer.run(self._parts.trainer, piece.batch, task.loader)
            values["size"] = size_of(batch) or 1
            with (
                nullcontext() if self.is_training else calm.Divisors(divisors, self.weights, marks),
                tracing.padded_shapes(are_expected=(plan := self._parts.plans[self.reach.stage]).pads) as padded,
                optimizer_settings.state_guarded(self._parts.trainer, _refuse_the_state),
            ):
                output = task.run(batch)
        if padded:
            plan.pads = True
            values["shapes"] = values.get("shapes", {}) | {
                f"padding {at}": list(each) for at, each in enumerate(padded)
            }
        appended = {} if self.runs_in_sequence else self.glance.take_appended()
        batch = _detached(batch) if self._wants_the_batch else None
        values |= {"calls": calls, "appended": _detached(appended), "batch": batch}
        if not self.is_training:
            values |= {"divisors": divisors, "output": output if self._wants_outputs else None}
            return Outcome(values, marks=marks)
        result = self._parts.loop.result_of(output, is_normalized=True)
        if (loss := result.closure_loss) is None or loss.numel() != 1 or not loss.requires_grad:
            raise Inconclusive("it returns no loss to train on")
        head, extra = graph.head_of(loss), _detached(result.extra) if self._wants_outputs else {}
        values |= {"divisors": head.divisors, "fixed": head.fixed, "loss": result.loss.reshape(()), "output": extra}
        return Outcome(values, loss, head)

    @contextmanager
    def _without_stopping(self) -> Iterator[None]:
        """A part of the batch must not decide that."""
        trainer = self._parts.trainer
        before = trainer.should_stop
        try:
            yield
        finally:
            after, trainer.should_stop = trainer.should_stop, before
        if bool(after) != bool(before):
            raise Inconclusive("it sets `trainer.should_stop`")

    @contextmanager
    def _shards_kept(self) -> Iterator[None]:
        """No copy of them is at hand to undo a change from."""
        with replaced(self._parts, "writes_held_back", names := list[str]()):
            yield
        if names:
            raise Inconclusive(f"it changes `{names[0]}`")

    def take_effect(self, joined: dict[str, Any]) -> None:
        if self.reach.stage != "predict":
            results.set_batch_size(self._parts.trainer, joined["size"])
        self.glance.append(joined["appended"])
        self._held.make(joined["calls"])


def _refuse_the_state() -> None:
    raise Inconclusive("it uses an optimizer's state")


def _shapes_in(batch: Any) -> dict[str, list[Any]]:
    """With the fields that are one word or number, such as a task that `collate_fn` has taken from one sample."""
    fields = (trees.children(batch) or {}).items()
    plain = {str((key,)): [each] for key, each in fields if type(each) in (bool, int, str)}
    return {str(path): list(each.shape) for path, each in trees.tensors(batch).items()} | plain


def _detached(value: Any) -> Any:
    """For the hooks."""
    if value is None or (type(value) is dict and not value):
        return value
    with_graphs = {at: each for at, each in trees.tensors(value).items() if each.requires_grad}
    if any(each.is_leaf and not isinstance(each, torch.nn.Parameter) for each in with_graphs.values()):
        raise Inconclusive("it computes a gradient for an input, which a hook may read")
    return trees.with_leaves(value, {at: each.detach() for at, each in with_graphs.items()})
