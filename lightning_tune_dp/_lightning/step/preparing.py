"""Lightning calls `prepare_data` on one rank of each node. The attributes that it sets are sent to the others."""

from collections.abc import Callable
from contextlib import suppress

from lightning_tune_dp._lightning.effects import snapshot, user_code
from lightning_tune_dp._lightning.effects.inventory import Inventory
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
    before = snapshot.Snapshot(Inventory.of(owners))
    prepare()
    grown = [path for path, old in before.contents.items() if len(before.inventory.containers[path]) != len(old)]
    changed = sorted({(path[0], path[1][1:]) for path in [*before.changes(), *grown] if len(path) > 1})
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
