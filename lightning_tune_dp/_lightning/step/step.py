"""One step on a batch that a team shares. `Step.run` tells it from top to bottom.

Whatever a try meets, an `Objection` or a lack of memory, the ranks learn of it where they meet next. They all take
the try back, and begin again with what they have learned. Nothing that a piece logs or appends takes effect before.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from lightning_tune_dp._lightning.data.batch import Batch
from lightning_tune_dp._lightning.data.piece_size import WHOLE
from lightning_tune_dp._lightning.data.pieces import Piece
from lightning_tune_dp._lightning.effects import copies, walk
from lightning_tune_dp._lightning.effects.record import Record
from lightning_tune_dp._lightning.internals import results, transfer
from lightning_tune_dp._lightning.step import batch_norm, outlines, shortage
from lightning_tune_dp._lightning.step.calls.calls import Calls, was_raised_in_a_call
from lightning_tune_dp._lightning.step.candidate import Candidate, Outcome, Task
from lightning_tune_dp._lightning.step.cutting import Cutting
from lightning_tune_dp._lightning.step.joining import SOMETHING_NEW, Joining
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.rehearsal import verdicts
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import Objection
from lightning_tune_dp._lightning.step.team import Abandoned
from lightning_tune_dp._ranks.failures import memory
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._upstream import Seam, replaced


class Trouble(NamedTuple):
    cause: str = ""
    smaller_size: int | None = None
    is_too_large_as_a_whole: bool = False
    news: tuple[int, set[str]] | None = None
    """Where a piece begins whose outline is new, and what is new in it."""


class _TakenBack(BaseException):
    """Raised on all ranks at the same meeting, with their troubles."""


class Step:
    """As it is, it serves an evaluation in pieces. `TrainingStep` adds the backward pass."""

    def __init__(self, parts: Parts, candidate: Candidate, calls: Calls, batch: Batch, number: int) -> None:
        """`number` counts the stage's steps from 1."""
        self._parts, self._candidate, self._calls, self._batch, self._number = parts, candidate, calls, batch, number
        self._reach, self._team, self._plan = candidate.reach, calls.team, parts.plans[candidate.reach.stage]
        self._is_auto = parts.piece_size is not None and parts.piece_size.is_automatic
        self._is_due = candidate.is_new or self._plan.is_due(number)
        self._is_rehearsed = self._has_met_something_new = self._can_go_back = self._lightning_has_it = False
        self._placeholder: Any = torch.empty(batch.samples, 0)
        """What Lightning takes for a batch that the step loads by itself. It weighs logged values by its length."""
        self._for_the_hooks: Any = None
        self._cutting = Cutting(parts, self._reach.stage, self._team, batch)
        self._record: Record | None = None
        self._piece_with_news: tuple[int, set[str]] | None = None
        self._news: set[str] = set()
        """What this step has been rehearsed for."""
        self._ways_back: list[Callable[[], Any]] = []
        self._rehearsal = verdicts.Rehearsal(parts, candidate, self._team, batch, number)

    def run(self) -> Any:
        first_size = self._cutting.size
        while True:
            if self._may_be_divided():
                self._rehearse_if_due()
            is_divided = self._may_be_divided()
            with ExitStack() as self._try:
                result, troubles = self._attempt(self._in_pieces if is_divided else self._whole)
                if not troubles:
                    break
                lost = [name for go_back in reversed(self._ways_back) for name in go_back() or ()]
            self._learn_from(troubles, lost, was_divided=is_divided)
        if self._cutting.size != first_size:
            shortage.tell(self._parts, self._reach.stage.replace("train", "training"), self._cutting.size or 1)
        self._candidate.is_new, self._is_due, self._ways_back = False, False, []
        return result

    # Before the step

    def _rehearse_if_due(self) -> None:
        if not (self._cutting.loaded or self._batch.is_collated_by_torch):
            self._cutting.load_on_all_ranks()
        borders = [each for each in self._cutting.borders if each.is_new(self._plan)]
        if (self._is_due or borders) and not self._is_rehearsed:
            self._rehearse()
            self._is_rehearsed = True
        elif self._plan.runs_in_sequence and not self._is_rehearsed:
            self._rehearsal.check_the_state(self._task)
        if borders and self._may_be_divided():
            self._rehearsal.try_borders(self._task, borders)

    def _rehearse(self) -> None:
        size, plan = self._cutting.size, self._plan
        is_new = not plan.signatures or self._has_met_something_new or self._number == plan.next_try
        self._rehearsal.run(self._task, size, size or len(self._cutting.spans[0][0]), is_of_something_new=is_new)

    def _may_be_divided(self) -> bool:
        return not self._lightning_has_it and self._plan.tries_the_step(self._number) and self._has_parts()

    def _has_parts(self) -> bool:
        """Under "auto" even one piece is worth a rehearsal, since a step that changes nothing is cheap to take back."""
        is_cheaper = self._is_auto and self._candidate.is_training and self._team.size == 1 and self._batch.samples > 1
        return is_cheaper or self._cutting.count > 1

    def open(self, stack: ExitStack) -> Any:
        """What Lightning is to take for the batch. It gets the whole one if the step is sure not to be divided."""
        plan, batch = self._plan, self._batch
        if self._is_due and not plan.is_settled and (cause := max(self._team.gather(self._obstacle(), "hooks"))):
            plan.give_up(cause)
        is_open = plan.tries_the_step(self._number) and (self._has_parts() or (self._is_auto and self._team.size == 1))
        if is_open and not batch.why_it_cannot_be_cut and self._collates_in_parts():
            stack.enter_context(transfer.skipped(self._parts.trainer))
            for owner in self._parts.hooks.read_the_batch_afterwards(stage := self._reach.stage):
                stack.enter_context(Seam(owner, f"on_{stage}_batch_end").wrapped(self._with_the_batch))
            return self._placeholder
        self._lightning_has_it = True
        return batch.whole()

    def _with_the_batch(self, hook: Callable[..., Any], *args: Any) -> Any:
        return hook(*(self._for_the_hooks if each is self._placeholder else each for each in args))

    def _obstacle(self) -> str:
        return self._parts.hooks.need_the_whole(self._reach.stage)

    def _is_lazy(self) -> bool:
        return any(map(is_lazy, self._reach.parameters.values()))

    def _collates_in_parts(self) -> bool:
        """A batch that `collate_fn` drops must be known before any hook runs."""
        if self._is_due and self._is_lazy():
            self._plan.wait("its lazy layers get their shapes", self._number)
            return False
        if self._batch.is_collated_by_torch:
            return True
        if self._is_due and self._has_parts() and not self._rehearsal.collate():
            return False
        return self._cutting.load_on_all_ranks()

    def take(self, run: Callable[[Any], Any], batch: Any, loader: int, position: int) -> None:
        """`run` is the user's step, and `batch` is what Lightning has made of the answer of `open`."""
        self._on_the_device = batch
        self._task = Task(run, loader, position, not (self._lightning_has_it or self._batch.is_collated_by_torch))

    # The first way: the step is divided

    def _in_pieces(self) -> Any:
        if (pieces := self._cutting.take()) is None:
            raise Objection("`collate_fn` fails on a part of the batch")
        joining = Joining(self._plan.findings, self._cutting.sharers, self._candidate.weights)
        for piece in self._guard(pieces)[:-1]:
            self._after_piece(joining, self._run_piece(joining, piece))
        outcome = self._run_piece(joining, pieces[-1])
        del pieces
        everyone = self._meet(joining.message())[: self._cutting.sharers.size]
        try:
            signature = joining.check(everyone)
            if signature not in self._plan.signatures and not self._is_rehearsed:
                raise Objection(SOMETHING_NEW)
        except Objection as objection:
            raise _TakenBack(Trouble(str(objection))) from None
        self._plan.signatures += [signature] * (signature not in self._plan.signatures)
        self._parts.outlines[self._reach.stage].accept(self._news)
        joined, divisor = joining.join(everyone)
        self._for_the_hooks = joined["batch"]
        return self._finish(joining, outcome, joined, divisor)

    def _guard(self, pieces: list[Piece]) -> list[Piece]:
        """Sets up the watch and the ways back, and returns the pieces."""
        glance, reach = self._candidate.glance, self._reach
        self._layers = batch_norm.layers_among(reach.layers.values())
        self._try.enter_context(batch_norm.taking(self._layers, self._statistics(pieces)))
        if self._plan.runs_in_sequence:
            self._keep_a_way_back(None)
            return pieces
        glance.take()
        self._awake = len(reach.woken)
        woken = self._try.enter_context(closing(Record(reach, copies.copy_of, only_what_wakes=True)))
        self._ways_back += [glance.undo, woken.undo, batch_norm.bookmark(self._layers)]
        return pieces

    def _statistics(self, pieces: list[Piece]) -> batch_norm.Statistics | None:
        return None

    def _run_piece(self, joining: Joining, piece: Piece) -> Outcome:
        parts, reach, task = self._parts, self._reach, self._task
        self._running = piece.samples or self._batch.samples
        place, usual = (reach.stage, task.loader, task.position, piece.start), parts.outlines[reach.stage]
        with (
            parts.noise.only_dropout(*place, expected=self._plan.has_dropout) as drawn,
            reach.of_batch(task.position),
            usual.branches.followed(self._before_a_new_branch, is_rehearsed=self._is_rehearsed) as branches,
        ):
            outcome = self._candidate.run(task, piece)
        if drawn:
            raise Objection("it draws random numbers")
        if not self._plan.runs_in_sequence and len(reach.woken) > self._awake:
            raise Objection(SOMETHING_NEW)
        for change in () if self._plan.runs_in_sequence else self._candidate.glance.changes():
            if not change.is_of_a_metric:  # a collection takes notes when it is read
                raise Objection(f"it changes `{change.place.name}`")
        outline = joining.add(outcome) | outlines.switches_in([vars(reach.roots["model"]), *self._batch.settings])
        if piece.samples and (news := (usual.news_in(outline, piece.samples) | branches) - self._news):
            self._piece_with_news = piece.start, news
            raise Objection(SOMETHING_NEW)
        return outcome

    def _before_a_new_branch(self) -> None:
        if not self._plan.runs_in_sequence:
            self._candidate.glance.copy_the_rest(with_weights=not self._parts.sharded)

    def _after_piece(self, joining: Joining, outcome: Outcome) -> None:
        """For each but the rank's last."""

    def _finish(self, joining: Joining, last: Outcome, joined: dict[str, Any], divisor: Any) -> Any:
        self._can_go_back = False
        self._candidate.take_effect(joined)
        return joined["output"]

    # The second way: the step runs as written, and only the calls of its layers are divided

    def _whole(self) -> Any:
        parts, reach = self._parts, self._reach
        self._running = self._cutting.largest
        if (batch := self._on_the_device) is self._placeholder:
            batch = self._cutting.whole()
        self._cutting.loaded = None
        if self._is_auto and not parts.needs_every_rank:
            self._keep_a_way_back(batch)
        if self._on_the_device is self._placeholder:
            batch = transfer.run(parts.trainer, batch, self._task.loader)
        if reach.stage != "predict":
            results.set_batch(parts.trainer, batch)
        self._try.enter_context(self._calls.divided(self._batch.samples, self._cutting.size, self._number))
        self._for_the_hooks = batch
        return self._run_whole(batch)

    def _keep_a_way_back(self, batch: Any) -> None:
        parts, device = self._parts, self._parts.call.device
        record = self._record = self._try.enter_context(closing(self._reach.record_step(self._trained())))
        if batch is self._on_the_device:
            record.enter(walk.roots({"batch": batch}))
        self._try.enter_context(self._reach.of_batch(self._task.position))
        drawn = RandomState.capture(device)
        self._ways_back += [self._reach.way_back(record), lambda: drawn.restore(device)]
        self._ways_back += [] if self._reach.stage == "predict" else [parts.logged.bookmark()]

    def _trained(self) -> set[int] | None:
        return None

    def _run_whole(self, batch: Any) -> Any:
        return self._task.run(batch)

    # Going back

    def _attempt(self, work: Callable[[], Any]) -> tuple[Any, list[Trouble]]:
        self._can_go_back, self._ways_back, self._running = True, [], self._batch.samples
        self._record = self._piece_with_news = None
        try:
            return work(), []
        except _TakenBack as taken_back:
            return None, list(taken_back.args)
        except Abandoned:
            trouble = Trouble("the ranks reach different layers")
        except Objection as objection:
            trouble = Trouble(str(objection), news=self._piece_with_news)
        except Exception as error:
            trouble = self._trouble_for(error, is_divided=work == self._in_pieces)
        if trouble.smaller_size:
            shortage.free_memory(self._parts)
        try:
            self._report(trouble)
        except _TakenBack as taken_back:
            return None, list(taken_back.args)
        raise AssertionError("this rank has reported a trouble")

    def _trouble_for(self, error: Exception, *, is_divided: bool) -> Trouble:
        """Raises the error again, unless another try could go better. A real fault comes again on the whole batch."""
        parts = self._parts
        if memory.is_of_nccl(error):
            raise error
        if memory.ran_out(error):
            shortage.leave_if_cramped()
            obstacle = shortage.SHARDED if parts.needs_every_rank else "" if self._can_go_back else shortage.TOO_LATE
            if not is_divided and self._is_beyond_its_calls(error):
                can_be_cut = not (obstacle or self._obstacle() or self._batch.why_it_cannot_be_cut or self._is_lazy())
                if self._is_auto and can_be_cut and not (self._plan.runs_in_sequence or parts.has_imposed_pieces):
                    return Trouble(smaller_size=self._cutting.size, is_too_large_as_a_whole=True)
                parts.no_way_out = shortage.needs_the_whole(self._batch.why_it_cannot_be_cut or self._plan.cause)
                raise error
            training = self._candidate.is_training
            return Trouble(smaller_size=shortage.smaller_size(error, parts, self._running, obstacle, training=training))
        if self._can_go_back and self._record is not None and self._record.logs:
            return Trouble(smaller_size=WHOLE)  # it may only have refused a stand-in
        if self._can_go_back and is_divided and not parts.needs_every_rank and not self._has_begun_backward():
            return Trouble(f"it fails on a part of its batch ({type(error).__name__}: {error})")
        raise error

    def _is_beyond_its_calls(self, error: Exception) -> bool:
        """Calls in several pieces keep no activations, so smaller ones free nothing for the rest of the step."""
        return len(self._cutting.spans[0]) > 1 and not was_raised_in_a_call(error)

    def _has_begun_backward(self) -> bool:
        return False

    def _report(self, trouble: Trouble) -> None:
        self._meet(trouble=trouble)

    def _meet(self, value: Any = None, trouble: Trouble | None = None) -> list[Any]:
        with replaced(self, "_can_go_back", False):
            everyone = self._gather((trouble, value))
        if troubles := [theirs for theirs, _ in everyone if theirs]:
            raise _TakenBack(*troubles)
        return [theirs for _, theirs in everyone]

    def _gather(self, own: Any) -> list[Any]:
        return [own]

    def _learn_from(self, troubles: list[Trouble], lost: list[str], *, was_divided: bool) -> None:
        parts, self._cutting.loaded = self._parts, None
        if sizes := [trouble.smaller_size for trouble in troubles if trouble.smaller_size]:
            shortage.shrink(parts, self._reach, min(sizes), lost, training=self._candidate.is_training)
            if any(trouble.is_too_large_as_a_whole for trouble in troubles):
                self._plan.fall_back_on_a_sequence()
                self._is_due, self._is_rehearsed, self._lightning_has_it = True, False, False
        elif lost or not was_divided:
            what = (
                f"changes `{lost[0]}` in a way that cannot be taken back"
                if lost
                else "takes a different path on each rank"
            )
            raise RuntimeError(
                f"The {self._reach.stage} step {what}, so it cannot be run again undivided. Move that to a hook "
                f"such as `on_{self._reach.stage}_batch_end`, or use one device."
            )
        elif news := [trouble.news for trouble in troubles if trouble.news]:
            start, names = min(news, key=lambda each: each[0])
            self._news |= names
            self._rehearsal.move_to(start)
            self._is_due, self._has_met_something_new, self._is_rehearsed = True, True, False
        elif self._is_rehearsed:
            self._plan.wait(troubles[0].cause, self._number)
        else:
            self._is_due = self._has_met_something_new = True


@contextmanager
def as_one_device(parts: Parts) -> Iterator[None]:
    """Inside, Lightning's collectives have nothing to combine, and all ranks log the same."""
    with parts.collectives.alone(), replaced(parts.logged, "is_alike", True):
        yield
