"""Decides on rank 0, after each step of a fit, whether that fit should go on with other ranks."""

import math
import time
from dataclasses import replace
from typing import Protocol

from lightning_tune_dp._log import count, log
from lightning_tune_dp._ranks import call, pool
from lightning_tune_dp._ranks.process import cards
from lightning_tune_dp._ranks.process.layout import Device, Layout
from lightning_tune_dp._tune.growth.loans import Loan
from lightning_tune_dp._tune.growth.market import Market
from lightning_tune_dp._tune.growth.pace import Pace
from lightning_tune_dp._tune.growth.shares import useful_ranks
from lightning_tune_dp._tune.growth.spares import Spares, room_for_ranks
from lightning_tune_dp._tune.trial import Borrowed, Trial

_SECONDS_BETWEEN_REVIEWS = 0.1
_SECONDS_AFTER_A_LOST_RACE, _SECONDS_AFTER_BUSY_CARDS = 2.0, 30.0
_SECONDS_TO_GAIN = 1.0
"""The least that a change must save, since it costs about as much."""
_SECONDS_UNTIL_STUCK = 30.0
_SECONDS_FOR_A_SPARE, _SECONDS_OF_A_RECENT_PACE = 2.0, 40.0
_SECONDS_TO_COMPARE = 2.0
"""For the other trials of the node to post how long they will last."""
_CHANCES = 3
"""Another process that is starting can spoil a measurement."""

_SECONDS_TO_START = 3.0, 15.0
"""The bounds of a first guess, since the trial's own start may have been warm, or may have loaded much data."""

_seconds_to_start = 0.0
"""From asking for a device until a new process is ready on it, as it was the last time in this process."""


class CannotGrowError(Exception):
    """Its text says why, and what to change."""


class Fit(Protocol):
    @property
    def pieces(self) -> int:
        """The most ranks that a batch has work for."""

    @property
    def step(self) -> int: ...

    @property
    def steps_left(self) -> float: ...

    @property
    def steps_in_a_group(self) -> int: ...

    @property
    def batches_so_far(self) -> int:
        """Of training and validation. Any thread may ask."""

    def check(self) -> list[str]:
        """Raises `CannotGrowError`, or returns the modules that a new rank will need."""

    def gb_for_a_new_rank(self) -> float: ...


class Borrower:
    def __init__(self, trial: Trial, layout: Layout) -> None:
        self._trial, self._own, self._pace = trial, layout, Pace()
        self._ceiling = trial.reservation.max_devices
        self._device = trial.reservation.one_device
        self._market = Market(self._device, layout.world_size, self._free_if_stuck)
        self._spares = Spares(layout.ranks[0])
        self._joined: list[Loan] = []
        self._coming: list[Loan] = []
        self._modules: list[str] | None = None
        """For the ranks that are coming, until those have been started."""
        self._asked_for = self._size_before = self._keep = 0
        """`_keep` is how many loans the next set of ranks is to have."""
        self._why = ""
        self._review_at = self._borrow_at = 0.0
        self._has_fresh_pace = self._uses_spares = False
        self._chances = 0
        """The measurements that new ranks have left to show a gain in."""
        self._fit: Fit | None = None
        self._last_batch = (0, time.monotonic())

    @property
    def _size(self) -> int:
        return self._own.world_size + len(self._joined)

    @property
    def is_measuring(self) -> bool:
        return self._pace.is_measuring

    def wants_a_change(self, fit: Fit, seconds_for_the_step: float) -> bool:
        global _seconds_to_start
        self._fit, (least, most) = fit, _SECONDS_TO_START
        _seconds_to_start = _seconds_to_start or min(max(time.time() - self._trial.started_at, least), most)
        if self._pace.is_measuring:
            self._pace.count(seconds_for_the_step)
            self._has_fresh_pace = not self._pace.is_measuring
        if time.monotonic() >= self._review_at and (self._ceiling > self._own.world_size or self._joined):
            self._review_at = time.monotonic() + _SECONDS_BETWEEN_REVIEWS
            try:
                self._review(fit)
            except CannotGrowError as error:
                self._stay_at(self._size, str(error))
            self._has_fresh_pace = False
        return self._keep != len(self._joined)

    def _review(self, fit: Fit) -> None:
        own, market = self._own.world_size, self._market

        def loans_for(devices: int) -> int:
            return max(useful_ranks(min(own + devices, self._ceiling), fit.pieces) - own, 0)

        if self._chances and not self._pace.is_measuring:
            self._judge(fit)
        sound = next((number for number, loan in enumerate(self._joined) if loan.is_lost), math.inf)
        shares_its_card = self._trial.tenant is not None and self._trial.tenant.order.is_shared
        most = 0 if shares_its_card else loans_for(self._ceiling)
        keep = int(min(market.may_keep, sound, 0 if shares_its_card else self._ceiling - own))
        if keep < len(self._joined) + len(self._coming):
            keep = loans_for(keep)
            self._cancel(beyond=max(keep - len(self._joined), 0))
        self._keep = min(keep, len(self._joined))
        more = min(loans_for(market.may_have), most)
        is_worth_more = self._coming or self._gains_from(most, fit, self._seconds_to_start)
        market.wanted = max(most if is_worth_more else 0, len(self._joined))
        market.seconds_left = fit.steps_left * self._pace.seconds.get(self._size, math.inf) if fit.steps_left else 0
        if self._keep < len(self._joined):
            self._why = self._reason_to_shrink()
        elif self._coming:
            self._follow_up(fit)
        elif more > len(self._joined) and not self._chances and time.monotonic() >= self._borrow_at:
            self._borrow(more, fit)
        elif is_worth_more and not self._chances and market.spare == 0 and most > len(self._joined):
            self._prepare_for(min(market.may_expect, most - len(self._joined)), fit)

    @property
    def _seconds_to_start(self) -> float:
        return min(_seconds_to_start, _SECONDS_FOR_A_SPARE) if self._spares.are_warm else _seconds_to_start

    def _judge(self, fit: Fit) -> None:
        best = self._pace.best_up_to(self._size)
        self._chances = self._chances - 1 if best < self._size else 0
        if self._chances:
            self._pace.measure(self._size, fit.steps_in_a_group)
        elif best < self._size:
            self._ceiling = best

    def _reason_to_shrink(self) -> str:
        if self._ceiling >= self._size:
            return "since other work is waiting for the devices"
        now, before = (1000 * self._pace.seconds[ranks] for ranks in (self._size, self._ceiling))
        return f"for good, since a step took {now:.3g} ms with more devices and {before:.3g} ms with fewer"

    def _gains_from(self, loans: int, fit: Fit, seconds_to_start: float) -> bool:
        """At best."""
        if (step := self._pace.seconds.get(self._size)) is None:
            return True
        share = 1 - self._size / (self._own.world_size + loans)
        return share > 0 and (fit.steps_left * step - seconds_to_start) * share > _SECONDS_TO_GAIN

    # Starting ranks, while training goes on

    def _prepare_for(self, ranks: int, fit: Fit) -> None:
        """With spare processes and a recent pace, which is measured while none of them is importing."""
        is_old = time.monotonic() - self._pace.measured_at > _SECONDS_OF_A_RECENT_PACE / 2
        if is_old and not (self._pace.is_measuring or self._spares.are_starting):
            self._pace.measure(self._size, fit.steps_in_a_group)
        if not is_old and time.monotonic() - self._pace.measured_at > _SECONDS_TO_COMPARE:
            most = min(self._size + ranks, self._pace.most_to_try_from(self._size))
            self._spares.keep_for(range(self._size, int(most)), fit.check)

    def _borrow(self, loans: int, fit: Fit) -> None:
        is_prepared = pool.spares() and time.monotonic() - self._pace.measured_at < _SECONDS_OF_A_RECENT_PACE
        if not (self._has_fresh_pace or is_prepared):
            if not self._pace.is_measuring:
                self._pace.measure(self._size, fit.steps_in_a_group)
            return
        ranks = min(
            self._own.world_size + loans, self._pace.most_to_try_from(self._size), self._size + room_for_ranks()
        )
        loans = useful_ranks(int(ranks), fit.pieces) - self._own.world_size
        if not self._gains_from(loans, fit, self._seconds_to_start):
            self._borrow_at = time.monotonic() + _SECONDS_AFTER_A_LOST_RACE
            return
        self._modules, self._uses_spares = fit.check(), bool(pool.spares())
        self._asked_for = loans - len(self._joined)
        # Ray cannot be asked for a certain card, and knows nothing of other people's memory.
        number = max(min(self._asked_for + len(self._busy_cards(fit)), self._market.spare), self._asked_for)
        self._coming = [Loan(self._device) for _ in range(number)]
        self._market.held = self._market.may_keep = loans

    def _busy_cards(self, fit: Fit) -> list[cards.Card]:
        needed = fit.gb_for_a_new_rank() if self._own.on_gpu else None
        return [] if needed is None else [card for card in cards.survey() if card.free_gb < needed]

    def _follow_up(self, fit: Fit) -> None:
        global _seconds_to_start
        if self._modules is not None:
            if all(loan.is_granted or loan.is_lost for loan in self._coming):
                self._start_ranks(fit, self._modules)
            return
        stages = [pool.has_warmed_up(self._size + number) for number in range(len(self._coming))]
        if False in stages or any(loan.is_lost for loan in self._coming):
            raise CannotGrowError("a new rank has died as it started.")
        if all(stages):
            _seconds_to_start = max(time.time() - self._coming[0].asked_at, _seconds_to_start * self._uses_spares)
            if self._gains_from(loans := len(self._joined) + len(self._coming), fit, 0):
                fit.check()
                self._keep, self._why = loans, "which stood idle"
            else:
                self._cancel()

    def _start_ranks(self, fit: Fit, modules: list[str]) -> None:
        busy, granted = self._busy_cards(fit), [loan for loan in self._coming if not loan.is_lost]
        good = [loan for loan in granted if not any(card.is_called(loan.card or "") for card in busy)]
        wait = _SECONDS_AFTER_BUSY_CARDS if len(good) < len(granted) else _SECONDS_AFTER_A_LOST_RACE
        self._borrow_at = time.monotonic() + (wait if len(good) < self._asked_for else 0)
        chosen = good[: max(useful_ranks(self._size + min(len(good), self._asked_for), fit.pieces) - self._size, 0)]
        for loan in self._coming:
            if loan not in chosen:
                loan.give_back()
        self._coming, self._modules = chosen, None
        self._market.held = len(self._joined) + len(chosen)
        pool.followers_for(self._layout_with([*self._joined, *chosen]), preload=modules, has_borrowed=True)

    def _cancel(self, beyond: int = 0) -> None:
        if self._modules is not None:  # no rank has been started, and there may be more claims than wishes
            self._asked_for = min(self._asked_for, beyond)
            if beyond:
                self._market.held = len(self._joined) + self._asked_for
                return
        self._coming = self._give_back([*self._joined, *self._coming], len(self._joined) + beyond)[len(self._joined) :]

    def _give_back(self, loans: list[Loan], keep: int) -> list[Loan]:
        for rank, loan in enumerate(loans[keep:], self._own.world_size + keep):
            user = pool.process_of(rank)
            pool.dismiss(rank)
            loan.give_back(user)
        self._market.held = min(keep, len(loans))
        return loans[:keep]

    def _stay_at(self, ranks: int, reason: str) -> None:
        self._cancel()
        self._ceiling, self._keep = ranks, ranks - self._own.world_size
        trial = self._trial
        if trial.is_new(line := f"Trial {trial.id} does not grow beyond {count(ranks, 'device')}: {reason}"):
            (log.info if trial.reservation.is_automatic else log.warning)(line)
        self._retire_if_done()

    def _retire_if_done(self) -> None:
        if self._ceiling <= self._own.world_size and not self._joined:
            self._market.close()

    # A change

    def _layout_with(self, loans: list[Loan]) -> Layout:
        (node,) = self._own.nodes
        borrowed = (Device(0, loan.card) if self._own.on_gpu else Device(None) for loan in loans)
        return replace(self._own, nodes=(replace(node, devices=(*node.devices, *borrowed)),))

    def next_layout(self) -> Layout:
        """Between two calls. What is no longer needed goes back now."""
        self._size_before = self._size
        loans = self._give_back([*self._joined, *self._coming], self._keep)
        self._joined, self._coming = loans, []
        self._end_records(beyond=len(loans))
        return self._layout_with(loans)

    def give_up(self, error: Exception) -> Layout:
        """The next layout has not got as far as its first step, and rank 0 still holds all of the fit."""
        cause = f"the fit could not be moved to other ranks. {type(error).__name__}: {error}"
        if not self._joined:
            self._own = self._own.first_rank_only()
        self._joined = self._give_back(self._joined, 0)
        self._end_records(beyond=0)
        self._stay_at(self._size, cause)
        self._why = "after that failure"
        return self._own

    def has_changed(self, fit: Fit) -> None:
        """In the new call."""
        this_call, trial = call.current(), self._trial
        assert this_call is not None
        for loan, process in zip(self._joined, this_call.processes[self._own.world_size :], strict=True):
            if loan.joined_at is None:
                loan.joined_at = time.time()
                trial.borrowed.append(Borrowed(f"{process.node}/{process.card}", loan.asked_at, loan.joined_at))
        self._chances, self._pace.is_measuring = _CHANCES if self._joined else 0, False
        self._pace.measured_at = -math.inf
        if self._chances:
            self._pace.measure(self._size, fit.steps_in_a_group)
        if self._size != self._size_before:
            verb = "grows" if self._size > self._size_before else "shrinks"
            where = f" ({', '.join(each.card for each in this_call.processes)})" if self._own.on_gpu else ""
            change = f"{verb} from {self._size_before} to {count(self._size, 'device')}{where}"
            log.info("Trial %s %s at step %d, %s.", trial.id, change, fit.step, self._why)
        self._retire_if_done()

    def _end_records(self, beyond: int) -> None:
        for record in [each for each in self._trial.borrowed if each.until is None][beyond:]:
            record.until = time.time()
            self._trial.cards = self._trial.cards[: self._own.world_size + beyond]

    def _free_if_stuck(self) -> None:
        """In the market's thread. The fit may be waiting for the very task that waits for its devices."""
        batches, now = self._fit.batches_so_far if self._fit else 0, time.monotonic()
        if batches != self._last_batch[0]:
            self._last_batch = batches, now
        patience = max(_SECONDS_UNTIL_STUCK, 10 * max(self._pace.seconds.values(), default=0))
        if now - self._last_batch[1] > patience:
            self._trial.warn_once(
                f"Trial {self._trial.id} has run no batch for {patience:.0f} s while other work waits for the devices "
                "that it has borrowed. The devices go back to Ray now, though the trial's ranks can leave them only "
                "after the next step."
            )
            for loan in [*self._joined, *self._coming]:
                loan.give_back()

    def close(self) -> None:
        self._market.close()
        self._give_back([*self._joined, *self._coming], 0)
        self._end_records(beyond=0)
