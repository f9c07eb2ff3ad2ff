"""The line that says which way a fit takes, and why."""

from lightning_tune_dp._lightning.data.batch import Batch
from lightning_tune_dp._lightning.notices import listed
from lightning_tune_dp._lightning.step.calls.calls import Calls
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.plan import Plan

_AS_WITH_ANOTHER_SEED = (
    "Dropout and augmentation draw different random numbers than under a plain Trainer, as another seed would. Set "
    "`micro_batch_size` to a number to make them the same on any number of devices."
)


def of_the_step(parts: Parts, plan: Plan, batch: Batch, spans: list[list[range]]) -> None:
    parts.noise.has_drawn |= batch.has_drawn
    if plan.runs_in_sequence and parts.call.world_size > 1:
        parts.notices.warn(
            "in sequence",
            f"Every rank runs all pieces of each step, since {plan.cause}, and the whole batch does not fit in "
            "memory. The result is right, but no faster than on one device.",
        )
    elif sum(map(len, spans)) > 1:
        parts.notices.say(
            "the step",
            "Dividing the whole step, since a test run on a few samples gave the same result in parts as in one batch.",
        )
        _of_noise(parts, has_some=parts.noise.has_drawn)


def of_the_calls(parts: Parts, calls: Calls, cause: str, spans: list[list[range]]) -> None:
    """A single piece, as of a short last batch, is not worth a warning."""
    if not (parts.notices.is_new("calls") or parts.notices.is_new("nothing")):
        return
    is_one_piece = sum(map(len, spans)) == 1
    cause = cause or "the batch has too few samples"
    if calls.divided_now:
        names, share = listed(list(calls.divided_now)), calls.share_of_the_weights()
        parts.notices.say(
            "calls",
            f"Dividing the calls of {names} ({share:.0%} of the weights) rather than the whole step, since {cause}.",
        )
        _of_noise(parts, has_some=calls.has_dropout)
    elif not is_one_piece and parts.notices.is_new("calls") and (calls.cause or not calls.has_had_too_few_rows):
        reason = (
            "the calls of a sharded model cannot be divided"
            if parts.sharded
            else calls.cause or "it calls no layer that multiplies by a matrix"
        )
        parts.notices.warn(
            "nothing",
            f"Every rank runs the whole training step, since {cause}, and {reason}. The result is right, but takes as "
            "much time and memory as on one device.",
        )


def of_a_missing_collective(parts: Parts) -> None:
    """After an epoch."""
    if parts.split_batches and parts.has_gathered_in_a_step is False and parts.hooks.only_the_step_gathers:
        parts.notices.warn(
            "no collective",
            "`training_step` contains a collective of `torch.distributed`, so each rank trains on its own samples as "
            "under plain DDP. But that call has not run in a whole epoch. If it never does, a loss that is not a mean "
            "over samples differs from one device's. Turn the call off with a plain flag, as in `if self.gathers:`.",
        )


def _of_noise(parts: Parts, *, has_some: bool) -> None:
    if has_some:
        parts.notices.say("another seed", _AS_WITH_ANOTHER_SEED)
