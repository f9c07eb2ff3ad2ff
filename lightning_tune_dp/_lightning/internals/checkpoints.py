"""Choosing a checkpoint, and making Lightning's loops go on from one that has no snapshot, as in format 1."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_tune_dp._lightning.internals import data
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.internals.position import Position
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._upstream import Seam, assign, replaced


def choice_seam(trainer: Trainer) -> Seam:
    """Turns "best" or "last" into a path."""
    return Seam(trainer._checkpoint_connector, "_select_ckpt_path")


def preload(trainer: Trainer, path: str, changes: ExitStack) -> dict[str, Any]:
    """Lightning restores from what is loaded here, unless a `ckpt_path` of the user's replaces it."""
    connector = trainer._checkpoint_connector
    has_option = "weights_only" in inspect.signature(connector.resume_start).parameters
    connector.resume_start(path, **({"weights_only": False} if has_option else {}))
    kind = namespace_of(trainer).callbacks.OnExceptionCheckpoint
    unasked = [each.ckpt_path for each in callbacks_of(trainer) if isinstance(each, kind)]  # a pause leaves one too

    def load(start: Callable[..., None], chosen: Any = None, *args: Any, **kwargs: Any) -> None:
        if chosen not in unasked:
            start(chosen, *args, **kwargs)

    changes.enter_context(Seam(connector, "resume_start").wrapped(load))
    return connector._loaded_checkpoint


def resume_at_epoch_start(trainer: Trainer) -> None:
    """With `max_steps` Lightning takes every checkpoint to be from mid-epoch, and would run an empty epoch."""
    fit = trainer.fit_loop
    Position(trainer).stop_restarting()
    if hasattr(fit, "is_resuming"):  # before that existed, the epoch restarted them itself
        _restart_loaders(trainer)


def resume_in_mid_epoch(trainer: Trainer) -> None:
    """Lightning counts the batches that are done, but would read the loader from its start."""
    epoch: data.Loop = trainer.fit_loop.epoch_loop
    fetcher, done = _restart_loaders(trainer), epoch.batch_progress.current.processed
    if not any(hasattr(loader, "load_state_dict") for loader in data.loaders_of(trainer.fit_loop)):
        fetcher.fetched -= sum(1 for _ in zip(range(done), fetcher, strict=False))
    assign(trainer.fit_loop, "_restarting", False)  # or the plateau scheduler would skip this epoch
    if not hasattr(epoch, "_skip_next_val") and epoch.val_loop.batch_progress.is_last_batch:
        # Older releases would repeat the validation that wrote the checkpoint, and so its report.
        once = ExitStack()
        once.enter_context(replaced(epoch.val_loop, "run", once.close))


def _restart_loaders(trainer: Trainer) -> Any:
    fit: data.Loop = trainer.fit_loop
    Position(trainer).tell_samplers_the_epoch()
    assert fit._data_fetcher is not None
    return iter(fit._data_fetcher)
