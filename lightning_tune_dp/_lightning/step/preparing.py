"""Lightning calls `prepare_data` on one rank of each node. What it changes is sent to the others."""

import fcntl
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from lightning_tune_dp._lightning.effects import copies, user_code
from lightning_tune_dp._lightning.effects.record import STATE, Change, Record, assign
from lightning_tune_dp._lightning.effects.walk import ABSENT
from lightning_tune_dp._lightning.effects.watch import Watch
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.notices import listed
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.transport import unpicklable
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.digests import digest
from lightning_tune_dp._upstream import Seam

_held: set[str] = set()
"""The names of the locks that this process holds."""


def _owners(trainer: Trainer) -> dict[str, Any]:
    owners = {"model": trainer.lightning_module, "datamodule": getattr(trainer, "datamodule", None)}
    return {name: owner for name, owner in owners.items() if user_code.own_hook(owner, "prepare_data")}


def in_turn(trainer: Trainer, prepare: Callable[[], None]) -> None:
    """The hook is written for one process of a machine. Another trial's would take half of its files for all.

    The lock does not span Lightning's barriers, or the nodes of two trials could wait for each other.
    """
    with ExitStack() as stack:
        for owner in _owners(trainer).values():
            name = digest((type(owner).__module__, type(owner).__name__)).hex()
            stack.enter_context(Seam(owner, "prepare_data").wrapped(partial(_holding_a_lock, name)))
        prepare()


def _holding_a_lock(name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if name in _held:  # the hook has called itself, as to try again
        return hook(*args, **kwargs)
    with open(os.path.join(tempfile.gettempdir(), f"lightning_tune_dp-{os.getuid()}-{name}.lock"), "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for another process of this machine to finish the same `prepare_data`.")
            fcntl.flock(file, fcntl.LOCK_EX)
        _held.add(name)
        try:
            return hook(*args, **kwargs)
        finally:
            _held.remove(name)
            fcntl.flock(file, fcntl.LOCK_UN)  # a process that the hook has forked keeps the file open


def prepare_data(parts: Parts, prepare: Callable[[], None]) -> str:
    """Every rank calls this. Returns a note on what could not be sent, for any error that follows."""
    trainer, channel = parts.trainer, parts.channel
    if not (owners := _owners(trainer)):
        prepare()
        return ""
    with closing(Watch(owners, lambda node: node.obj is trainer, position=0)) as watch:
        record = Record(watch, lambda node: None if (mark := copies.mark_of(node)).is_blind else mark)
        prepare()
        own = {(each.node.address.keys, each.key): each for each in record.changes()}
        sent = _pack(own if channel.rank == 0 else {}, channel)
        packed, unsent = channel.broadcast(sent, "sending what `prepare_data` has set")
        for (keys, key), value in channel.unpack(packed).items() if channel.rank else ():
            with suppress(LookupError):  # a variable of the script that no code on this rank names
                if (keys, key) not in own:
                    assign(record.find(keys), sys.intern(key) if type(key) is str else key, *value or [ABSENT])
    if not unsent:
        return ""
    note = (
        f"`prepare_data` has set {listed(unsent)}, which cannot be pickled and so is missing on the ranks that do not "
        "run `prepare_data`. Set it in `setup`."
    )
    parts.notices.warn("prepare_data", note)
    return note


def _pack(changes: dict[Any, Change], channel: Channel) -> tuple[bytes, list[str]]:
    """A list of one value for each, or of none if it was deleted. Also the names of what cannot be sent."""
    new = {place: copies.copy_of(each.node).copy if each.key is STATE else each.new for place, each in changes.items()}
    values = {place: [] if value is ABSENT else [value] for place, value in new.items()}
    with suppress(Exception):
        return channel.pack(values), []
    unsent = [place for place, value in values.items() if not unpicklable.pickles(value)]
    rest = {place: value for place, value in values.items() if place not in unsent}
    return channel.pack(rest), [changes[place].place.name for place in unsent]
