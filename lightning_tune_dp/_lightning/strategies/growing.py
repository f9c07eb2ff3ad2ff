"""A fit under `max_devices`: one call after another, each on the ranks that the trial has at that time."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.resize import resizer
from lightning_tune_dp._lightning.resize.handover import Handover
from lightning_tune_dp._ranks.process.layout import Layout
from lightning_tune_dp._tune import trial
from lightning_tune_dp._tune.growth.borrower import Borrower

CallResult = tuple[bool, Any]


def is_possible(trainer: Trainer) -> bool:
    this_trial = trial.current()
    return this_trial is not None and this_trial.reservation.may_grow and trainer.state.fn == "fit"


def borrower_for(trainer: Trainer, layout: Layout) -> Borrower | None:
    this_trial, strategy = trial.current(), trainer.strategy
    if this_trial is None or not is_possible(trainer):
        return None
    if this_trial.reservation.is_automatic and (strategy.shards or not strategy.split_batches):  # type: ignore[attr-defined]
        return None
    if strategy.shards:  # type: ignore[attr-defined]
        raise ValueError(
            "A sharded model cannot move to other ranks while it trains, so `TuneFSDPStrategy` cannot go with "
            "`max_devices`. Leave `max_devices` out, or use `TuneDDPStrategy`."
        )
    if not strategy.split_batches:  # type: ignore[attr-defined]
        raise ValueError(
            "With `max_devices` the number of ranks changes during the fit, and with `split_batches=False` the batch "
            "would change with it. Leave one of them out."
        )
    return Borrower(this_trial, layout)


def fit(run: Callable[..., CallResult], contents: dict[str, Any], layout: Layout, borrower: Borrower) -> CallResult:
    token = resizer.borrower.set(borrower)
    try:
        with closing(borrower):
            outcome = run(contents | {"may_grow": True}, layout)
            while isinstance(handover := outcome[1], Handover):
                again = {"trainer": contents["trainer"], "may_grow": True}
                outcome = _go_on(run, again | {"handover": handover}, borrower)
            return outcome
    finally:
        resizer.borrower.reset(token)


def _go_on(run: Callable[..., CallResult], contents: dict[str, Any], borrower: Borrower) -> CallResult:
    """Until its ranks have the fit, a failure costs only those ranks."""
    handover, layout = contents["handover"], borrower.next_layout()
    while True:
        try:
            return run(contents, layout, while_pickling=handover.loops.travelling)
        except Exception as error:
            if handover.is_taken or layout.world_size == 1:
                raise
            layout = borrower.give_up(error)
