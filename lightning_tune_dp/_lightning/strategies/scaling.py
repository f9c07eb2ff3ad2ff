"""A set-up that scales by the number of ranks, as in `len(loader) // trainer.num_devices`.

It counts on a step having a batch for each rank. Where the ranks share one batch, only a single rank gives it the
schedule, rate or batch size that one device would.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterable
from contextlib import suppress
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

_SCHEDULING = ("on_fit_start", "on_train_start", "optimizer_step", "lr_scheduler_step")
_SETTING_UP = {
    "fit": (*hooks.OF_THE_SET_UP, "train_dataloader", "val_dataloader", *_SCHEDULING),
    "validate": ("setup", "val_dataloader"),
    "test": ("setup", "test_dataloader"),
    "predict": ("setup", "predict_dataloader"),
}


def needs_one_rank(trainer: Trainer, arguments: Iterable[Any]) -> bool:
    """Before a call with those `arguments` is launched. If so, it warns."""
    if not trainer.strategy.split_batches or shards_its_own_data(trainer):  # type: ignore[attr-defined]
        return False
    stage, given = cast(Enum, trainer.state.fn).value, [*arguments, getattr(trainer, "datamodule", None)]
    data_modules = (each for each in given if isinstance(each, namespace_of(trainer).LightningDataModule))
    owners = [trainer.lightning_module, *data_modules, *callbacks_of(trainer)]
    set_up = (reader := user_code.Reader()).read_all(_hooks_of(owners, _SETTING_UP[stage]), owners)
    if not (counts := COUNTS_OF_RANKS & set_up.names):
        return False
    code = [*reader.functions, *(each for cls in reader.classes for each in _methods_of_a_scheduler(cls))]
    if not (counts := counts & factors_in(ast.Module(list(map(_source_of, code)), []))):
        return False
    is_for_ddp = set_up.gathers or any("DistributedSampler" in name for name in set_up.names)
    if is_for_ddp or hooks.Hooks(trainer).train_as_under_ddp:
        return False
    Notices(0).warn(
        "scaling",
        f"`{stage}` runs on one device, since its set-up computes with `{min(counts)}`, and its result would depend "
        "on the number of devices. They share each batch, so leave that factor out. If each device is meant to have "
        "a batch of its own, pass `split_batches=False`.",
    )
    return True


def _hooks_of(owners: list[object], names: Iterable[str]) -> list[FunctionType]:
    return user_code.own_functions(getattr(owner, name, None) for owner in owners for name in names)


def _methods_of_a_scheduler(cls: type) -> list[FunctionType]:
    return user_code.own_functions(vars(cls).values()) if issubclass(cls, LRScheduler) else []


def _source_of(function: FunctionType) -> Any:
    with suppress(OSError, SyntaxError):
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    return ast.Pass()
