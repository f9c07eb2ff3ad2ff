"""Which of Lightning's hooks the model and the callbacks of one call have, and what kind of code is in them."""

import re
from collections.abc import Collection, Iterable
from functools import cache, cached_property
from types import FunctionType
from typing import Any

import torch

from lightning_tune_dp._lightning.effects import user_code
from lightning_tune_dp._lightning.effects.live_code import LiveCode
from lightning_tune_dp._lightning.effects.user_code import Reader, Reading
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._ranks.internals import torch_internals

STEPS = ("training_step", "validation_step", "test_step", "predict_step")
OF_THE_SET_UP = ("prepare_data", "setup", "configure_model", "on_load_checkpoint", "configure_optimizers")
"""They have run by the time the model is on its device."""
_HOOK = re.compile(r"(on|configure|write_on)_.+|[a-z]+_dataloader|optimizer_.+|lr_scheduler_step|teardown|backward")
_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_AFTER_THE_FORWARD_PASS = (
    *("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward", "on_after_backward"),
    *("on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step", "on_train_batch_end"),
)
_WRITER = "write_on_batch_end"
_IN_STEPS = {
    "train": ("on_train_batch_start", "training_step", *_AFTER_THE_FORWARD_PASS),
    "validation": ("on_validation_batch_start", "validation_step", "on_validation_batch_end"),
    "test": ("on_test_batch_start", "test_step", "on_test_batch_end"),
    "predict": ("on_predict_batch_start", "predict_step", "on_predict_batch_end", "write_on_batch_end"),
}
_BETWEEN_STEPS = (
    *(f"on_{stage}{part}_end" for stage in _IN_STEPS for part in ("", "_epoch")),
    *("on_train_epoch_start", "on_validation_start", "on_validation_epoch_start", "on_sanity_check_end"),
    *("write_on_epoch_end", "on_save_checkpoint", "on_fit_end", "teardown"),
)


def among(owners: Iterable[object], names: Collection[str]) -> list[tuple[object, str, FunctionType]]:
    """Those that the user or the user's library wrote, each with its owner and its name."""
    found = ((owner, name) for owner in owners for name in names if callable(getattr(type(owner), name, None)))
    return [(owner, name, hook) for owner, name in found if (hook := user_code.own_hook(owner, name))]


def of(trainer: Trainer, names: Collection[str]) -> list[tuple[object, str, FunctionType]]:
    return among((trainer.lightning_module, getattr(trainer, "datamodule", None), *callbacks_of(trainer)), names)


@cache
def after_the_set_up(lightning: Any) -> list[str]:
    kinds = lightning.LightningModule, lightning.LightningDataModule, lightning.callbacks.BasePredictionWriter
    return sorted({name for kind in kinds for name in dir(kind) if _HOOK.fullmatch(name)} - {*OF_THE_SET_UP})


class Hooks:
    """Made once the model is on its device."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._module, self._callbacks = trainer, trainer.lightning_module, callbacks_of(trainer)
        self._live: LiveCode | None = None
        self._of_one: dict[tuple[int, FunctionType], Reading] = {}
        self._datamodule = getattr(trainer, "datamodule", None)
        self._readings: dict[str, Reading] = {}
        self.can_end_the_epoch = user_code.own_hook(self._module, "on_train_batch_start") is not None
        self.follow_the_forward_pass = bool(self._find(_AFTER_THE_FORWARD_PASS))
        self._readers: dict[tuple[str, int], list[object]] = {}
        self._causes: dict[str, str] = {}
        self.read_each_gradient = bool(self._find(("on_after_backward",)))

    def _find(self, names: tuple[str, ...]) -> list[tuple[object, str, FunctionType]]:
        return among((self._module, *self._callbacks), names)

    def read(self, hooks: list[FunctionType], owners: list[object]) -> Reading:
        """A collective that a flag turns off does not count."""
        if not (reading := Reader().read_all(hooks, owners)).gathers:
            return reading
        if self._live is None:
            later = of(self._trainer, (*after_the_set_up(namespace_of(self._trainer)), *STEPS, "forward"))
            held = [self._module, self._datamodule, *self._callbacks]
            self._live = LiveCode(held, [hook for *_, hook in later] + self._forward_hooks(), OF_THE_SET_UP)
        return self._live.corrected(reading, hooks, owners)

    def read_one(self, owner: object, hook: FunctionType) -> Reading:
        if (key := (id(owner), hook)) not in self._of_one:
            self._of_one[key] = self.read([hook], [owner, self._module])
        return self._of_one[key]

    def check_flags(self) -> None:
        if self._live is not None:
            self._live.check()

    def _forward_hooks(self) -> list[FunctionType]:
        return user_code.own_functions(torch_internals.forward_hooks_in(self._module))

    def of_the_layers(self) -> Reading:
        """The forward hooks that they have now."""
        return Reader().read_all(self._forward_hooks(), [self._module, *self._callbacks])

    def in_steps(self, stage: str) -> Reading:
        if stage not in self._readings:
            found = self._find((*_IN_STEPS[stage], *_TRANSFER, "forward"))
            hooks = [hook for *_, hook in found] + self._forward_hooks()
            reading = self._readings[stage] = self.read(hooks, [self._module, *self._callbacks])
            if any(user_code.is_for_rank_zero(getattr(type(owner), name, None)) for owner, name, _ in found):
                reading.names.add("rank_zero_only")
        return self._readings[stage]

    @cached_property
    def of_the_training_step(self) -> Reading:
        """Without the hooks around it."""
        return self.read([hook for *_, hook in self._find(("training_step", "forward"))], [self._module])

    @cached_property
    def between_steps(self) -> list[tuple[object, str, Reading]]:
        """Each hook's owner, name and code."""
        return [(owner, name, self.read_one(owner, hook)) for owner, name, hook in self._find(_BETWEEN_STEPS)]

    def need_the_whole(self, stage: str) -> str:
        """Why the hooks around a step must have its whole batch before it runs, if they must."""
        if stage not in self._causes:
            start = f"on_{stage}_batch_start"
            causes = [
                f"`{type(owner).__name__.removeprefix('FSDP')}.{start}` reads the batch"
                for owner in self._reading(start, 0)
            ]
            between = self._find(("on_before_zero_grad", "on_before_backward", "backward")) if stage == "train" else []
            causes += [f"`{name}` runs between the forward and the backward pass" for _, name, _ in between]
            owners = (self._module, self._datamodule)
            if self._find((start,)) and any(user_code.own_hook(each, name) for each in owners for name in _TRANSFER):
                causes.append(f"`{start}` must come after the hooks that move the batch")
            self._causes[stage] = next(iter(causes), "")
        return self._causes[stage]

    @cached_property
    def write_each_prediction(self) -> bool:
        return bool(self._find((_WRITER,)))

    def start_a_batch(self, stage: str) -> bool:
        return bool(self._find((f"on_{stage}_batch_start",)))

    def read_the_outputs(self, stage: str) -> bool:
        return bool(self._reading(f"on_{stage}_batch_end", 0))

    def read_the_batch_afterwards(self, stage: str) -> list[object]:
        """The owners of the hooks at a batch's end that do."""
        return self._reading(f"on_{stage}_batch_end", 1)

    def _reading(self, name: str, position: int) -> list[object]:
        """Those whose hook uses the argument at that position, not counting a callback's Trainer and module."""
        if (name, position) not in self._readers:
            found = self._readers[name, position] = []
            for owner in (self._module, *self._callbacks):
                hook, at = getattr(owner, name), position + 2 * (owner is not self._module)
                if name == "on_predict_batch_end" and user_code.is_frameworks(hook) and hasattr(owner, _WRITER):
                    hook, at = getattr(owner, _WRITER), at + position
                found += [owner] * user_code.reads_argument(hook, at)
        return self._readers[name, position]

    @cached_property
    def only_the_step_gathers(self) -> bool:
        """By `torch.distributed`, whose count of collectives then shows whether it really does."""
        around = [hook for _, name, hook in self._find((*_IN_STEPS["train"], *_TRANSFER)) if name != "training_step"]
        steps = self.in_steps("train")
        is_elsewhere = self.gather_by_hand or self.read(around, [self._module, *self._callbacks]).gathers
        return steps.calls_torch_collective and not (steps.gathers_by_lightning or is_elsewhere)

    @cached_property
    def train_as_under_ddp(self) -> bool:
        """Whether the training steps, or a hook that gathers what they keep, count on each rank having a part."""
        steps = self.in_steps("train")
        if steps.is_written_for_ddp or (steps.gathers and steps.names & {"global_rank", "get_rank"}):
            return True
        holders = (each for owner in (self._module, *self._callbacks) for each in (owner, *type(owner).__mro__))
        attributes = (each for holder in holders for each in list(vars(holder).items()))
        kept = {str(name) for name, value in attributes if _may_collect(value)} | steps.appended
        return any(code.is_written_for_ddp and code.names & steps.names & kept for *_, code in self.between_steps)

    @property
    def gather_by_hand(self) -> bool:
        return any(code.is_written_for_ddp for _, _, code in self.between_steps)


def _may_collect(value: Any) -> bool:
    return isinstance(value, list | dict | set | torch.Tensor) or (type(value) in (int, float) and value == 0)
