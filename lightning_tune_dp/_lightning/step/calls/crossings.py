"""Into a divided call and out of it, within the autograd graph. The backward pass of each is the other.

Going in, a rank takes its rows of a tensor, or all of a parameter. Going out, rows are gathered, and what the ranks
have for a parameter is added up. So hooks, `autograd.grad` and second derivatives all see one device's gradients.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from lightning_tune_dp._lightning.step.team import Form, Team
from lightning_tune_dp._ranks.internals.autograd_internals import one_gradient_at_a_time


class Rows(NamedTuple):
    axis: int
    start: int
    length: int


class Crossing(NamedTuple):
    team: Team
    place: object
    """Tells this call from any other that the ranks might be in."""


def forms_of(tensors: Sequence[torch.Tensor | None]) -> list[Form | None]:
    return [None if each is None else Form.of(each) for each in tensors]


def own_rows(tensor: torch.Tensor, rows: Rows) -> torch.Tensor:
    """A copy, which a layer can change in place or view in another shape."""
    return tensor.narrow(*rows).clone()


class In(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, crossing: Crossing, rows: list[Rows | None], *tensors: Any) -> Any:
        ctx.crossing, ctx.axes = crossing, [each and each.axis for each in rows]
        ctx.set_materialize_grads(False)  # a parameter that no rank has used keeps None
        pairs = zip(tensors, rows, strict=True)
        taken = [None if each is None else each.data if own is None else own_rows(each, own) for each, own in pairs]
        ctx.blanks = [None if each is None else (each.shape, each.device) for each in taken]
        return tuple(taken)

    @staticmethod
    @one_gradient_at_a_time
    def backward(ctx: Any, *gradients: Any) -> Any:
        everyone = ctx.crossing.team.insist_on((ctx.crossing.place, "backward"), forms_of(gradients))
        filled = []
        for gradient, blank, forms in zip(gradients, ctx.blanks, zip(*everyone, strict=True), strict=True):
            form = next(filter(None, forms), None) if gradient is None else None
            filled.append(torch.zeros(blank[0], dtype=form.dtype, device=blank[1]) if form else gradient)
        pairs = zip(ctx.axes, zip(*everyone, strict=True), strict=True)
        if any(axis is not None and any(forms) and not all(forms) for axis, forms in pairs):
            everyone = ctx.crossing.team.insist_on((ctx.crossing.place, "rows"), forms_of(filled))
        totals = Out.apply(ctx.crossing, ctx.axes, everyone, *filled)
        return (
            None,
            None,
            *(each if wanted else None for each, wanted in zip(totals, ctx.needs_input_grad[2:], strict=True)),
        )


class Out(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, crossing: Crossing, axes: list[int | None], everyone: list[list[Any]], *tensors: Any) -> Any:
        """`everyone` has each rank's `forms_of` its tensors. The first only ties the graph together, and stays here."""
        team, given = crossing.team, [at for at, each in enumerate(tensors) if at and each is not None]
        summed, gathered = ([at for at in given if (axes[at] is None) == is_summed] for is_summed in (True, False))
        results: list[Any] = [None] * len(tensors)
        ctx.crossing, ctx.rows = crossing, [None] * len(tensors)
        ctx.set_materialize_grads(False)
        for at, total in zip(summed, team.add_up([tensors[at] for at in summed]), strict=True):
            results[at] = total
        arrived = team.exchange(
            [tensors[at] for at in gathered], [[theirs[at] for at in gathered] for theirs in everyone]
        )
        for at, parts in zip(gathered, zip(*arrived, strict=True), strict=True):
            axis: Any = axes[at]
            lengths = [part.shape[axis] for part in parts]
            results[at] = torch.cat(parts, axis).to(tensors[at].device)
            ctx.rows[at] = Rows(axis, [0, *accumulate(lengths)][team.rank], lengths[team.rank])
        return tuple(results)

    @staticmethod
    @one_gradient_at_a_time
    def backward(ctx: Any, *gradients: Any) -> Any:
        own = In.apply(ctx.crossing, ctx.rows, *gradients)
        return (
            None,
            None,
            None,
            *(each if wanted else None for each, wanted in zip(own, ctx.needs_input_grad[3:], strict=True)),
        )
