"""What follows when a piece does not fit: smaller pieces, or an error that says why those would not help."""

import gc
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lightning_tune_dp._lightning.data.piece_size import WHOLE
from lightning_tune_dp._lightning.effects.hooks import STEPS
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.step import batch_norm
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._ranks.failures import memory
from lightning_tune_dp._tune import trial

T = TypeVar("T")
SHARDED = "the other ranks are waiting for this one's shards"
TOO_LATE = "an optimizer has already stepped"
_CHANGES_BATCH_NORM = (
    "The trial does not go on in pieces by itself, since BatchNorm would then see one piece at a time. If that is "
    'acceptable, pass `micro_batch_size="auto"`.'
)
_PLANS = {
    "train": "train",
    "test": "test",
    "predict": "predict",
    "validate": "validation",
    "sanity_check": "validation",
}
"""By Lightning's stage."""
_WORK_ON_A_BATCH = {*STEPS, "backward", "batch_to_device"}


def smaller_size(error: Exception, parts: Parts, samples: int, obstacle: str, *, training: bool) -> int:
    """Raises the error again, unless the step can be run in pieces of the size that it returns.

    `obstacle` says why the step cannot be taken back, if it cannot.
    """
    if parts.piece_size is None:
        raise error
    smallest = parts.smallest_piece() if training else 1
    size = parts.piece_size.smaller_than(samples, smallest, training=training)
    parts.piece_that_failed = samples
    if samples <= smallest or (size is None and parts.piece_size.is_automatic):
        least = "one sample does" if samples == 1 else f"{samples} samples, the fewest that BatchNorm can take, do"
        parts.no_way_out = not_even(parts, least)
    elif not parts.piece_size.is_automatic or size is None:
        parts.no_way_out = f'Pass a smaller `micro_batch_size`, such as {size or smallest}, or "auto".'
    elif parts.has_imposed_pieces and _has_batch_norm(parts):
        parts.no_way_out = _CHANGES_BATCH_NORM
    elif obstacle:
        parts.no_way_out = f"The step cannot be run again, because {obstacle}. Pass `micro_batch_size={size}` or less."
    else:
        return size
    raise error


def _has_batch_norm(parts: Parts) -> bool:
    return bool(batch_norm.layers_among(parts.trainer.lightning_module.modules()))


def leave_if_cramped() -> None:
    """Before pieces, or the user's own `except`, make the trial's result depend on its neighbours."""
    if (this := trial.current()) and this.tenant:
        this.tenant.leave_if_cramped()


def needs_the_whole(cause: str) -> str:
    return (
        f"The step needs its whole batch, since {cause}, and running its layers on smaller pieces does not free "
        "enough memory. Use a smaller `batch_size`."
    )


def not_even(parts: Parts, least: str) -> str:
    cure = "more devices" if parts.sharded else "`TuneFSDPStrategy`, which divides the model among the devices"
    return f"Even {least} not fit, so no `micro_batch_size` helps. Use {cure}."


def no_rehearsal(rows: int, *, keeps_activations: bool) -> str:
    """No `micro_batch_size` makes it take fewer samples. One below half of them only spares it the backward pass."""
    problem = (
        "A sharded step cannot be run again, and its rehearsal (the test run that shows whether it can be divided) "
        f"takes {rows} samples at once."
    )
    if keeps_activations and rows > 2:
        return (
            f"{problem} Pass `micro_batch_size={(rows - 1) // 2}` or less, so that the rehearsal keeps no activations."
        )
    return (
        f"{problem} No `micro_batch_size` changes that. Use more devices, or a smaller `batch_size` with "
        "`split_batches=False` and no `micro_batch_size`, which needs no rehearsal."
    )


def shrink(parts: Parts, reach: Reach, size: int, lost: list[str], *, training: bool) -> None:
    """Before the next try, on every rank that has a part in the step. `WHOLE` is for a refused stand-in."""
    assert parts.piece_size is not None
    if lost:
        cure = "a number as `micro_batch_size`" if size == WHOLE else f"`micro_batch_size={size}` or less"
        parts.no_way_out = (
            f"The step cannot be run again, because what it has done to `{lost[0]}` cannot be taken back. Pass {cure}."
        )
        raise RuntimeError(parts.no_way_out) if size == WHOLE else torch.OutOfMemoryError("A step ran out of memory.")
    if size == WHOLE:
        reach.habits.takes_stand_ins = False
    else:
        parts.piece_size.shrink(size, training=training)
    parts.piece_that_failed = None
    free_memory(parts)


def if_it_fits(parts: Parts, work: Callable[..., T], *args: Any) -> T | None:
    """None if the memory runs out, unless other ranks wait for this one's shards."""
    try:
        return work(*args)
    except Exception as error:
        if not memory.ran_out(error) or parts.needs_every_rank:
            raise
    free_memory(parts)
    return None


def free_memory(parts: Parts) -> None:
    """Once the error is gone, whose traceback holds the activations."""
    gc.collect()
    if parts.call.device.type == "cuda":
        torch.cuda.empty_cache()
    if parts.may_grow:  # new ranks need room for the peak
        parts.call.meter.forget_a_failed_try()


def tell(parts: Parts, loop: str, size: int) -> None:
    """Once the smaller pieces have worked."""
    parts.notices.warn(
        f"pieces of {size} in {loop}",
        f"A {loop} step ran out of memory, and was run again in pieces of {size} samples. Later steps use that size "
        f"too. Random numbers and BatchNorm depend on the size, so pass `micro_batch_size={size}` to get the same "
        "result in every run.",
    )


def explain(error: Exception, parts: Parts) -> None:
    """Add to an out-of-memory error that ends the call where it happened, and what would help."""
    if not memory.ran_out(error):
        return
    leave_if_cramped()
    stage, batch = parts.trainer.state.stage, parts.call.meter.batch_size
    is_in_a_step = any(frame.f_code.co_name in _WORK_ON_A_BATCH for frame, _ in traceback.walk_tb(error.__traceback__))
    if (this := trial.current()) and this.tenant and parts.piece_size is None and not parts.sharded and is_in_a_step:
        parts.no_way_out = _CHANGES_BATCH_NORM if _has_batch_norm(parts) else ""
        this.tenant.pieces_might_help = not (parts.no_way_out or parts.call.builds_its_own_model)
    if stage is None or (stage == "train" and batch is None):
        where, in_evaluation = "", False
    else:
        loop = {"train": "training", "test": "the test", "predict": "prediction"}.get(stage.value, "validation")
        where, in_evaluation = f"in {loop}", loop != "training"
        if parts.piece_that_failed is not None and parts.no_way_out:
            where += f", with a piece of {parts.piece_that_failed}"
        elif not in_evaluation:
            where += f", with a batch of {batch} on each rank"
    advice = _advice(parts, in_evaluation=in_evaluation) if is_in_a_step else _advice_outside_the_steps(parts)
    memory.explain(error, parts.call, parts.no_way_out or advice, where)


def _advice_outside_the_steps(parts: Parts) -> str:
    cure = "More devices would leave each a smaller part of the model." if parts.sharded else _of_the_weights(parts)
    return f"This is outside the steps, so running them in pieces would not help. {cure}"


def _advice(parts: Parts, *, in_evaluation: bool) -> str:
    if parts.piece_size is not None:
        stage = parts.trainer.state.stage
        if stage is not None and (cause := parts.plans[_PLANS[stage.value]].cause):
            return needs_the_whole(cause)
        return "Pass a small number as `micro_batch_size`, or a smaller `batch_size`."
    if in_evaluation:
        return (
            "Such a batch runs on one device however many there are. "
            'Pass `micro_batch_size="auto"`, which cuts it into pieces that fit.'
        )
    if parts.sharded:
        return (
            "If the model is too large, more devices would help, as would an `auto_wrap_policy` with smaller units. "
            "If the batch is too large, set `micro_batch_size` to a number."
        )
    return (
        f'{_of_the_weights(parts)} Otherwise the batch is too large: pass `micro_batch_size="auto"`, which cuts it '
        "into pieces that fit."
    )


def _of_the_weights(parts: Parts) -> str:
    weights = sum(value.nbytes for value in parts.trainer.lightning_module.parameters()) / 2**30
    return (
        f"The weights take {weights:.2f} GB on every rank, and about {4 * weights:.2f} GB with gradients and Adam's "
        "state. If that is most of the memory, use `TuneFSDPStrategy` and more devices."
    )
