"""Runs `fit`, `validate`, `test` or `predict` on all ranks, with the caller's own objects as rank 0."""

import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from enum import Enum
from functools import partial
from typing import Any, cast

from lightning_utilities.core.overrides import is_overridden

from lightning_tune_dp._lightning.data import loaders
from lightning_tune_dp._lightning.effects import unguarded_hooks
from lightning_tune_dp._lightning.effects.hooks import Hooks
from lightning_tune_dp._lightning.internals import sending
from lightning_tune_dp._lightning.internals.data import shards_its_own_data
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.notices import Notices
from lightning_tune_dp._lightning.resize.resizer import Resizer
from lightning_tune_dp._lightning.stored_paths import stored
from lightning_tune_dp._lightning.strategies import growing, own_folders, probe, scaling
from lightning_tune_dp._ranks import call, leader, local_ray
from lightning_tune_dp._ranks.process import environment
from lightning_tune_dp._ranks.process.devices import from_torch
from lightning_tune_dp._ranks.transport import group
from lightning_tune_dp._tune import reporting, trial


@stored
class Launcher:
    """It holds nothing, since it is pickled with the Trainer."""

    is_interactive_compatible = True

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer, **kwargs: Any) -> Any:
        arguments = inspect.signature(function).bind(*args, **kwargs).arguments
        contents = {**arguments, "trainer": trainer, "method": function}
        this_trial = trial.current()
        if this_trial is not None and this_trial.shares_files_in:
            own_folders.keep_apart(trainer, this_trial)
        with this_trial.around_a_call(trainer) if this_trial else nullcontext():
            return self._carry_out(contents, this_trial)

    def _carry_out(self, contents: dict[str, Any], this_trial: trial.Trial | None) -> Any:
        trainer, this_call = contents["trainer"], call.current()
        if this_call is None or this_call.thread != threading.get_ident():
            with nullcontext() if (this_probe := probe.current.get()) is None else this_probe.watching(trainer):
                tuner_exit, result = _launch(contents)
        elif this_call.has_trainer:
            raise RuntimeError(
                "A Trainer with a lightning_tune_dp strategy was called from inside another's `fit`, `validate`, "
                '`test` or `predict`, which is using the ranks. Give the inner one `strategy="auto", devices=1`.'
            )
        else:
            if this_trial is not None and this_trial.reservation.may_grow and not this_trial.tenant:
                this_trial.warn_once("Inside `run_on_ranks` a trial does not grow, so `max_devices` has no effect.")
            tuner_exit, result = _run(contents, this_call)
        if tuner_exit:
            raise sending.tuner_exit(trainer)
        return result

    def kill(self, signum: object) -> None:
        """The other ranks end with this process."""


def _launch(contents: dict[str, Any]) -> tuple[bool, Any]:
    trainer = contents["trainer"]
    strategy, this_trial = trainer.strategy, trial.current()
    devices = tuple(map(from_torch, strategy.parallel_devices))
    alone = _has_one_batch_to_predict(contents)
    is_held_back = not alone and this_trial is not None and this_trial.needs_one_rank()
    if this_trial is not None:
        layout = this_trial.layout(gpu=devices[0].index is not None, devices=len(devices))
        contents["announce"] = not this_trial.used_its_ranks
        this_trial.used_its_ranks = True
        if this_trial.tenant and this_trial.tenant.needs_pieces:
            strategy.impose_pieces()
    else:
        layout = local_ray.layout_for(devices[:1]) if alone else local_ray.layout_for(devices, strategy.num_nodes)
    if not is_held_back and (layout.world_size > 1 or growing.is_possible(trainer)):
        is_held_back = scaling.needs_one_rank(trainer, contents.values()) or _evaluates_into_one_file(trainer)
    if alone or is_held_back:
        layout = layout.first_rank_only()
    data_module = namespace_of(trainer).LightningDataModule
    new_datamodule = any(isinstance(part, data_module) for part in contents.values())
    hidden = {environment.MASK: ""} if this_trial is not None and not this_trial.reservation.holds_gpus else {}
    run = partial(
        leader.run,
        _run_sent,
        backend=strategy.process_group_backend,
        timeout=strategy.timeout or group.DEFAULT_TIMEOUT,
        while_pickling=lambda: sending.travelling_light(trainer, new_datamodule=new_datamodule),
        needs_group=not alone,
    )
    with environment.changed(hidden):
        if is_held_back or (borrower := growing.borrower_for(trainer, layout)) is None:
            return run(contents, layout)
        return growing.fit(run, contents, layout, borrower)


def _evaluates_into_one_file(trainer: Trainer) -> bool:
    """If so, it says so."""
    stage = {"validate": "validation", "test": "test", "predict": "predict"}.get(cast(Enum, trainer.state.fn).value)
    if stage is None or trainer.strategy.shards or shards_its_own_data(trainer):  # type: ignore[attr-defined]
        return False
    if does := unguarded_hooks.add_to_a_file(Hooks(trainer).in_steps(stage)):
        Notices(0).say(
            "one file",
            f"The {stage} steps run on one device, since they add to a file, whose rows must come in order. To divide "
            "them, return the rows or append them to a list, and write the file at the end.",
        )
    return does


def _has_one_batch_to_predict(contents: dict[str, Any]) -> bool:
    """Then rank 0 would get it anyway, and a backtest makes thousands of such calls."""
    trainer = contents["trainer"]
    if not trainer.predicting or trainer.strategy.shards:
        return False
    source = contents["datamodule"] if contents["dataloaders"] is None else contents["dataloaders"]
    base = namespace_of(trainer).LightningDataModule
    if isinstance(source, base):
        if is_overridden("setup", source, base) or is_overridden("prepare_data", source, base):
            return False
        try:
            source = source.predict_dataloader()
        except Exception:  # it needs its Trainer, or it will fail again where the user expects it to
            return False
    return (
        loaders.has_indices(source)
        and loaders.distributed_sampler_of(source) is None
        and loaders.length_of(source) == 1
    )


def _run_sent(contents: dict[str, Any]) -> tuple[bool, Any]:
    this_call, trainer = call.current(), contents["trainer"]
    assert this_call is not None
    if contents.pop("announce", False) and trainer.state.fn != "fit":  # `fit` waits until it knows the batch
        reporting.announce(trainer.strategy.kind)
    if "handover" in contents:
        contents["handover"].unpack(this_call.rank)
    outcome = _follow(contents, this_call) if this_call.rank else _run(contents, this_call)
    reporting.read_meters()
    return outcome


def _follow(contents: dict[str, Any], this_call: call.Call) -> tuple[bool, Any]:
    trainer = contents["trainer"]
    sending.compile_again(trainer)
    with _quietly():
        try:
            tuner_exit, _ = _run(contents, this_call)
        except BaseException as error:
            this_call.leave(error)
            with suppress(Exception):
                sending.finish_after(trainer, error)
            raise
        if tuner_exit:
            sending.finish_after_tuner_exit(trainer)
    return False, None


def _run(contents: dict[str, Any], this_call: call.Call) -> tuple[bool, Any]:
    """Whether the call ended as `lr_find` does, and its result. That of a fit which has been left is its `Handover`."""
    trainer, may_grow = contents.pop("trainer"), contents.pop("may_grow", False)
    with trainer.strategy.taking_part(trainer, this_call, may_grow=may_grow) as run:
        resizer = Resizer(run) if may_grow else None
        try:
            with resizer.awaited() if resizer else nullcontext():
                if resizer and "handover" in contents:
                    resizer.go_on(contents["handover"])
                    return False, None
                return False, contents.pop("method")(**contents)
        except sending.tuner_exit(trainer):
            return True, None
    handover = resizer.handover if resizer else None
    assert handover is not None
    handover.pack()
    return False, handover


@contextmanager
def _quietly() -> Iterator[None]:
    """Lightning prints some of its banners on every rank."""
    with ExitStack() as stack:
        for name in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logger.level, logging.WARNING))
        yield
