"""A resumed fit starts as the original did, and loads the model and the data module only as its first epoch begins.

`configure_optimizers`, the loaders and the hooks at the start may copy or read the first weights, or add layers.
The user's own hooks for loading wait only if the start is the original's. Otherwise they may be what brings back an
unseeded split or a run's id, and are called where Lightning calls them.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_tune_dp._lightning.effects import kinds, walk
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.resume import first_buffers, weights
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._ranks.transport.digests import digest
from lightning_tune_dp._tune import first_draws
from lightning_tune_dp._upstream import Seam


def mark_of_the_start(trainer: Trainer) -> bytes:
    """Once `setup` has run: of the random generators, and the plain attributes of the model and the data module."""
    holders = [each for each in (trainer.lightning_module, getattr(trainer, "datamodule", None)) if each is not None]
    plain = [
        (name, value)
        for each in holders
        for name, value in vars(each).items()
        if walk.is_constant(value) and name not in kinds.hidden_in(type(each))
    ]
    return digest((RandomState.capture().states, plain))


class LateLoading:
    def __init__(self, trainer: Trainer, file: dict[str, Any], stored: dict[str, Any], *, is_own: bool) -> None:
        """Make this before any hook has seen Lightning's `file`. `stored` is the file of changes."""
        places, replaced = stored["weights"], stored["replaced_weights"]
        found, device = weights.beside_the_weights(file), trainer.strategy.root_device
        for path in found.keys() & places["on_a_card"]:
            found[path].data = found[path].data.to(device)
        self._trainer, self._file, self._as_written, self._is_own = trainer, file, dict(file), is_own
        self._state = copy.copy(places["withheld"])  # it has the layers' versions as an attribute
        self._state.update({key: file["state_dict"][key] for key in places["written"]})
        for key in replaced:  # they come with the fit's other changes
            self._state.pop(key, None)
        self._is_whole = not (replaced or places["left_out"])
        self._early_buffers: set[str] = set()
        file.update(places["training_state"])
        self._first_start: bytes | None = stored["start"]
        self.first_buffers: dict[str, Any] = stored["first_buffers"]
        self._configured: list[str] = []
        self._data_state: dict[str, Any] | None = None
        self.starts_alike = False

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """While Lightning restores the model, unless that is from a `ckpt_path` of the user's."""

        def call_the_hook(hook: Callable[..., None], checkpoint: dict[str, Any]) -> None:
            trainer = self._trainer
            if checkpoint is self._file and self._is_own:
                is_alike = mark_of_the_start(trainer) == self._first_start and not first_draws.are_only_repeated()
                self.starts_alike = trainer.strategy.broadcast(is_alike)
            if self.starts_alike:
                self._data_state = checkpoint.pop(type(getattr(trainer, "datamodule", None)).__qualname__, None)
            else:
                hook(checkpoint)

        def load_early(load: Callable[..., None], checkpoint: dict[str, Any], strict: bool = True) -> None:
            if checkpoint is not self._file:
                load(checkpoint, strict=strict)
            elif not self._is_own:  # copies of this trial's own first weights would be of no use
                self._leave_out_configured_buffers()
                self._load(strict=False)
                self._early_buffers = {name for name, _ in self._trainer.lightning_module.named_buffers()}

        with (
            Seam(self._trainer.lightning_module, "on_load_checkpoint").wrapped(call_the_hook),
            Seam(self._trainer.strategy, "load_model_state_dict").wrapped(load_early),
        ):
            yield

    def _leave_out_configured_buffers(self) -> None:
        module, donors = self._trainer.lightning_module, self.first_buffers
        self.first_buffers = first_buffers.marks_of(module)
        own = first_buffers.from_the_config(module, self.first_buffers, donors, self._state)
        self._state.update({name: each for name, each in own.items() if name in self._state})
        self._configured = list(own)

    @contextmanager
    def keeping_configured_buffers(self) -> Iterator[None]:
        """The donor's fit may have assigned others in their place."""
        module = self._trainer.lightning_module
        own = {name: each for name, each in module.named_buffers(remove_duplicate=False) if name in self._configured}
        yield
        first_buffers.put_back(module, own)

    def call_the_hooks(self) -> None:
        if self.starts_alike:
            self._trainer.lightning_module.on_load_checkpoint(self._as_written)
        self.load_the_data_module()

    def load_the_weights(self, *, strict: bool) -> None:
        module, state = self._trainer.lightning_module, self._state
        early = self._early_buffers.intersection(state)  # a hook may have set them from the new config since
        state.update({name: each for name, each in module.named_buffers() if name in early})
        self._load(strict=strict and self._is_whole and module.strict_loading)

    def load_the_data_module(self) -> None:
        state, self._data_state = self._data_state, None
        if state is not None:
            self._trainer.datamodule.load_state_dict(state)  # type: ignore[attr-defined]

    def _load(self, *, strict: bool) -> None:
        with weights.as_any_module(self._trainer.lightning_module):
            self._trainer.strategy.load_model_state_dict({"state_dict": self._state}, strict=strict)
