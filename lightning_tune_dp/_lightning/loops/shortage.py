"""What follows when a piece does not fit: smaller pieces, or an error that says why those would not help."""

import gc

import torch

from lightning_tune_dp._lightning.loops.parts import Parts
from lightning_tune_dp._lightning.loops.turns import Turns
from lightning_tune_dp._lightning.state.bookmark import Bookmark
from lightning_tune_dp._ranks.failures import memory


def smaller_size(
    error: Exception, parts: Parts, turns: Turns, bookmark: Bookmark | None, *, training: bool, has_collectives: bool
) -> int:
    """Raises the error again, unless the step can be taken back and run in pieces of the size that it returns."""
    if not memory.ran_out(error) or parts.cutting is None:
        raise error
    samples = turns.running.samples or turns.cut.largest
    smallest = parts.smallest_piece() if training else 1
    size = parts.cutting.smaller_than(samples, smallest, training=training)
    parts.piece_that_failed = samples
    if not turns.cut.can_be_cut:
        parts.no_way_out = (
            "The loader yields finished batches, which cannot be cut. Let a DataLoader put them together."
        )
    elif samples <= smallest or (size is None and bookmark is not None):
        least = "one sample does" if samples == 1 else f"{samples} samples, the fewest that BatchNorm can take, do"
        cure = "more devices" if parts.sharded else "`TuneFSDPStrategy`, which divides the model among the devices"
        parts.no_way_out = f"Even {least} not fit, so no `micro_batch_size` helps. Use {cure}."
    elif bookmark is None or size is None:
        parts.no_way_out = f'Pass a smaller `micro_batch_size`, such as {size or smallest}, or "auto".'
    elif has_collectives:
        parts.no_way_out = (
            "The step cannot be run again in smaller pieces, because it has collectives, as sharding, SyncBatchNorm "
            f"and `all_gather` do, in which the other ranks are waiting. Pass `micro_batch_size={size}` or less."
        )
    elif changed := bookmark.beyond_restoring():
        parts.no_way_out = (
            f"The step cannot be run again in smaller pieces, because it has changed `{changed[0]}`, which is too "
            f"large to keep a copy of. Pass `micro_batch_size={size}` or less."
        )
    else:
        return size
    raise error


def free_memory(parts: Parts) -> None:
    """Once the error is gone, whose traceback holds the activations."""
    gc.collect()
    if parts.call.device.type == "cuda":
        torch.cuda.empty_cache()


def tell(parts: Parts, loop: str, size: int) -> None:
    """Once the smaller pieces have worked."""
    parts.notices.warn(
        f"pieces of {size} in {loop}",
        f"A {loop} step ran out of memory, and was run again in pieces of {size}, as those that follow will be. Random "
        f"numbers and BatchNorm depend on that size: `micro_batch_size={size}` pins them.",
    )
