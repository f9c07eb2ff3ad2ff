"""Runs the user's function up to the end of a short first fit, and notes what that gives."""

import copy
import inspect
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from os import chdir
from pathlib import Path
from typing import Any

import torch

from lightning_tune_dp._lightning.callbacks.base import Callback
from lightning_tune_dp._lightning.internals import sending
from lightning_tune_dp._lightning.internals.namespaces import LightningModule, Trainer, namespace_of
from lightning_tune_dp._lightning.step import rank_run
from lightning_tune_dp._lightning.step.rehearsal.calm import Calm
from lightning_tune_dp._lightning.strategies import probe
from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.process.layout import Layout, Node, first_devices

Place = tuple[str, str, str]
"""The kind of value, when it was taken, and its name."""
LOSS, LOGGED, WEIGHT = "loss", "logged value", "weight"
AT_THE_START = "at the start"


@dataclass
class Recording:
    values: dict[Place, torch.Tensor] = field(default_factory=dict)
    """In the order in which they came."""
    warnings: list[str] = field(default_factory=list)
    rounding: float = 0.0
    """The relative step between two numbers of the coarsest type in use."""
    device: str = ""
    splits_batches: bool = True
    has_batch_norm_in_pieces: bool = False
    has_noisy_data: bool = False


class _Over(BaseException):
    """The rest of the function would take a short fit for a finished one."""


def record(
    trainable: Callable[[Any], Any], config: Any, ranks: int, *, needed: int, max_steps: int, nudged: bool = False
) -> Recording:
    """`needed` is the most ranks of any run, which must all be on the same kind of device."""
    recording = Recording()

    def layout(chose_gpu: bool) -> Layout:
        return Layout((Node(first_devices(ranks, gpu=chose_gpu and torch.cuda.device_count() >= needed)),))

    with ExitStack() as stack:
        token = probe.current.set(probe.Probe(layout, partial(_watching, recording, max_steps, nudged, ranks == 1)))
        stack.callback(probe.current.reset, token)
        stack.enter_context(_keeping_warnings(recording.warnings))
        stack.enter_context(_in_a_scratch_folder())
        stack.callback(randomness.RandomState.capture().restore)
        randomness.seed_all(0)
        with suppress(_Over):
            result = trainable(copy.deepcopy(config))
            for _ in result if inspect.isgenerator(result) else ():
                pass
    return recording


@contextmanager
def _watching(
    recording: Recording, max_steps: int, nudged: bool, is_the_reference: bool, trainer: Trainer
) -> Iterator[None]:
    namespace, callbacks = namespace_of(trainer), sending.callbacks_of(trainer)
    callbacks[:] = [each for each in callbacks if not isinstance(each, namespace.callbacks.Checkpoint)]
    trainer.loggers = [namespace.loggers.logger.DummyLogger() for _ in trainer.loggers]
    if sending.only_finds_learning_rate(trainer):
        yield
        return
    strategy: Any = trainer.strategy
    recording.device, recording.splits_batches = strategy.root_device.type, strategy.split_batches
    if is_the_reference:  # one rank without pieces runs as a plain Trainer does
        strategy.micro_batch_size = strategy.loss_weight = None
    fits = trainer.state.fn == "fit"
    if fits:
        trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
        trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and 1
    callbacks.insert(0, recorder := _Recorder(recording, max_steps, nudged))
    try:
        yield
    finally:
        sending.callbacks_of(trainer).remove(recorder)
        recorder.on_exception()
    if fits:
        raise _Over


class _Recorder(Callback):
    """It comes first, so that it reads no value that a later hook has logged and the ranks have not pooled yet."""

    def __init__(self, recording: Recording, max_steps: int, nudged: bool) -> None:
        self._recording, self._max_steps, self._nudged = recording, max_steps, nudged
        self._batches = self._evaluations = self._first_step = 0
        self._has_stepped, self._without_dropout = False, ExitStack()

    def _note(self, kind: str, when: str, values: Mapping[str, Any], trainer: Trainer) -> None:
        for name, value in values.items() if trainer.is_global_zero else ():
            if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
                self._recording.values[kind, when, name] = value.detach().to("cpu", copy=True)

    def _note_weights(self, when: str, trainer: Trainer) -> None:
        self._note(WEIGHT, when, trainer.strategy.lightning_module_state_dict(), trainer)

    def _note_logged(self, when: str, trainer: Trainer) -> None:
        self._note(LOGGED, when, trainer.callback_metrics, trainer)

    def _note_rounding(self, trainer: Trainer) -> None:
        kinds = {each.dtype for each in trainer.lightning_module.parameters() if each.is_floating_point()}
        if "16" in (precision := str(trainer.precision)):
            kinds.add(torch.bfloat16 if "bf" in precision else torch.float16)
        self._recording.rounding = max(torch.finfo(kind).eps for kind in kinds or {torch.float32})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = trainer.global_step
        self._without_dropout.enter_context(Calm().kept())
        self._note_rounding(trainer)
        self._note_weights(AT_THE_START, trainer)
        generator = torch.Generator().manual_seed(0)
        for each in pl_module.parameters() if self._nudged else ():
            if not torch.nn.parameter.is_lazy(each) and each.is_floating_point():
                signs = 2 * torch.randint(2, each.shape, generator=generator) - 1
                each.data.mul_(1 + self._recording.rounding * signs.to(each))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any) -> None:
        self._batches += 1
        when, steps = f"in batch {self._batches}", trainer.global_step - self._first_step
        if pl_module.automatic_optimization and isinstance(outputs, Mapping):
            self._note(LOSS, when, {"": outputs.get("loss")}, trainer)
        self._note_logged(when, trainer)
        if steps and not self._has_stepped:
            self._has_stepped = True
            self._note_weights("after the first step", trainer)
        if steps >= self._max_steps:
            trainer.should_stop = True

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._evaluations += 1
            self._note_rounding(trainer)
            self._note_logged(f"after {'test' if trainer.testing else 'validation'} {self._evaluations}", trainer)

    on_test_end = on_validation_end

    def on_exception(self, *_: Any) -> None:
        self._without_dropout.close()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_exception()
        if run := rank_run.of(trainer):
            has_pieces = bool(run.parts.piece_size and run.parts.piece_size.size(training=True))
            has_batch_norm = any(map(torch_internals.is_batch_norm, pl_module.modules()))
            self._recording.has_batch_norm_in_pieces = has_batch_norm and has_pieces
            self._recording.has_noisy_data = run.parts.noise.has_drawn
        self._note_logged("at the end", trainer)
        self._note_weights("at the end", trainer)


@contextmanager
def _keeping_warnings(warnings: list[str]) -> Iterator[None]:
    def keep(entry: logging.LogRecord) -> bool:
        if entry.levelno >= logging.WARNING:
            warnings.append(entry.getMessage())
        return True

    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)


@contextmanager
def _in_a_scratch_folder() -> Iterator[None]:
    """Relative paths still lead to the user's data, and new files end with the folder."""
    home = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        for entry in home.iterdir():
            Path(folder, entry.name).symlink_to(entry)
        chdir(folder)
        try:
            yield
        finally:
            chdir(home)
