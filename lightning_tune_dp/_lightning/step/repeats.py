"""What a step changes once on one device, it changes for each piece. A rank's second piece shows what that is."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from lightning_tune_dp._lightning.effects import copies, kinds
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.effects.record import Record
from lightning_tune_dp._lightning.effects.walk import Node
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._ranks.transport.digests import digest


@contextmanager
def watching(parts: Parts, reach: Reach) -> Iterator[None]:
    def save(node: Node) -> copies.Saved | None:
        is_left_out = node.kind is kinds.Kind.GENERATOR or reach.is_a_shard(node)
        return None if is_left_out or (mark := copies.mark_of(node)).is_blind else mark

    stage, settings = reach.stage, _optimizer_settings(parts)
    with closing(Record(reach, save, is_append_only=reach.habits.grows)) as record:
        yield
        changed = [each.place for each in record.results() if not (each.has_only_grown or each.is_of_batch_norm)]
    weights = [each.name for each in changed if each.name in reach.parameters]
    parts.notices.warn_of(
        sorted({each.name for each in changed}.difference(weights)),
        f"The {stage} steps change {{}}, and run once for each piece. A sum over samples comes out as without pieces, "
        "but a count of steps, a sum of means or a last value does not. Append to a list, use a torchmetrics object, "
        f"or change it in `on_{stage}_batch_end`.",
    )
    parts.notices.warn_of(
        weights + ["optimizer.param_groups"] * (settings != _optimizer_settings(parts)),
        f"The {stage} steps change {{}}, and do so for each piece, so the training differs from one device's. Update a "
        "moving average or a learning rate in `on_train_batch_end`, or in a hook that does not look at the batch.",
    )


def _optimizer_settings(parts: Parts) -> bytes:
    groups = [group for optimizer in parts.trainer.optimizers for group in optimizer.param_groups]
    settings = [{name: value for name, value in group.items() if name != "params"} for group in groups]
    return digest(
        (settings, [getattr(each.scheduler, "last_epoch", None) for each in parts.trainer.lr_scheduler_configs])
    )
