"""The hooks on a parameter's gradient, which its pickle leaves out. On rank 0 alone a mask would not hold."""

from collections import OrderedDict
from typing import Any

import torch

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport import unpicklable

_WATCHERS = ("wandb.",)
"""Their hooks only log, to a run that the other ranks do not have."""


def reduce(parameter: torch.nn.Parameter, left_behind: set[str]) -> Any:
    def can_go(hook: Any) -> bool:
        if str(getattr(hook, "__module__", "")).startswith(_WATCHERS):
            return False
        if not (pickles := unpicklable.pickles(hook)):
            left_behind.add(getattr(hook, "__qualname__", type(hook).__name__))
        return pickles

    if not (tables := torch_internals.gradient_hooks_of(parameter)):
        return NotImplemented
    for name, table in tables.items():
        if len(going := OrderedDict((key, hook) for key, hook in table.items() if can_go(hook))) < len(table):
            tables[name] = going
    return *parameter.__reduce_ex__(5)[:2], tables, None, None, torch_internals.give_gradient_hooks


def warn_of(left_behind: set[str]) -> None:
    for name in sorted(left_behind):
        log.warning(
            "The gradient hook `%s` cannot be pickled, so only rank 0 has it. If it changes gradients, the result "
            "differs from one device's. Register it in `setup()`.",
            name,
        )
