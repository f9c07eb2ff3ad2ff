"""The weights that a Lightning file does not give back: those that a fit has replaced, and those that a hook withholds.

A script may save its averaged weights in the place of the live ones, or leave some out. An unbroken run never loads
that file, so a resumed one goes on from the weights as they were, past the user's ways of saving and loading.
"""

import copy
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_tune_dp._lightning.effects import copies
from lightning_tune_dp._lightning.effects.walk import Node
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.resume import optimizers
from lightning_tune_dp._lightning.step.rehearsal import trees
from lightning_tune_dp._tune.trial import KEY
from lightning_tune_dp._upstream import Seam, replaced

_OF_THE_TRAINING = ("optimizer_states", "lr_schedulers")
"""A hook may drop these too, to make the file small."""


class FirstWeights:
    def __init__(self, module: nn.Module, withheld: Container[str]) -> None:
        """`withheld` has the keys that came from a checkpoint's file of changes, and that no new model has."""
        self._module = module
        self.tensors = self.now()
        self._forms = {key: _form_of(each) for key, each in self.tensors.items() if not nn.parameter.is_lazy(each)}
        frozen = {
            key: Node(each, None, key)
            for key, each in self.tensors.items()
            if isinstance(each, nn.Parameter) and not each.requires_grad and key not in withheld
        }
        self._frozen = {key: (node, copies.mark_of(node)) for key, node in frozen.items() if copies.has_state(node)}

    def now(self) -> dict[str, torch.Tensor]:
        state = nn.Module.state_dict(self._module, keep_vars=True)
        return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}

    def replaced(self) -> list[str]:
        """The keys that a new model would lack, or would have for another tensor or shape."""
        before, now = self.tensors, self.now()
        return [
            key
            for key in before | now
            if before.get(key) is not now.get(key) or (key in self._forms and self._forms[key] != _form_of(now[key]))
        ]

    @contextmanager
    def noting_reads(self, on_read: Callable[[], None]) -> Iterator[None]:
        known = set(map(id, self.tensors.values()))

        class Noting(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = function(*args, **kwargs or {})
                if isinstance(result, torch.Tensor) and not known.isdisjoint(map(id, args)):
                    on_read()
                return result

        with Noting():
            yield

    def is_as_in_a_new_model(self, key: str) -> bool:
        return key in self._frozen and self._frozen[key][1].holds_for(self._frozen[key][0])


@contextmanager
def of_the_file_being_saved(trainer: Trainer, first: FirstWeights | None) -> Iterator[dict[str, Any]]:
    """Every rank calls this. Afterwards rank 0's dict tells `LateLoading` where each weight is."""
    module, found = trainer.lightning_module, dict[str, Any]()

    def take(get: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        state = get()
        with as_any_module(module):
            found["withheld"] = copy.copy(state) if type(module).state_dict is nn.Module.state_dict else get()
        return state

    def note(hook: Callable[..., None], checkpoint: dict[str, Any]) -> None:
        """It comes just before the user's hooks."""
        hook(checkpoint)
        found["training_state"] = {key: list(map(copy.copy, checkpoint[key])) for key in _OF_THE_TRAINING}

    def save(write: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if trainer.is_global_zero:
            compare_with(checkpoint)
        write(checkpoint, *args, **kwargs)

    def compare_with(checkpoint: dict[str, Any]) -> None:
        live, written = found["withheld"], checkpoint.get("state_dict", {})
        found["written"] = [key for key in live if key in written and _is_the_same(live[key], written[key])]
        found["left_out"] = [key for key in live if key not in written and first and first.is_as_in_a_new_model(key)]
        for key in found["written"] + found["left_out"]:
            del live[key]
        live.update({key: each.cpu() for key, each in live.items() if isinstance(each, torch.Tensor)})
        found["dtypes"] = optimizers.dtypes_of(trainer)
        found["on_a_card"] = [path for path, each in beside_the_weights(checkpoint).items() if each.is_cuda]
        for key, before in list(found["training_state"].items()):
            now = checkpoint.get(key)
            if now is not None and len(now) == len(before) and all(map(_has_the_entries, now, before)):
                del found["training_state"][key]

    with (
        Seam(trainer.strategy, "lightning_module_state_dict").wrapped(take),
        Seam(trainer.precision_plugin, "on_save_checkpoint").wrapped(note),
        Seam(trainer.strategy, "save_checkpoint").wrapped(save),
    ):
        yield found


def beside_the_weights(checkpoint: dict[str, Any]) -> dict[trees.Path, torch.Tensor]:
    """The tensors that Lightning hands to the user's hooks as it has loaded them, which is on the host."""
    found = trees.leaves(checkpoint, stop=[("state_dict",), ("optimizer_states",), ("loops",), (KEY, "snapshot")])
    return {path: each for path, each in found.items() if isinstance(each, torch.Tensor)}


@contextmanager
def as_any_module(module: nn.Module) -> Iterator[None]:
    """Past its own `state_dict` and `load_state_dict`."""
    with (
        replaced(module, "state_dict", partial(nn.Module.state_dict, module)),
        replaced(module, "load_state_dict", partial(nn.Module.load_state_dict, module)),
    ):
        yield


def _form_of(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


def _has_the_entries(one: Any, other: Any) -> bool:
    return not isinstance(other, dict) or (isinstance(one, dict) and all(one.get(key) is other[key] for key in other))


def _is_the_same(one: Any, other: Any) -> bool:
    are_plain = all(type(each) is torch.Tensor and each.layout == torch.strided for each in (one, other))
    return one is other or (are_plain and _form_of(one) == _form_of(other) and one.data_ptr() == other.data_ptr())
