"""Hooks between the steps that were written for DDP, and gather the ranks' outputs by themselves."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_tune_dp._lightning.effects.collected import Collected
from lightning_tune_dp._lightning.effects.hooks import Hooks
from lightning_tune_dp._lightning.effects.own_shares import OwnShares
from lightning_tune_dp._lightning.effects.user_code import Reading
from lightning_tune_dp._lightning.notices import Notices
from lightning_tune_dp._lightning.step.collectives import Collectives
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._upstream import Seam, replaced

_MOVE_NO_DATA = {"barrier", "broadcast", "broadcast_object_list"}


class Gathering:
    def __init__(self, channel: Channel, collectives: Collectives, notices: Notices) -> None:
        self._collectives, self._notices = collectives, notices
        self._shares = OwnShares(channel)
        self._unmerged: dict[str, set[str]] = {}
        self._has_shown_shares = False

    def attach(self, hooks: Hooks, stack: ExitStack, *, sharded: bool) -> None:
        for owner, name, code in hooks.between_steps:
            if code.gathers:
                stack.enter_context(Seam(owner, name).wrapped(partial(self._run_on_shares, code)))
            elif name.endswith("_end") and not (sharded or code.may_sync_a_new_metric or code.names & _MOVE_NO_DATA):
                stack.enter_context(Seam(owner, name).wrapped(partial(self._watch, f"{type(owner).__name__}.{name}")))

    def after_steps(self, stage: str, collected: Collected | None) -> None:
        """`collected` is None if every rank has run every batch."""
        self._shares.remember(collected.merged if collected else [])
        self._unmerged[stage] = collected.unmerged_names if collected else set()
        self._collectives.ranks_are_alike, self._has_shown_shares = True, False

    def sees_the_whole(self, stage: str) -> bool:
        return not (self._has_shown_shares or self._unmerged.get(stage))

    def sees_a_share(self, code: Reading) -> bool:
        return any(code.names & names for names in self._unmerged.values())

    def _run_on_shares(self, code: Reading, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (code.is_written_for_ddp or self.sees_a_share(code)):
            return hook(*args, **kwargs)
        self._has_shown_shares = True
        with (
            self._shares.shown(to_torch=code.calls_torch_collective) as is_lent,
            replaced(self._collectives, "ranks_are_alike", False),
            replaced(self._collectives, "standing_in", is_lent),
        ):
            return hook(*args, **kwargs)

    def _watch(self, name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For a collective that the hook's code did not show, such as that of a metric which a library has made."""
        before = torch_internals.collectives_so_far()
        result = hook(*args, **kwargs)
        if torch_internals.collectives_so_far() != before:
            self._notices.warn(
                name,
                f"`{name}` has combined values across the ranks, but each rank already holds the outputs of all, so a "
                "sum or a count comes out too large. If the hook makes a torchmetrics object, pass it "
                "`sync_on_compute=False` or make it in `__init__`. Otherwise gather with `self.all_gather`.",
            )
        return result
