"""Code that scales by the number of ranks, as in `len(loader) // trainer.num_devices`.

It counts on a step having a batch for each rank. Where the ranks share one batch, only a single rank gives it the
schedule, rate, count of samples or batch size that one device would.
"""

import ast
import re
from collections.abc import Iterable
from enum import Enum
from types import FunctionType
from typing import Any, cast

from torch.optim.lr_scheduler import LRScheduler

from lightning_tune_dp._lightning.effects import hooks, user_code
from lightning_tune_dp._lightning.effects.factors import COUNTS_OF_RANKS, factors_in
from lightning_tune_dp._lightning.internals.data import shards_its_own_data
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._lightning.notices import Notices
from lightning_tune_dp._ranks.process import sources

_OF_A_FIT = "fit|train|optimizer|backward|grad|scheduler|sanity"
_OF_OTHER_CALLS = {
    "fit": "test|predict",
    "validate": f"{_OF_A_FIT}|test|predict",
    "test": f"{_OF_A_FIT}|val|predict",
    "predict": f"{_OF_A_FIT}|val|test",
}


def needs_one_rank(trainer: Trainer, arguments: Iterable[Any]) -> bool:
    """Before a call with those `arguments` is launched. If so, it warns."""
    if not trainer.strategy.split_batches or shards_its_own_data(trainer):  # type: ignore[attr-defined]
        return False
    stage, given = cast(Enum, trainer.state.fn).value, [*arguments, getattr(trainer, "datamodule", None)]
    data_modules = (each for each in given if isinstance(each, namespace_of(trainer).LightningDataModule))
    owners = [trainer.lightning_module, *data_modules, *callbacks_of(trainer)]
    names = (*hooks.OF_THE_SET_UP, *hooks.after_the_set_up(namespace_of(trainer)), *hooks.STEPS, "forward")
    found = hooks.among(owners, [name for name in names if not re.search(_OF_OTHER_CALLS[stage], name)])
    if not (counts := COUNTS_OF_RANKS & user_code.Reader().read_all((hook for *_, hook in found), owners).names):
        return False
    loading = (hook for _, name, hook in found if name == "setup" or name.endswith("_dataloader"))
    if any("DistributedSampler" in name for name in user_code.Reader().read_all(loading, owners).names):
        return False
    code = {function for *_, hook in found for function in _code_for_one_device(hook, owners)}
    if not (counts := counts & _factors_in(code)) or hooks.Hooks(trainer).train_as_under_ddp:
        return False
    Notices(0).warn(
        "scaling",
        f"`{stage}` runs on one device, since its code computes with `{min(counts)}`, and its result would depend "
        "on the number of devices. They share each batch, so leave that factor out. If each device is meant to have "
        "a batch of its own, pass `split_batches=False`.",
    )
    return True


def _code_for_one_device(hook: FunctionType, owners: list[object]) -> list[FunctionType]:
    """What the hook may run. Nothing if it gathers, since it then does count parts."""
    if (reader := user_code.Reader()).read_all([hook], owners).gathers:
        return []
    schedulers = (cls for cls in reader.classes if issubclass(cls, LRScheduler))
    return reader.functions + user_code.own_functions(each for cls in schedulers for each in vars(cls).values())


def _factors_in(code: set[FunctionType]) -> set[str]:
    """Without a source, any use of the number but a comparison may be one."""
    trees = {function: sources.of_function(function) for function in code}
    unread = (user_code.scan(function.__code__) for function, tree in trees.items() if tree is None)
    whole = ast.Module([each for tree in trees.values() if tree for each in tree.body], [])
    return factors_in(whole).union(*(each.names for each in unread if each.counts_ranks))
