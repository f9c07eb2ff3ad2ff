"""`TuneReportCallback`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from typing_extensions import override

from lightning_tune_dp._lightning.callbacks.base import Callback, describe_logged
from lightning_tune_dp._lightning.internals import sending
from lightning_tune_dp._lightning.internals.namespaces import LightningModule, Trainer
from lightning_tune_dp._lightning.internals.position import Position
from lightning_tune_dp._lightning.internals.training import TrainingLoop
from lightning_tune_dp._lightning.resume.progress import Progress
from lightning_tune_dp._lightning.step import rank_run
from lightning_tune_dp._log import log
from lightning_tune_dp._tune import reporting, trial
from lightning_tune_dp._tune.request import check_count

_HOOKS = sorted(
    {name.removeprefix("on_") for name, _ in inspect.getmembers(Callback) if name.startswith("on_")}
    - {"exception", "load_checkpoint", "save_checkpoint"}
)
_AFTER_A_STEP = ("train_batch_end", "validation_epoch_end", "validation_end")
_ON_ONE_RANK = {f"{loop}_batch_{edge}" for loop in ("validation", "test", "predict") for edge in ("start", "end")}


class TuneReportCallback(Callback):
    """Reports to Tune once for all ranks, with a checkpoint from which a restarted trial goes on by itself.

    A report that follows a training step or ends an epoch is made once that step or epoch is complete, so that its
    checkpoint holds the scheduler's step and all callbacks' states. Outside a Tune trial the callback does nothing.

    Args:
        metrics: The logged metrics to report: a name, a list of names, or a dict from the names that Tune should see
            to the logged ones. By default all.
        filename: The name of the Lightning file inside each of Tune's checkpoints.
        save_checkpoints: Whether reports carry a checkpoint.
        on: The Lightning hook to report in, without its "on_", or a list of them.
        checkpoint_every: With a value of N, only every Nth report and the last epoch's report carry a checkpoint.

    Example::

        import lightning.pytorch as pl
        from lightning.pytorch.demos.boring_classes import BoringModel
        from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, with_devices
        from ray import tune

        class Model(BoringModel):
            def validation_step(self, batch, batch_idx):
                self.log("val_loss", self.step(batch))

        def train(config):
            callback = TuneReportCallback({"loss": "val_loss"})  # Tune sees "val_loss" under the name "loss"
            pl.Trainer(max_epochs=2, strategy=TuneDDPStrategy(), callbacks=[callback]).fit(Model())

        result = tune.Tuner(with_devices(train, 1)).fit()[0]
        print(result.metrics["loss"], result.checkpoint)
    """

    __module__ = "lightning_tune_dp"  # saved models hold this name

    def __init__(
        self,
        metrics: str | Sequence[str] | Mapping[str, str] | None = None,
        filename: str = "checkpoint",
        save_checkpoints: bool = True,
        on: str | Sequence[str] = "validation_end",
        *,
        checkpoint_every: int = 1,
    ) -> None:
        self._metrics = _as_mapping(metrics)
        self._on = [on] if isinstance(on, str) else list(on)
        if not self._on or not set(self._on) <= set(_HOOKS):
            raise ValueError(
                f'Got `on={on!r}`, but the hooks are {", ".join(_HOOKS)}. Pass, for example, `on="validation_end"`.'
            )
        if not isinstance(filename, str) or not filename:
            raise ValueError(f'`filename` must be a name such as "checkpoint", but got {filename!r}.')
        check_count("checkpoint_every", checkpoint_every)
        self._filename, self._save_checkpoints, self._checkpoint_every = filename, save_checkpoints, checkpoint_every
        self._forget_call()

    def _end_call(self) -> None:
        if self._progress is not None:
            self._progress.close()
        self._forget_call()

    def _forget_call(self) -> None:
        self._progress: Progress | None = None
        self._postponed: list[dict[str, float] | None] = []
        """The metrics of each report that waits for the end of its step or its epoch, or None to take them then."""
        self._warned = False

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in super().__getstate__().items()
            if name not in ("_progress", "_postponed", "_warned")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget_call()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._forget_call()
        this_trial = trial.current()
        may_have_others = trainer.world_size > 1 or (stage == "fit" and this_trial and this_trial.reservation.may_grow)
        hooks = sorted(_ON_ONE_RANK.intersection(self._on))
        if hooks and this_trial and this_trial.reservation.is_automatic:
            this_trial.obstacle_to_growth = f"a report with `on={hooks[0]!r}` needs each batch on every rank."
        elif hooks and may_have_others:
            raise ValueError(
                f"Got `on={hooks[0]!r}`, but each such batch runs on only one of the ranks, and "
                f'a report needs all. Pass `on="{hooks[0].partition("_")[0]}_end"`.'
            )
        if not sending.only_finds_learning_rate(trainer):
            first = next(
                callback for callback in sending.callbacks_of(trainer) if isinstance(callback, TuneReportCallback)
            )
            self._follow(trainer, Progress(trainer, None if first is self else first._progress))

    def _follow(self, trainer: Trainer, progress: Progress) -> None:
        self._progress, loop = progress, TrainingLoop(trainer)

        def then_report(run: Callable[..., None], *args: Any, epoch_ended: bool) -> None:
            run(*args)
            if not self._postponed:
                return
            if not epoch_ended and (loop.epoch_is_ending or trainer.strategy.broadcast(loop.epoch_is_cut_short)):
                return
            while self._postponed:
                metrics = self._postponed.pop(0)
                self._report(trainer, progress, metrics, epoch_ended=epoch_ended, between_steps=True)

        for seam, epoch_ended in ((loop.step_end, False), (loop.epoch_completed, True)):
            progress.changes.enter_context(seam.wrapped(partial(then_report, epoch_ended=epoch_ended)))

    def leave_ranks(self, *, stays: bool) -> Progress | None:
        """Before a step, when no report waits. The result is for `join_ranks` on each of the next."""
        if (progress := self._progress) is not None:
            (progress.changes if stays else progress).close()
        self._forget_call()
        return progress

    def join_ranks(self, trainer: Trainer, progress: Progress | None) -> None:
        if progress is not None:
            progress.attach()
            self._follow(trainer, progress)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        progress = self._progress
        self._end_call()
        if progress is None or progress.is_silent or progress.reports or stage != "fit" or not trainer.is_global_zero:
            return
        if self._metrics and not set(self._metrics.values()) & set(trainer.callback_metrics) and self._reports_in_fit:
            raise ValueError(self._describe_missing(trainer))
        if self._reports_in_fit:
            log.warning(
                "TuneReportCallback has `on=%r` and had nothing to report in this fit: %s. A model with no validation "
                'needs `on="train_epoch_end"`.',
                self._on,
                describe_logged(trainer),
            )

    @property
    def _reports_in_fit(self) -> bool:
        return not all(hook.startswith(("test", "predict")) for hook in self._on)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end_call()

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._progress is not None:
            self._progress.on_load(trainer, checkpoint)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._progress is not None:
            self._progress.on_save(checkpoint)

    def _at(self, hook: str, trainer: Trainer) -> None:
        progress = self._progress
        if progress is None:
            return
        if hook == "fit_start":
            progress.on_fit_start(trainer)
        elif hook == "train_start":
            progress.on_train_start(trainer)
        if hook not in self._on or progress.is_silent or trainer.sanity_checking:
            return
        follows_a_step = hook in _AFTER_A_STEP and trainer.state.fn == "fit"
        if hook == "train_epoch_end" or (
            hook == "validation_end" and follows_a_step and TrainingLoop(trainer).epoch_is_ending
        ):
            self._postponed.append(None)
            return
        if hook.endswith("_epoch_end") and (run := rank_run.of(trainer)):
            run.pool_logged_values()
        metrics = self._choose_metrics(trainer, epoch_ended=False) if trainer.is_global_zero else {}
        if follows_a_step:
            self._postponed.append(metrics)
        else:
            self._report(trainer, progress, metrics, epoch_ended=False, between_steps=False)

    def _report(
        self,
        trainer: Trainer,
        progress: Progress,
        metrics: dict[str, float] | None,
        *,
        epoch_ended: bool,
        between_steps: bool,
    ) -> None:
        if metrics is None:
            metrics = self._choose_metrics(trainer, epoch_ended) if trainer.is_global_zero else {}
        if not (trainer.strategy.broadcast(bool(metrics)) and progress.count_report()):
            return
        run = rank_run.of(trainer)
        size = run.parts.piece_size.size_to_report if run and run.parts.piece_size else None
        is_last = Position(trainer).is_at_its_limit
        is_due = progress.reports % self._checkpoint_every == 0 or is_last or trainer.should_stop
        readings = reporting.read_meters()
        saves = self._save_checkpoints and trainer.strategy.broadcast(is_due)
        with (
            progress.checkpoint(trainer, self._filename, epoch_ended=epoch_ended, between_steps=between_steps)
            if saves
            else nullcontext() as checkpoint
        ):
            if trainer.is_global_zero and (this_trial := trial.of_tune()) is not None:
                from lightning_tune_dp._tune import lost_checkpoints  # the other ranks do without ray.tune

                if trainer.state.fn == "fit":
                    this_trial.note_report(trainer.lightning_module, set(metrics))
                lost_checkpoints.report(this_trial, reporting.result_of(metrics, readings, size), checkpoint)
        reporting.wait_for_rank_0()

    def _choose_metrics(self, trainer: Trainer, epoch_ended: bool) -> dict[str, float]:
        logged = trainer.callback_metrics
        wanted = self._metrics or {name: name for name in logged}
        found = {name: float(logged[source]) for name, source in wanted.items() if source in logged}
        if len(found) < len(wanted) and epoch_ended:
            if not found and self._on == ["validation_end"]:
                raise ValueError(self._describe_missing(trainer))
            if found and not self._warned:
                self._warned = True
                log.warning(self._describe_missing(trainer))
        return found

    def _describe_missing(self, trainer: Trainer) -> str:
        missing = [source for source in self._metrics.values() if source not in trainer.callback_metrics]
        return (
            f"TuneReportCallback was asked to report {', '.join(map(repr, missing))}, but {describe_logged(trainer)}. "
            f"Pass those names as `metrics`, or call `self.log({missing[0]!r}, ...)`."
        )


def _as_mapping(metrics: Any) -> dict[str, str]:
    names = [metrics] if isinstance(metrics, str) else metrics or []
    if isinstance(names, Mapping | list | tuple | set):
        pairs = list(names.items() if isinstance(names, Mapping) else zip(names, names, strict=True))
        if all(isinstance(name, str) for pair in pairs for name in pair):
            return dict(pairs)
    raise TypeError(
        f"`metrics` must be a name, a list of names or a dict of names, but got {metrics!r}. Pass, for example, "
        '`metrics={"loss": "val_loss"}`.'
    )


def _hook_method(hook: str) -> Callable[..., None]:
    def method(self: TuneReportCallback, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._at(hook, trainer)

    return method


for _hook in _HOOKS:
    setattr(TuneReportCallback, f"on_{_hook}", _hook_method(_hook))
