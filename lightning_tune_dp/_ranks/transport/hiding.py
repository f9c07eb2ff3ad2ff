"""Takes torch's default process group out of sight, while code that was written for one device runs.

Libraries combine the ranks' values as soon as they find a group, as a new torchmetrics object does in `compute`. Where
each rank holds all the data, that would count every sample once for each rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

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
def group_hidden() -> Iterator[None]:
    was_hidden = bool(_hidden)
    _hide()
    try:
        yield
    except ValueError as error:
        if _NO_GROUP not in str(error):
            raise
        raise RuntimeError(
            "A library function needs `torch.distributed`, but the hook or step that calls it runs as on one device, "
            "where there is no process group. Leave the call out, or use `self.all_gather` in its place. If the "
            "function only asks for the rank or waits, call `torch.distributed.is_initialized()` in the same hook, "
            "which keeps the group in sight."
        ) from error
    finally:
        if not was_hidden:
            show()


@contextmanager
def group_in_sight() -> Iterator[None]:
    """For our own collectives, which that code may lead to."""
    was_hidden = bool(_hidden)
    show()
    try:
        yield
    finally:
        if was_hidden:
            _hide()
