"""Lightning calls `prepare_data` on one rank of each node. The attributes that it sets are sent to the others."""

import re
from collections.abc import Callable
from contextlib import closing, suppress

from lightning_tune_dp._lightning.effects import copies, user_code, walk
from lightning_tune_dp._lightning.effects.record import Record
from lightning_tune_dp._lightning.effects.watch import Watch
from lightning_tune_dp._lightning.notices import listed
from lightning_tune_dp._lightning.step.parts import Parts


def prepare_data(parts: Parts, prepare: Callable[[], None]) -> str:
    """Every rank calls this. Returns a note on what could not be sent, for any error that follows."""
    trainer, channel = parts.trainer, parts.channel
    owners = {"model": trainer.lightning_module, "datamodule": getattr(trainer, "datamodule", None)}
    owners = {name: owner for name, owner in owners.items() if user_code.own_hook(owner, "prepare_data")}
    if not owners:
        prepare()
        return ""
    with closing(Watch(owners, lambda node: walk.is_code(node) or node.obj is trainer, position=0)) as watch:
        record = Record(watch, lambda node: None if (mark := copies.mark_of(node)).is_blind else mark)
        prepare()
        names = [re.findall(r"\w+", each.place.name) for each in record.changes()]
    changed = sorted({(name[0], name[1]) for name in names if len(name) > 1})
    packed: dict[tuple[str, str], bytes | None] = dict.fromkeys(changed)
    for owner, name in changed if channel.rank == 0 else ():
        with suppress(Exception):
            packed[owner, name] = channel.pack(getattr(owners[owner], name))
    packed = channel.broadcast(packed, "sending what `prepare_data` has set")
    for (owner, name), value in packed.items():
        if value is not None and (owner, name) not in changed:
            setattr(owners[owner], name, channel.unpack(value))
    if not (unsent := [".".join(key) for key, value in packed.items() if value is None]):
        return ""
    note = (
        f"`prepare_data` has set {listed(unsent)}, which cannot be pickled and so is missing on the ranks that do not "
        "run `prepare_data`. Set it in `setup`."
    )
    parts.notices.warn("prepare_data", note)
    return note
