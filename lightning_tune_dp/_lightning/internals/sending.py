"""Sending a Trainer to the other ranks, and doing there what Lightning does around a call on rank 0."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_tune_dp._lightning.internals import data
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._upstream import replaced

LOGGERS = "_loggers"
"""The Trainer's attribute behind `logger` and `loggers`."""
_STEPS = ("forward", "training_step", "validation_step", "test_step", "predict_step")


def tuner_exit(trainer: Trainer) -> type[Exception]:
    """`lr_find` raises this out of `fit` when it has succeeded."""
    return namespace_of(trainer).utilities.exceptions._TunerExitException  # type: ignore[no-any-return]


def only_finds_learning_rate(trainer: Trainer) -> bool:
    finder = namespace_of(trainer).callbacks.LearningRateFinder
    return any(isinstance(callback, finder) and callback._early_exit for callback in callbacks_of(trainer))


def callbacks_of(trainer: Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined, no-any-return]


def set_version(logger: Any, choose: Callable[[int], int]) -> None:
    """Unless it has one. `choose` is given the number that it would take."""
    if logger._version is None:
        logger._version = choose(logger.version)


def finish_after_tuner_exit(trainer: Trainer) -> None:
    namespace_of(trainer).trainer.call._call_teardown_hook(trainer)
    trainer._teardown()


def finish_after(trainer: Trainer, error: BaseException) -> None:
    namespace_of(trainer).trainer.call._interrupt(trainer, error)
    trainer._teardown()


@contextmanager
def travelling_light(trainer: Any, *, new_datamodule: bool) -> Iterator[None]:
    """A used Trainer still holds the data and the optimizers of its last call. Other ranks need neither."""
    module = trainer.lightning_module
    left_out: list[tuple[Any, str, Any]] = [(trainer._data_connector, "_datahook_selector", None)]
    for loop in data.loops_of(trainer):
        left_out += [(loop, "_combined_loader", None), (loop, "_data_fetcher", None)]
        left_out += [(loop._data_source, "instance", None)]
    left_out += [(trainer.predict_loop, "_predictions", []), (trainer.strategy, "_model", None)]
    left_out += [(trainer.strategy, "_optimizers", []), (trainer.strategy, "lr_scheduler_configs", [])]
    # An earlier call has given these the model that it had.
    borrowers = [(trainer.profiler, "_lightning_module")]
    borrowers += [(callback, name) for callback in trainer.callbacks for name in ("log", "log_dict")]
    left_out += [(owner, name, None) for owner, name in borrowers if name in vars(owner)]
    left_out += [(module, "_metric_attributes", None)]  # it knows them by their ids in this process
    if new_datamodule:
        left_out += [(trainer, "datamodule", None)]
    if module._compiler_ctx is not None:
        left_out += [(module, name, module._compiler_ctx[f"original_{name}"]) for name in _STEPS]
    with ExitStack() as stack:
        for owner, name, value in left_out:
            stack.enter_context(replaced(owner, name, value))
        yield


def compile_again(trainer: Trainer) -> None:
    module = trainer.lightning_module
    if module._compiler_ctx is not None:
        for name in _STEPS:
            setattr(module, name, module._compiler_ctx["dynamo_ctx"](getattr(module, name)))
