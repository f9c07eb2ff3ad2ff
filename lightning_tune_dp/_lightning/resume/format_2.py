"""STORED FORMAT: what a snapshot of format 2 holds in the place of a fit's changes."""

from typing import Any

from lightning.pytorch.utilities import move_data_to_device

from lightning_tune_dp._lightning.effects import walk
from lightning_tune_dp._lightning.effects.kinds import Kind
from lightning_tune_dp._lightning.effects.metric_objects import Share
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._lightning.resume import draw_state
from lightning_tune_dp._ranks.process import randomness


def restore(trainer: Trainer, snapshot: dict[str, Any], generators: dict[str, Any], *, is_own: bool) -> None:
    """From another trial's checkpoint, only the switches that its training had changed."""
    module, attributes = trainer.lightning_module, snapshot["attributes"] or {"switches": {}, "switched": []}
    owners = dict(module.named_modules()) | dict(module.named_parameters())
    for name in attributes["switches" if is_own else "switched"]:
        path, dot, switch = name.rpartition(".")
        if (owner := owners.get(path) if dot else trainer) is not None:
            setattr(owner, switch, attributes["switches"][name])
    roots = {"model": module, "datamodule": getattr(trainer, "datamodule", None)}
    roots |= {f"callbacks[{number}]": each for number, each in enumerate(callbacks_of(trainer))}
    for node in walk.walk_data(roots):
        if node.kind is Kind.GENERATOR and node.name in generators:
            randomness.set_state(node.obj, draw_state.unpacked(generators[node.name]))
        elif node.kind is Kind.OBJECT and (entry := snapshot["metrics"].get(node.name)):
            Share(move_data_to_device(entry[0], node.obj.device), entry[1]).install(node.obj)
