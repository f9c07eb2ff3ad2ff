"""A checkpoint of another trial, as under PBT, overwrites the optimizers' and schedulers' settings with the donor's.

Whatever this trial's model has set differently from the donor's is put back. All else goes on from the donor.
"""

import copy
import math
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Iterator, Set
from contextlib import contextmanager, suppress
from fractions import Fraction
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ConstantLR, LinearLR, LRScheduler, SequentialLR

from lightning_tune_dp._lightning.effects import kinds
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.resume.optimizers import with_inner
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport.digests import digest

Settings = dict[str, Any]
"""Fields of a checkpoint's record."""


def settings_of(trainer: Trainer) -> Settings:
    """While the optimizers are as the model made them."""
    return {
        "optimizer_settings": [list(map(_settings_in, each.param_groups)) for each in trainer.optimizers],
        "scheduler_settings": _plain(schedules_of(trainer)),
    }


def schedules_of(trainer: Trainer) -> list[Any]:
    """Loading a checkpoint gives the schedulers other objects, and leaves these as they are."""
    return [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]


def length_of(trainer: Trainer) -> Settings:
    """Once the fit has its loader. With `max_steps`, a schedule's length does not follow from the batch size."""
    steps = trainer.num_training_batches / trainer.accumulate_grad_batches
    return {"steps_in_an_epoch": math.ceil(steps) if steps < math.inf and trainer.max_steps == -1 else None}


@contextmanager
def applied(trainer: Trainer, donors: Settings, own: Settings, own_schedules: list[Any]) -> Iterator[None]:
    """Around the hooks at the start, and the return of the fit's changes, on which a rate may depend."""
    for optimizer, old, new in zip(
        trainer.optimizers, donors["optimizer_settings"], own["optimizer_settings"], strict=False
    ):
        _put_back_in_groups(optimizer, old, new)
    configs = trainer.lr_scheduler_configs
    users = Counter(config.scheduler.optimizer for config in configs)
    schedules = donors.get("scheduler_settings") or [None] * len(configs)  # formats 1 and 2 have none
    steps, donors_steps = own["steps_in_an_epoch"], donors.get("steps_in_an_epoch")
    stretch = Fraction(steps, donors_steps) if steps and donors_steps else 1
    for config, old, new in zip(configs, schedules, own_schedules, strict=False):
        scheduler, unknown = config.scheduler, _without_rates(_plain(new))
        _merge(scheduler, unknown if old is None else old, new)
        for each in with_inner([scheduler]) if config.interval == "step" else ():
            if getattr(each, "last_epoch", 0) > 0:  # with another batch size, as far through the epochs as the donor
                each.last_epoch = int(each.last_epoch * stretch)
        if (
            old is not None
            and _without_rates(old) != unknown
            and users[scheduler.optimizer] == 1
            and _warms_up(scheduler)
        ):
            _replay(scheduler, new, own["optimizer_settings"][trainer.optimizers.index(scheduler.optimizer)])
    with _at_the_first_rates(trainer, own):
        yield
    for scheduler in (config.scheduler for config in configs):
        if users[scheduler.optimizer] == 1:
            _compute_rates_anew(scheduler)
        torch_internals.note_last_rates(scheduler)


@contextmanager
def _at_the_first_rates(trainer: Trainer, own: Settings) -> Iterator[None]:
    """A hook may take them for the base of a schedule of its own."""
    optimizers = zip(trainer.optimizers, own["optimizer_settings"], strict=False)
    pairs = (pair for each, first in optimizers for pair in zip(each.param_groups, first, strict=False))
    groups = [(group, group["lr"], first["lr"]) for group, first in pairs if "lr" in first]
    for group, _, first_rate in groups:
        group["lr"] = first_rate
    yield
    for group, rate, _ in groups:
        group["lr"] = rate


def _plain(value: Any, above: tuple[int, ...] = ()) -> Any:
    """What loads with `weights_only`, and None for what is no setting."""
    if id(value) in above:
        return None
    above = (*above, id(value))
    if (entries := _entries_of(value)) is not None:
        return {_plain(key): _plain(each, above) for key, each in entries.items() if _is_a_key(key)}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(_plain(each, above) for each in value)
    if isinstance(value, np.ndarray | torch.Tensor):
        return digest(value).hex() if value.ndim else _plain(value.item())
    if type(value) in (bool, str):
        return value
    if isinstance(value, Collection):  # such as an OmegaConf config
        return digest(repr(sorted(value, key=repr) if isinstance(value, Set) else value)).hex()
    return int(value) if isinstance(value, Integral) else float(value) if isinstance(value, Real) else None


def _entries_of(value: Any) -> dict[Any, Any] | None:
    """Also of a scheduler that another wraps, and of an object such as the script's arguments."""
    if isinstance(value, dict | LRScheduler):
        return value if isinstance(value, dict) else value.state_dict()
    is_the_users = kinds.can_hold_state(type(value)) and not isinstance(value, torch.nn.Module | Optimizer | Collection)
    return getattr(value, "__dict__", None) if is_the_users or isinstance(value, Namespace | SimpleNamespace) else None


def _is_a_key(key: Any) -> bool:
    return type(key) is str or isinstance(key, Real)


def _settings_in(group: dict[str, Any]) -> dict[str, Any]:
    """Numbers, pairs of them and flags."""
    plain = {name: _plain(value) for name, value in group.items() if name != "params"}
    plain = {name: tuple(value) if type(value) is list else value for name, value in plain.items()}
    return {
        name: value
        for name, value in plain.items()
        if all(isinstance(each, Real) for each in (value if type(value) is tuple else (value,)))
    }


def _put_back_in_groups(optimizer: Optimizer, donors: list[Settings], own: list[Settings]) -> None:
    """A learning rate keeps its place in its schedule."""
    for number, group in enumerate(optimizer.param_groups):
        is_first = number < min(len(donors), len(own))  # one that was added, as in fine-tuning, follows group 0
        old, new = (each[number * is_first] for each in (donors, own))
        changed = {name: value for name, value in new.items() if old.get(name) != value}
        base = "initial_lr" if "initial_lr" in new else "lr"
        copies = (name for name in group.keys() - old.keys() if name.endswith("_lr") and group[name] == old.get("lr"))
        changed |= dict.fromkeys(copies, new.get("lr"))  # which a hook has made, as of `initial_lr`
        if not is_first:
            changed = {name: value for name, value in changed.items() if group.get(name) == old.get(name)}
        if new.get(base) != old.get(base) and old.get(base):
            changed["lr"] = new[base] * (group["lr"] / old[base])
        if any(not group.get(name) and (value is True or name == "momentum") for name, value in changed.items()):
            for parameter in group["params"]:  # a flag such as `amsgrad` needs state that the donor has not kept
                optimizer.state.pop(parameter, None)
        group.update(changed)


def _without_rates(settings: Any) -> Any:
    """It also stands in for a donor of which only the optimizers' settings are known."""
    if isinstance(settings, dict):
        return {
            key: None if key in ("base_lrs", "_last_lr") else _without_rates(each) for key, each in settings.items()
        }
    return list(map(_without_rates, settings)) if isinstance(settings, list) else settings


def _merge(now: Any, old: Any, new: Any) -> Any:
    """`now` with whatever `new` has in the place of `old`, which is plain."""
    if old == _plain(new):
        return now
    if isinstance(old, dict) and not isinstance(now, Counter) and (own := _entries_of(new)) is not None:
        has_a_state = isinstance(now, LRScheduler) or (isinstance(new, dict) and hasattr(now, "load_state_dict"))
        entries = now.state_dict() if has_a_state else _entries_of(now)
        if entries is not None:
            entries |= {key: _merge(entries.get(key), old.get(key), own[key]) for key in filter(_is_a_key, own)}
            if has_a_state:
                now.load_state_dict(entries)
            return now
    if all(isinstance(each, list) for each in (now, old, new)) and len(old) == len(new) <= len(now):
        return [*map(_merge, now, old, new), *now[len(new) :]]
    return new


def _warms_up(scheduler: Any) -> bool:
    """With torch's schedulers alone. Those multiply the last rate, and from the donor's would miss their peak."""
    inner = list(with_inner([scheduler]))
    are_torchs = all(type(each).__module__ == LRScheduler.__module__ for each in inner)
    return are_torchs and any(isinstance(each, LinearLR | ConstantLR | SequentialLR) for each in inner)


def _replay(scheduler: Any, first_state: dict[str, Any], first_groups: list[Settings]) -> None:
    steps = next(each.last_epoch for each in with_inner([scheduler]) if hasattr(each, "last_epoch"))
    scheduler.load_state_dict(first_state)
    for group, first in zip(scheduler.optimizer.param_groups, first_groups, strict=False):
        group["lr"] = first["lr"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it steps before the optimizer
        for _ in range(steps):
            scheduler.step()


def _compute_rates_anew(scheduler: Any) -> None:
    """If they follow from its place alone, not from earlier rates. The donor's would hold until its next step."""
    groups = scheduler.optimizer.param_groups
    rates = [group["lr"] for group in groups]

    def following(before: list[float]) -> list[float]:
        for group, rate in zip(groups, before, strict=True):
            group["lr"] = rate
        return list(copy.copy(scheduler).get_lr())

    with warnings.catch_warnings(), suppress(AttributeError, NotImplementedError, TypeError):  # it has no such `get_lr`
        warnings.simplefilter("ignore")  # that it is called outside a step
        if (computed := following(rates)) == following([rate + 1 for rate in rates]) and len(computed) == len(groups):
            rates = computed
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
