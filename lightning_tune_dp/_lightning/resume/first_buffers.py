"""Which buffers follow from a trial's config, as a loss's `pos_weight` does. Under PBT those stay the trial's own.

A buffer that two trials began with other values may also have been drawn at random, and then goes with the weights.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._ranks.transport.digests import digest
from lightning_tune_dp._tune import trial


def marks_of(module: nn.Module) -> dict[str, Any]:
    """Once `setup` has run, and before anything is loaded."""
    buffers = {name: (tuple(each.shape), digest(each)) for name, each in _buffers_in(module)}
    return {"generators": digest(RandomState.capture().states), "buffers": buffers}


def from_the_config(
    module: nn.Module, own: Mapping[str, Any], donors: Mapping[str, Any], donors_now: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    found = {}
    for name, buffer in _buffers_in(module):
        if (theirs := donors["buffers"].get(name)) in (None, own["buffers"][name]):
            continue
        shape, content = theirs
        is_fixed = name in donors_now and digest(donors_now[name]) == content
        is_a_number = buffer.is_floating_point() and (buffer.ndim == 0 or (is_fixed and buffer.numel() == 1))
        is_of_a_loss = type(module.get_submodule(name.rpartition(".")[0])).__module__ == nn.modules.loss.__name__
        is_seeded = own["generators"] == donors["generators"]
        if buffer.shape != shape or is_a_number or is_of_a_loss or (is_fixed and is_seeded):
            found[name] = buffer
        elif is_fixed and (this := trial.of_tune()) is not None:
            this.warn_once(
                f"The buffer `{name}` differs from that of the trial whose checkpoint this one has taken. It may be "
                "random, so it goes with the weights. If it follows from the config, register it with "
                "`persistent=False`, or call `seed_everything` with one seed in all trials."
            )
    return found


def put_back(module: nn.Module, buffers: Mapping[str, torch.Tensor]) -> None:
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, buffer)


def _buffers_in(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    saved = nn.Module.state_dict(module, keep_vars=True)
    buffers = module.named_buffers(remove_duplicate=False)
    return ((name, each) for name, each in buffers if name in saved and not nn.parameter.is_lazy(each))
