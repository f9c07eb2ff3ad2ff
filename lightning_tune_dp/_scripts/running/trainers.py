"""Puts a script's Trainers on the trial's devices.

Nothing public beats an argument that the script passes, so the constructor is wrapped while the script runs.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch

from lightning_tune_dp._lightning.effects.factors import COUNTS_OF_RANKS
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.strategies.ddp import TuneDDPStrategy
from lightning_tune_dp._log import count
from lightning_tune_dp._ranks import call
from lightning_tune_dp._ranks.process import environment
from lightning_tune_dp._scripts.running.libraries import Libraries
from lightning_tune_dp._scripts.running.output import say_once
from lightning_tune_dp._scripts.running.own_code import OwnCode
from lightning_tune_dp._tune.trial import Trial
from lightning_tune_dp._upstream import set_for_a_while

_PACKAGES: tuple[Any, ...] = (lightning.pytorch, pytorch_lightning)
_PLAIN = tuple(getattr(each.strategies, name) for each in _PACKAGES for name in ("DDPStrategy", "SingleDeviceStrategy"))
_ENVIRONMENTS = tuple(import_module(f"{each.__name__}.plugins.environments").ClusterEnvironment for each in _PACKAGES)


class Trainers:
    def __init__(self, this: Trial, code: OwnCode, libraries: Libraries) -> None:
        self._this, self._code, self._libraries = this, code, libraries
        self._has_a_batch_for_each_rank = self._is_for_one_device = self._shards_its_data = False

    @contextmanager
    def on_the_trials_devices(self, after_each: Callable[[Trainer], None] = lambda trainer: None) -> Iterator[None]:
        if self._this.can_use_its_gpus():
            self._this.take_back_its_cards()
            torch.cuda.init()  # until then `torch.cuda.device_count` goes by the mask that the script sets
        if self._this.reservation.devices > 1 or self._this.reservation.may_grow:
            self._this.needs_one_rank = self._needs_one_rank
        with ExitStack() as stack:
            for package in _PACKAGES:
                wrapped = self._wrapped(package.Trainer.__init__, after_each)
                stack.enter_context(set_for_a_while(package.Trainer, "__init__", wrapped))
            yield

    def _wrapped(self, construct: Callable[..., None], after_each: Callable[[Trainer], None]) -> Callable[..., None]:
        @functools.wraps(construct)  # LightningCLI reads its signature
        def __init__(trainer: Trainer, **given: Any) -> None:
            if call.current() is not None:  # the ranks are in use, as by a callback that trains a probe
                alone = {} if _is_ours(given.get("strategy")) else {"strategy": "auto", "devices": 1}
                construct(trainer, **given | alone)
            else:
                construct(trainer, **given | self._overrides(given))
                after_each(trainer)

        return __init__

    def _overrides(self, given: dict[str, Any]) -> dict[str, Any]:
        reservation, strategy = self._this.reservation, given.get("strategy", "auto")
        written_for = _count(given.get("devices")) * int(given.get("num_nodes", 1))
        overrides: dict[str, Any] = {"devices": "auto", "num_nodes": 1}
        self._is_for_one_device = written_for == 1 and not _is_ours(strategy)
        words = self._code.words()
        deals = any("DistributedSampler" in name for name in words.used) or bool(COUNTS_OF_RANKS & words.strides)
        self._shards_its_data = deals or not given.get("use_distributed_sampler", True)
        if not _is_ours(strategy):
            overrides["strategy"] = self._in_place_of(strategy, written_for)
        elif written_for > 1 and not getattr(strategy, "split_batches", True):
            overrides = {}  # another number would change its batch, so that is refused
        if given.get("accelerator", "auto") not in ("auto", "cpu") and not self._this.can_use_its_gpus():
            overrides["accelerator"] = "cpu"
        plugins = given.get("plugins") or []
        plugins = plugins if isinstance(plugins, list | tuple) else [plugins]
        if environments := [each for each in plugins if isinstance(each, _ENVIRONMENTS)]:
            overrides["plugins"] = [each for each in plugins if each not in environments]
        typed = [
            f"{name}={_as_typed(environments if name == 'plugins' else given[name])}"
            for name in overrides
            if given.get(name, "auto") not in ("auto", overrides[name])
        ]
        if self._this.take_back_its_cards():
            typed.append(environment.MASK)
        if typed:
            devices = count(reservation.devices, "GPU" if reservation.holds_gpus else "CPU rank")
            batch = f" A step still has the batch of {written_for} devices." if written_for > 1 else ""
            batch = "" if _is_ours(strategy) else batch
            where = (
                "the search chooses the devices"
                if reservation.is_automatic
                else f"each trial runs on its own {devices}"
            )
            say_once(f"The script's {', '.join(typed)} is overridden: {where}.{batch}")
        return overrides

    def _in_place_of(self, strategy: Any, written_for: int) -> TuneDDPStrategy:
        is_named = isinstance(strategy, str) and strategy.lower().startswith(("auto", "ddp", "single_device"))
        if not (is_named or strategy is None or type(strategy) in _PLAIN):
            raise ValueError(
                f"The script's Trainer has `strategy={_as_typed(strategy)}`, which cannot run on a trial's devices. "
                'Use "auto" or "ddp". For a model that does not fit on one card, import lightning_tune_dp and use '
                '"tune_fsdp".'
            )
        reservation = self._this.reservation
        if written_for > 1 and written_for == reservation.devices and not reservation.may_grow:
            self._has_a_batch_for_each_rank = True
            return TuneDDPStrategy(split_batches=False)
        ours, words = TuneDDPStrategy(), self._code.words()
        ours.is_for_one_device = written_for == 1
        sees_more = written_for == 1 and reservation.devices > 1 and self._this.can_use_its_gpus()
        if sees_more and "device_count" in words.factors:
            raise ValueError(
                f"The script computes with `device_count`, which is {reservation.devices} in a trial, so its score "
                "may not be that of one device. Give each trial one device, or let the search choose."
            )
        if written_for > 1:
            if asked := COUNTS_OF_RANKS & (words.used | words.texts):
                raise ValueError(
                    f"The script's Trainer was written for {written_for} devices, and its code reads `{min(asked)}`. "
                    f"So on {reservation.devices} its batch may not be the same. Give each trial {written_for} "
                    "devices, or have the script ask for one."
                )
            ours.batches_in_a_step = written_for
        return ours

    def _needs_one_rank(self) -> bool:
        if change := self._libraries.change():
            problem = f"The script changes `{change}` in a library, and the other ranks of a trial would not see that."
        elif (module := self._libraries.import_writes.module) and not self._has_a_batch_for_each_rank:
            problem = f"`{module}` empties or removes a file as it is imported, and other ranks would do so again."
        elif self._is_for_one_device and self._shards_its_data:
            problem = "The script deals out its data by itself, so each further rank would add to its batch."
        elif self._is_for_one_device and (counts := COUNTS_OF_RANKS & self._code.words().factors):
            problem = f"The script computes with `{min(counts)}`, so its score would depend on the number of ranks."
        else:
            return False
        if self._this.reservation.is_automatic:
            return True
        if self._has_a_batch_for_each_rank:
            raise ValueError(f"{problem} Give each trial one device.")
        say_once(f"{problem} So each trial trains on one device. Ask for one, and more trials run.", logging.WARNING)
        return True


def _is_ours(strategy: Any) -> bool:
    return isinstance(strategy, TuneDDPStrategy) or (isinstance(strategy, str) and strategy.lower().startswith("tune_"))


def _count(devices: Any) -> int:
    """ "auto" and -1 say nothing of the batch that the script was meant to have."""
    if isinstance(devices, str) and "," in devices:
        return len([each for each in devices.split(",") if each.strip()])
    if isinstance(devices, int) or (isinstance(devices, str) and devices.strip().isdigit()):
        return max(int(devices), 1)
    return 1 if devices is None or isinstance(devices, str) else len(devices)


def _as_typed(value: Any) -> str:
    if type(value) is list:
        return f"[{', '.join(map(_as_typed, value))}]"
    return repr(value) if isinstance(value, str | int | None) or hasattr(value, "__len__") else type(value).__name__
