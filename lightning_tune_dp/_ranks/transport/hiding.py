"""Takes torch's default process group out of sight for a while, so that libraries act as they do on one device."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from lightning_tune_dp._ranks.process import environment

_NO_GROUP = "Default process group has not been initialized"
_hidden: list[dist.ProcessGroup] = []


def _hide() -> None:
    if (world := dist.group.WORLD) is not None:
        _hidden.append(world)
        dist.group.WORLD = None


def show() -> None:
    """Any thread may call this."""
    with suppress(IndexError):
        dist.group.WORLD = _hidden.pop()


@contextmanager
def group_hidden_from_torch() -> Iterator[None]:
    was_hidden = bool(_hidden)
    _hide()
    try:
        yield
    finally:
        if not was_hidden:
            show()


@contextmanager
def group_hidden() -> Iterator[None]:
    """The job's variables go too, or a library would start a group of its own."""
    try:
        with group_hidden_from_torch(), environment.changed(environment.without_outer_job()):
            yield
    except ValueError as error:
        if _NO_GROUP not in str(error):
            raise
        raise RuntimeError(
            "Something in a hook needs `torch.distributed`, but the hook also calls `compute` or makes a Trainer. So "
            "it runs as on one device, with no process group, or a new torchmetrics object would count each sample "
            "once for each rank. Move one of the two to another hook."
        ) from error


@contextmanager
def group_in_sight() -> Iterator[None]:
    """For our own collectives, which a hook may lead to while the group is hidden."""
    was_hidden = bool(_hidden)
    show()
    try:
        yield
    finally:
        if was_hidden:
            _hide()
