"""Holds a step's rehearsal in as much memory as there is, and gives all ranks the same plan from it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from lightning_tune_dp._lightning.data.batch import Batch
from lightning_tune_dp._lightning.data.pieces import Piece
from lightning_tune_dp._lightning.step import shortage
from lightning_tune_dp._lightning.step.candidate import Candidate, Task
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.rehearsal import of_a_step
from lightning_tune_dp._lightning.step.rehearsal.across_ranks import Losses, leave_it_to_rank_0
from lightning_tune_dp._lightning.step.rehearsal.borders import Border
from lightning_tune_dp._lightning.step.rehearsal.judging import Passed, complaint_about
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import (
    FEW,
    FailsTogether,
    Inconclusive,
    Objection,
    many_rows,
    rows_for_hooks,
    spans_to_try,
    tries,
)
from lightning_tune_dp._lightning.step.rehearsal.rules import ROWS
from lightning_tune_dp._lightning.step.team import Team


class Rehearsal:
    def __init__(self, parts: Parts, candidate: Candidate, team: Team, batch: Batch, number: int) -> None:
        self._parts, self._candidate, self._team, self._batch, self._number = parts, candidate, team, batch, number
        self._plan = parts.plans[candidate.reach.stage]
        self._collated: list[Piece] | None = None
        self._start = 0
        self._known: Objection | None = None
        """One that all ranks have heard of."""
        self._must_read = False
        """A second look, at many samples, has no trace to tell that from."""
        self._losses = Losses(parts, candidate.reach)

    def move_to(self, start: int) -> None:
        """From now on it takes the samples from that one on, and earlier ones if those are too few."""
        self._start, self._collated = start, None

    def collate(self) -> bool:
        """Every rank calls this. The part of the rehearsal that must come before any piece is collated."""

        def collate() -> None:
            self._collated = self._pieces(self._spans(tries(self._batch.samples, None)[0][0]))

        return self._agree(self._verdict(collate))

    def run(self, task: Task, piece_size: int | None, at_a_time: int, *, is_of_something_new: bool) -> None:
        """Every rank calls this. Many samples follow the few if the step is new, and at steps 4, 16, 64 and so on."""
        looks: list[Callable[[], Passed | None]] = [partial(self._few_samples, task, piece_size)]
        many = many_rows(self._batch.samples, at_a_time, 2 if self._parts.sharded else 4)
        if many and (is_of_something_new or (self._number.bit_count() == 1 and self._number.bit_length() % 2)):
            looks.append(lambda: self._look_again(task, self._spans(many)))
        if is_of_something_new:
            looks.append(partial(self._look_at_twins, task, at_a_time))
        for look in looks:
            if not self._agree(self._verdict(look)):
                return

    def check_the_state(self, task: Task) -> None:
        """Every rank calls this, for pieces in sequence."""

        def check() -> None:
            setting = of_a_step.Setting(self._parts, self._candidate, task, False, self._together, self._losses.own)
            for rows, _ in tries(self._batch.samples, None):
                if shortage.if_it_fits(
                    self._parts, of_a_step.check_the_state, setting, self._pieces(self._spans(rows))
                ):
                    return

        self._agree(self._verdict(check))

    def try_borders(self, task: Task, borders: list[Border]) -> None:
        """Every rank calls this, once `run` has passed."""
        for border in borders:
            if border.is_new(self._plan):
                if not self._agree(self._verdict(self._look_again, task, border.spans)):
                    return
                border.accept(self._plan)

    def _verdict(self, rehearse: Callable[..., Passed | None], *args: Any) -> Passed | Objection | None:
        try:
            return rehearse(*args)
        except Objection as objection:
            return objection.without_frames()

    def _few_samples(self, task: Task, piece_size: int | None) -> Passed:
        passed = self._where_it_fits(task, piece_size)
        for path, fits in passed.findings["rules"].items() if self._batch.is_sorted else ():
            if path[0] in ("output", "appended", "batch") and any(kind == ROWS for kind, _ in fits):
                raise Objection("`collate_fn` sorts the samples, and their order shows")
        if passed.has_untried_hooks and not self._parts.needs_every_rank:  # FSDP has such hooks of its own
            self._look_again(task, self._spans(rows_for_hooks(self._batch.samples, piece_size)), with_gradients=True)
        return passed

    def _look_again(self, task: Task, spans: list[range], *, with_gradients: bool = False) -> Passed | None:
        try:
            return shortage.if_it_fits(self._parts, self._once_awake, task, spans, with_gradients)
        except FailsTogether:  # as with a buffer that is made for one piece
            return None

    def _look_at_twins(self, task: Task, at_a_time: int) -> Passed | None:
        """One sample is in both parts. No trace sees Python group strings or ids, and distinct ones add up."""
        rows = min(self._batch.samples, FEW + 1, max(4 * at_a_time, 3))
        with suppress(Inconclusive):
            return shortage.if_it_fits(self._parts, self._once_awake, task, self._spans(rows), False, True)
        return None

    def _spans(self, rows: int) -> list[range]:
        return spans_to_try(rows, min(self._start, self._batch.samples - rows))

    def _pieces(self, spans: list[range], *, with_a_twin: bool = False) -> list[Piece]:
        made, self._collated = self._collated or self._batch.to_try(spans, with_a_twin=with_a_twin), None
        if made is None:
            raise Inconclusive("`collate_fn` fails on a part of the batch")
        if isinstance(made, str):
            raise Objection(made)
        if len(spans[0]) <= FEW:
            self._losses.note_samples(made[0])
        return made

    def _where_it_fits(self, task: Task, piece_size: int | None) -> Passed:
        parts = self._parts
        *earlier, last = tries(self._batch.samples, piece_size)[: 1 if parts.needs_every_rank else None]
        for rows, with_gradients in earlier:
            if passed := shortage.if_it_fits(parts, self._once_awake, task, self._spans(rows), with_gradients):
                return passed
        if parts.needs_every_rank:
            parts.no_way_out = shortage.no_rehearsal(last[0], keeps_activations=last[1] and self._candidate.is_training)
        else:
            parts.no_way_out = shortage.not_even(parts, "two samples do")
        return self._once_awake(task, self._spans(last[0]), last[1])

    def _once_awake(self, task: Task, spans: list[range], with_gradients: bool, with_a_twin: bool = False) -> Passed:
        """A long list comes into sight only when a step touches it, and that step is not seen to append to it."""
        candidate = self._candidate
        setting = of_a_step.Setting(
            self._parts, candidate, task, with_gradients, self._together, self._losses.own, with_a_twin
        )
        while True:
            awake = len(candidate.reach.woken)
            try:
                return of_a_step.rehearse(setting, self._pieces(spans, with_a_twin=with_a_twin))
            except Inconclusive:
                if not any(self._in_step(len(candidate.reach.woken) > awake)):
                    raise
            finally:
                if len(candidate.reach.woken) > awake:
                    candidate.glance.renew()

    def _in_step(self, own: Any) -> list[Any]:
        return self._team.gather(own, "a sharded rehearsal") if self._parts.needs_every_rank else [own]

    @contextmanager
    def _together(self) -> Iterator[None]:
        own = None
        try:
            yield
        except Objection as objection:
            if objection is self._known:
                raise
            own = objection.without_frames()
        if (first := next((each for each in self._in_step(own) if each is not None), None)) is not None:
            self._known = first
            raise first

    def _agree(self, own: Passed | Objection | None) -> bool:
        plan, self._parts.no_way_out = self._plan, ""
        told = self._team.gather((own, self._losses.message()), "a rehearsal")
        everyone, tried = zip(*told, strict=True)
        objections = [each for each in everyone if isinstance(each, Objection)]
        if self._losses.differ(tried, is_repeatable=not objections):
            leave_it_to_rank_0(self._parts, plan)
        elif objections:
            if certain := [each for each in objections if not isinstance(each, Inconclusive)]:
                plan.give_up(str(certain[0]))
            else:
                plan.wait(str(objections[0]), self._number)
        elif passed := [each for each in everyone if isinstance(each, Passed)]:
            self._take_in(passed[0])
        return not (objections or plan.is_settled)

    def _take_in(self, passed: Passed) -> None:
        """A rule counts only if it has fitted every time."""
        plan, findings = self._plan, passed.findings
        findings["must_read"] = self._must_read = self._must_read or findings["must_read"]
        if (earlier := plan.findings.get(passed.shape)) is not None:
            for path, fits in earlier["rules"].items():
                kept = findings["rules"][path] = [rule for rule in findings["rules"].get(path, fits) if rule in fits]
                if fits and not kept and path[0] not in ("shapes", "weight"):
                    plan.give_up(complaint_about(path))
            findings["graph_has_one_size"] &= earlier["graph_has_one_size"]
            findings["floor"] = max(findings["floor"], earlier["floor"])
        plan.findings[passed.shape] = findings
        if passed.has_dropout and plan.draws_as_one_device and self._team.size > 1:
            plan.give_up("its dropout must draw as on one device")
        plan.has_dropout |= passed.has_dropout
        plan.sums += [path for path in passed.sums if path not in plan.sums]
