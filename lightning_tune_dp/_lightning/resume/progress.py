"""Tune checkpoints: writing them, and going on from one when Tune starts a trial again.

Tune runs the trial's function from its top. Its Trainer calls that report are numbered, and a checkpoint says which one
wrote it. Calls before that one run again in silence, since the code after them may need their results.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import fsspec
import torch

from lightning_tune_dp._lightning.internals import checkpoints
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._lightning.resume import mutations, optimizers, own_files, packing, steps, weights
from lightning_tune_dp._lightning.resume.draw_state import tensors_among
from lightning_tune_dp._lightning.resume.late_loading import LateLoading
from lightning_tune_dp._lightning.resume.snapshots import Snapshots
from lightning_tune_dp._tune import trial
from lightning_tune_dp._tune.trial import FORMAT, KEY
from lightning_tune_dp._upstream import replaced

_last_fit: WeakKeyDictionary[Any, tuple[int, mutations.Settings]] = WeakKeyDictionary()
"""For each Trainer: the number of its last fit, and the settings that the model then gave its optimizers."""
_last_changes: WeakKeyDictionary[Any, dict[str, Any] | None] = WeakKeyDictionary()
"""For each Trainer on rank 0. A checkpoint of a later call resumes the fit too."""


class Progress:
    """One Trainer call's place in its trial, on one rank."""

    def __init__(self, trainer: Trainer, leader: "Progress | None") -> None:
        """Every rank calls this, during `setup`. If a Trainer has several report callbacks, the first one leads."""
        self.reports, leads = 0, leader is None
        self.changes = ExitStack()
        """What has been changed in the Trainer for this call."""
        self._record_being_saved: dict[str, Any] | None = None
        self._has_saved = False
        self._loaded: dict[str, Any] | None = None
        self._restored: dict[str, Any] | None = None
        self._stored: dict[str, Any] | None = None
        self._late: LateLoading | None = None
        self._own_schedules: list[Any] = []
        self._until_loaded = ExitStack()
        self._fits = trainer.state.fn == "fit"
        this, place = trial.of_tune(), None
        if this is not None and trainer.is_global_zero:
            this.reporting_calls += leads
            note = trial.note_in(this.checkpoint)
            place = (this.id, this.reporting_calls - 1, note)
        agreed: Any = trainer.strategy.broadcast(place) or (None, 0, None)
        self._trial_id, self._number, note = agreed
        resumes = note is not None and self._fits and note["fit"] == self._number
        self.is_silent = self._trial_id is None or (note is not None and not resumes and self._number <= note["call"])
        self._snapshots: Snapshots | None = leader and leader._snapshots  # type: ignore[assignment]
        self._records = leads and self._fits and not self.is_silent
        if self._records:
            self._snapshots = Snapshots(trainer)
        is_its_own = resumes and note.get("trial_id") == self._trial_id
        self._saved_files: dict[str, None] = dict.fromkeys(note.get("kept_files", ()) if is_its_own else ())
        self.attach()
        self._lead: Progress = leader or self
        self._note = note if resumes and leads else {}
        self._reports_of_all = self._reports_to_skip = 0
        was_begun_so = note is not None and note.get("has_whole_batches", note["format"] < 3)
        self._has_whole_batches = was_begun_so and getattr(trainer.strategy, "go_on_with_whole_batches", bool)()
        if self._note and not (self._note.get("unstored") or self._has_another_trials_past):
            at_risk = this is not None and own_files.at_risk(trainer, note, this.started_at)
            self._note = note | {"unstored": trainer.strategy.broadcast(at_risk)}
        if self._note.get("unstored"):
            self._reports_to_skip = note["reports"] if note["call"] == self._number else sys.maxsize
        elif self._note:
            self._reports_of_all = note.get("reports", 0)
            with this.checkpoint.as_directory() if this else nullcontext("") as directory:  # only rank 0 reads
                self._loaded = checkpoints.preload(trainer, os.path.join(directory, note["filename"]), self.changes)
                has_changes = os.path.exists(path := os.path.join(directory, packing.FILENAME)) and this is not None
                self._stored = trainer.strategy.broadcast(torch.load(path, weights_only=False) if has_changes else None)
            if self._stored is not None:
                self.changes.enter_context(optimizers.keeping_dtypes(trainer, self._stored["weights"]["dtypes"]))
                is_own = self._is_own(self._loaded[KEY])
                self._late = LateLoading(trainer, self._loaded, self._stored, is_own=is_own)
                self.changes.enter_context(self._until_loaded).enter_context(self._late.holding_back())

    def close(self) -> None:
        self.changes.close()
        if self._records and self._snapshots is not None:
            self._snapshots.moments.close()

    def count_report(self) -> bool:
        """Returns whether Tune has yet to get it."""
        self.reports += 1
        self._lead._reports_of_all += 1
        return self._lead._reports_of_all > self._lead._reports_to_skip

    @property
    def _has_another_trials_past(self) -> bool:
        note = self._lead._note
        return bool(note.get("is_inherited") or note.get("trial_id", self._trial_id) != self._trial_id)

    def _start_over(self) -> None:
        names = self._note["unstored"][:3]
        what = (each if each.startswith("the ") else f"`{each}`" for each in names)
        cause = f"A checkpoint cannot hold what the fit has changed ({'; '.join(what)})"
        cure = " Keep such state in objects that can be pickled, such as an index in the place of a generator."
        cure *= not all(each.startswith("the ") for each in names)
        if self._has_another_trials_past:
            raise RuntimeError(f"{cause}, so this trial cannot continue from another trial's checkpoint.{cure}")
        if (this := trial.of_tune()) is not None:
            this.warn_once(
                f"{cause}, so the trial starts over, and reports only the results that Tune does not have yet.{cure}"
            )

    def attach(self) -> None:
        if self._records and self._snapshots is not None:
            self.changes.enter_context(self._snapshots.attached())
            self.changes.enter_context(own_files.noting_saves(self._saved_files))

    def _is_own(self, record: dict[str, Any]) -> bool:
        """As against a donor's under PBT."""
        return bool(record["trial_id"] == self._trial_id)

    def on_save(self, checkpoint: dict[str, Any]) -> None:
        self._has_saved = True
        if (record := self._record_being_saved) is not None:
            checkpoint[KEY] = record
            checkpoint["epoch"] -= record["epoch_ended"]  # the epoch that it is from, as in ModelCheckpoint's files

    def on_load(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """If the user passed a `ckpt_path`, Lightning has loaded that in place of ours."""
        if self._has_saved:  # the fit goes back to a file of its own, as `LearningRateFinder` does
            return
        if checkpoint is self._loaded:
            self._restored = record = checkpoint[KEY]
            trial.check_format(record["format"], FORMAT, "The trial's checkpoint")
            if is_own := self._is_own(record):
                _keep_best_scores(trainer, checkpoint)
            else:
                _keep_patience(trainer, checkpoint)
            if self._snapshots is not None:
                self._snapshots.go_on_from(record.get("snapshot"))
                self._snapshots.moments.go_on_from(self._stored, self._late, is_own=is_own)
        self._until_loaded.close()
        self._loaded = self._stored = self._late = None
        self._reports_to_skip = 0

    def on_fit_start(self, trainer: Trainer) -> None:
        """The optimizers are as the model made them, and not yet overwritten from the checkpoint."""
        _last_fit[trainer] = self._number, mutations.settings_of(trainer)
        if self._reports_to_skip:
            self._start_over()
        if self._restored is not None:
            self._own_schedules = mutations.schedules_of(trainer)
            self.reports, trainer.should_stop = self._restored["reports"], self._restored["should_stop"]
            trainer.callback_metrics.update(self._restored["metrics"])
            trainer.logged_metrics.update(self._restored.get("logged_metrics", {}))
            trainer.progress_bar_metrics.update(self._restored.get("progress_bar_metrics", {}))
            if self._restored.get("pieces"):
                steps.resume(trainer, self._restored["pieces"], is_own=self._is_own(self._restored))
            # A sanity check would clear them, and the fit that wrote the checkpoint has passed it.
            self.changes.enter_context(replaced(trainer, "num_sanity_val_steps", 0))

    def on_train_start(self, trainer: Trainer) -> None:
        record, self._restored, settings = self._restored, None, _last_fit[trainer][1]
        settings |= mutations.length_of(trainer)
        if record is None:
            return
        own_schedules, self._own_schedules = self._own_schedules, []
        if not self._is_own(record) and self._snapshots is not None:
            self._snapshots.moments.until_it_begins.enter_context(
                mutations.applied(trainer, record, settings, own_schedules)
            )
        if record.get("snapshot"):
            return
        if not record["epoch_ended"]:
            checkpoints.resume_in_mid_epoch(trainer)
            return
        torch.set_rng_state(record["random_state"].cpu())  # so that the shuffles go on, and do not start over
        checkpoints.resume_at_epoch_start(trainer)

    @contextmanager
    def checkpoint(self, trainer: Trainer, filename: str, *, epoch_ended: bool, between_steps: bool) -> Iterator[Any]:
        """Every rank calls this, and rank 0 gets the checkpoint."""
        snapshot = self._snapshots.take(epoch_ended=epoch_ended) if self._snapshots and between_steps else None
        if self._snapshots is not None:
            self._snapshots.take_changes(epoch_ended=epoch_ended)
            _last_changes[trainer] = self._snapshots.moments.stored
        fit, settings = _last_fit.get(trainer, (None, {"optimizer_settings": []}))
        changes = _last_changes.get(trainer)
        self._record_being_saved = {
            "format": FORMAT,
            "snapshot": snapshot,
            "trial_id": self._trial_id,
            "reports": self.reports,
            "epoch_ended": epoch_ended,
            "should_stop": bool(trainer.should_stop) or not self._fits,
            "metrics": tensors_among(trainer.callback_metrics),
            "logged_metrics": tensors_among(trainer.logged_metrics),
            "progress_bar_metrics": {
                name: value for name, value in trainer.progress_bar_metrics.items() if type(value) is float
            },
            **settings,
            "random_state": torch.get_rng_state(),
            "pieces": steps.state_of(trainer),
        }
        with ExitStack() as stack:
            stack.enter_context(_writing_at_once(trainer))
            url, checkpoint = stack.enter_context(_staging(trainer)) if trainer.is_global_zero else (None, None)
            first = self._snapshots.moments.first_weights if self._snapshots else None
            try:
                with weights.of_the_file_being_saved(trainer, first) as places:
                    trainer.save_checkpoint(f"{trainer.strategy.broadcast(url)}/{filename}", weights_only=False)
            finally:
                self._record_being_saved = None
            if checkpoint is not None:
                note = {"format": FORMAT, "call": self._number, "fit": fit, "filename": filename}
                note |= {"trial_id": self._trial_id, "is_inherited": self._has_another_trials_past}
                note |= {"reports": self._lead._reports_of_all, "unstored": changes["unstored"] if changes else []}
                note["has_whole_batches"] = self._has_whole_batches
                note["kept_files"] = own_files.kept(trainer, self._lead._saved_files)
                note["first_draws"] = this.first_draws if (this := trial.of_tune()) else ""
                if changes:
                    with fsspec.open(f"{url}/{packing.FILENAME}", "wb") as file:
                        torch.save(changes | {"weights": places}, file)
                checkpoint.set_metadata({KEY: note})
            yield checkpoint


@contextmanager
def _writing_at_once(trainer: Trainer) -> Iterator[None]:
    """Tune copies the folder as it is reported, so the file cannot be left to a thread."""
    writer: Any = trainer.strategy.checkpoint_io
    if isinstance(writer, namespace_of(trainer).plugins.AsyncCheckpointIO):
        trainer.strategy.checkpoint_io = writer.checkpoint_io
    try:
        yield
    finally:
        trainer.strategy.checkpoint_io = writer


def _staging(trainer: Trainer) -> AbstractContextManager[tuple[str, Any]]:
    from lightning_tune_dp._tune import checkpoint_staging  # imports ray.tune, which the other ranks do without

    writer, stock = type(trainer.strategy.checkpoint_io), namespace_of(trainer).plugins.TorchCheckpointIO
    return (
        checkpoint_staging.in_memory()
        if writer.save_checkpoint is stock.save_checkpoint
        else checkpoint_staging.on_disk()
    )


def _keep_best_scores(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """`ModelCheckpoint` forgets them if its folder has changed, as it does when a logger takes the next version."""
    for _, state in _stored_states(trainer, checkpoint, namespace_of(trainer).callbacks.ModelCheckpoint):
        state.pop("dirpath", None)


def _keep_patience(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Of Lightning's callbacks, only `EarlyStopping` has a setting in its state."""
    for callback, state in _stored_states(trainer, checkpoint, namespace_of(trainer).callbacks.EarlyStopping):
        state["patience"] = callback.patience


def _stored_states(trainer: Trainer, checkpoint: dict[str, Any], kind: Any) -> list[tuple[Any, dict[str, Any]]]:
    states = checkpoint.get("callbacks", {})
    return [(each, states.get(each.state_key, {})) for each in callbacks_of(trainer) if isinstance(each, kind)]
