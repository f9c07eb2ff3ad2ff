"""Tune checkpoints: writing them, and going on from one when Tune starts a trial again.

Tune runs the trial's function from its top. Its Trainer calls that report are numbered, and a checkpoint says which one
wrote it. Calls before that one run again in silence, since the code after them may need their results.
"""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import fsspec
import pyarrow.fs
import torch
from ray import tune

from lightning_tune_dp._lightning.lightning_internals import Inside, namespace_of
from lightning_tune_dp._ranks import torch_internals
from lightning_tune_dp._tune import trial

KEY = "lightning_tune_dp"
"""Our entry, both in the Lightning file and in the metadata of Tune's checkpoint. Users store these."""
_FORMAT = 1
_last_fit: WeakKeyDictionary[Any, tuple[int, list[Any]]] = WeakKeyDictionary()
"""For each Trainer: the number of its last fit, and the optimizer settings that the model then asked for."""


class Progress:
    """One Trainer call's place in its trial, on one rank."""

    def __init__(self, trainer: Any, *, leads: bool) -> None:
        """Every rank calls this, during `setup`. If a Trainer has several report callbacks, the first one `leads`."""
        self.reports = 0
        self.record_being_saved: dict[str, Any] | None = None
        self._loaded: dict[str, Any] | None = None
        self._restored: dict[str, Any] | None = None
        self._fits = trainer.state.fn == "fit"
        this, place = trial.current(), None
        if this is not None and trainer.is_global_zero:
            this.reporting_calls += leads
            note = this.checkpoint.get_metadata().get(KEY) if this.checkpoint else None
            place = (this.id, this.reporting_calls - 1, note)
        agreed: Any = trainer.strategy.broadcast(place) or (None, 0, None)
        self._trial_id, self._number, note = agreed
        resumes = note is not None and self._fits and note["fit"] == self._number
        self.is_silent = self._trial_id is None or (note is not None and not resumes and self._number <= note["call"])
        if resumes and leads:
            with _directory_of(this.checkpoint if this else None) as directory:
                self._loaded = Inside(trainer).preload_checkpoint(os.path.join(directory, note["filename"]))

    def on_load(self, checkpoint: dict[str, Any]) -> None:
        """If the user passed a `ckpt_path`, Lightning has loaded that in place of ours."""
        if checkpoint is self._loaded:
            self._restored = checkpoint[KEY]
        self._loaded = None

    def on_fit_start(self, trainer: Any) -> None:
        """The optimizers are as the model made them, and not yet overwritten from the checkpoint."""
        _last_fit[trainer] = (
            self._number,
            [[_numbers_in(group) for group in each.param_groups] for each in trainer.optimizers],
        )
        if self._restored is not None:
            self.reports, trainer.should_stop = self._restored["reports"], self._restored["should_stop"]
            trainer.callback_metrics.update(self._restored["metrics"])

    def on_train_start(self, trainer: Any) -> None:
        record, self._restored = self._restored, None
        if record is None:
            return
        if record["trial_id"] != self._trial_id:
            _apply_mutations(trainer, record["optimizer_settings"], _last_fit[trainer][1])
        inside = Inside(trainer)
        if not record["epoch_ended"]:
            inside.resume_in_mid_epoch()
            return
        if trainer.is_global_zero:
            torch.set_rng_state(record["random_state"].cpu())  # so that the shuffles go on, and do not start over
        inside.resume_at_epoch_start()

    @contextmanager
    def checkpoint(self, trainer: Any, filename: str, *, epoch_ended: bool) -> Iterator[tune.Checkpoint | None]:
        """Every rank calls this, and rank 0 gets the checkpoint."""
        fit, settings = _last_fit.get(trainer, (None, []))
        self.record_being_saved = {
            "format": _FORMAT,
            "trial_id": self._trial_id,
            "reports": self.reports,
            "epoch_ended": epoch_ended,
            "should_stop": bool(trainer.should_stop) or not self._fits,
            "metrics": {
                name: value.detach().cpu()
                for name, value in trainer.callback_metrics.items()
                if isinstance(value, torch.Tensor)
            },
            "optimizer_settings": settings,
            "random_state": torch.get_rng_state(),
        }
        with _scratch(trainer) as (url, checkpoint):
            try:
                trainer.save_checkpoint(f"{url}/{filename}", weights_only=False)
            finally:
                self.record_being_saved = None
            if not trainer.is_global_zero:
                yield None
                return
            checkpoint.set_metadata({KEY: {"format": _FORMAT, "call": self._number, "fit": fit, "filename": filename}})
            yield checkpoint


@contextmanager
def _directory_of(checkpoint: tune.Checkpoint | None) -> Iterator[str]:
    if checkpoint is None:
        yield "rank 0"  # which reads the file for everyone
    else:
        with checkpoint.as_directory() as directory:
            yield directory


@contextmanager
def _scratch(trainer: Any) -> Iterator[tuple[str, tune.Checkpoint]]:
    """Somewhere to write until Tune has copied the file.

    That is in memory where Lightning can write there: Tune may end the process inside `report`, with no clean-up.
    """
    writer = trainer.strategy.checkpoint_io
    if type(writer).save_checkpoint is namespace_of(trainer).plugins.TorchCheckpointIO.save_checkpoint:
        memory, path = fsspec.filesystem("memory"), f"/{KEY}-{uuid.uuid4().hex}"
        memory.mkdir(path)
        try:
            yield f"memory://{path}", tune.Checkpoint(path, pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(memory)))
        finally:
            memory.rm(path, recursive=True)
    else:
        with tempfile.TemporaryDirectory() as directory:
            yield directory, tune.Checkpoint(directory)


def _numbers_in(group: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(plain, value)) if all(isinstance(item, Real) for item in value) else None
        return float(value) if isinstance(value, Real) and not isinstance(value, bool) else None

    return {name: plain(value) for name, value in group.items() if plain(value) is not None}


def _apply_mutations(trainer: Any, donors: list[Any], own: list[Any]) -> None:
    """The checkpoint is another trial's, as under PBT, and has just overwritten this trial's new settings.

    Whatever the model set differently from the donor's is put back. A learning rate keeps its place in its schedule.
    """
    for optimizer, old_groups, new_groups in zip(trainer.optimizers, donors, own, strict=False):
        schedulers = [
            config.scheduler for config in trainer.lr_scheduler_configs if config.scheduler.optimizer is optimizer
        ]
        for index, (group, old, new) in enumerate(zip(optimizer.param_groups, old_groups, new_groups, strict=False)):
            changed = {name: value for name, value in new.items() if old.get(name) != value}
            base = "initial_lr" if "initial_lr" in new else "lr"
            if base in changed and old.get(base):
                changed["lr"] = new[base] * (group["lr"] / old[base])
            group.update(changed)
            for scheduler in _with_inner(schedulers):
                if base in changed and hasattr(scheduler, "base_lrs"):
                    scheduler.base_lrs[index] = new[base]


def _with_inner(schedulers: list[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from _with_inner(torch_internals.inner_schedulers(scheduler))
