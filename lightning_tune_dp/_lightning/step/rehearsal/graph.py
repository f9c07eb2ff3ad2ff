"""What the autograd graph tells about a loss: what it was divided by, and of which operations it is made."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lightning_tune_dp._ranks.internals import autograd_internals as internals

_CASTS = ("ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze")
_LINEAR = ("Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sum", "Mean", "Stack", *_CASTS)
_CHOICES = ("Topk", "Sort")
_REDUCTIONS = ("Sum", "Mean", "Nansum", "BinaryCrossEntropy")
_MOST_REDUCTIONS = 8
"""That are told apart. A loop over the samples may have any number."""


class Head(NamedTuple):
    """The arithmetic on single numbers at the top of the graph, down to the reductions that made them."""

    shape: str
    divisors: list[Any]
    fixed: list[Any]
    """What must not depend on the batch: factors, and the sizes of reductions under a root, a clamp or their like."""
    counts_targets: bool
    """Whether it is one cross-entropy, whose divisor is known to be all that depends on the batch."""
    is_opaque: bool = False
    """Whether a function with a backward pass of its own may have divided by something."""
    can_do_without_targets: bool = False
    """Whether it is a cross-entropy's own mean and little else, whose gradients are zero if all targets are ignored."""
    quotients: Sequence[int] = ()
    """The places of those `divisors` that the user's code has computed, and not a mean by itself."""


def _operation(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def head_of(loss: torch.Tensor) -> Head:
    names, divisors, reductions, quotients = [], [], [], []
    fixed: list[Any] = []
    waiting, seen = [(loss.grad_fn, False)] if loss.grad_fn else [], set()
    while waiting:
        node, is_bent = entry = waiting.pop()
        if entry in seen:
            continue
        seen.add(entry)
        name, sizes = _operation(node), internals.input_sizes(node)
        names += [] if name in _CASTS else [name]
        size = max((each for each in sizes if each is not None), default=1)
        if name.startswith("NllLoss") and internals.is_a_mean(node):
            divisors.append(internals.saved(node, "total_weight"))
        elif name == "Mean" or internals.is_a_mean(node):
            divisors.append(size)
        elif name in ("Div", "Mul") and None in (*sizes, None)[:2]:
            factor = internals.saved(node, "self" if sizes[0] is None else "other")
            quotients += [len(divisors)] if name == "Div" and sizes[0] else []
            (divisors if name == "Div" and sizes[0] else fixed).append(factor)
        is_bent |= name not in _LINEAR and size == 1 and not internals.is_a_loss(node)
        for position, ((inner, _), elements) in enumerate(zip(node.next_functions, sizes, strict=True)):
            is_reduced = elements != 1 or name in ("Mean", "Sum") or internals.is_a_loss(node)
            if inner is not None and (not is_reduced or _operation(inner) == "Stack"):
                waiting.append((inner, is_bent or (name == "Div" and position == 1)))
            elif inner is not None:
                reductions.append(name)
                fixed += [elements] if is_bent or _operation(inner) in _CHOICES else []
    counts_targets = len(reductions) == 1 and reductions[0].startswith("NllLoss")
    others = [node for node, _ in seen if _operation(node) not in _LINEAR] if counts_targets else []
    is_bare = len(others) == 1 and internals.is_a_mean(others[0])
    is_opaque = any(internals.is_custom(node) for node, _ in seen)
    return Head(" ".join(names), divisors, fixed, counts_targets, is_opaque, is_bare, quotients)


def nodes_of(outputs: Iterable[torch.Tensor]) -> Iterator[Any]:
    waiting = list({each.grad_fn for each in outputs} - {None})
    seen = {None, *waiting}
    for node in waiting:
        for inner, _ in node.next_functions:  # type: ignore[union-attr]
            if inner not in seen:
                seen.add(inner)
                waiting.append(inner)
        yield node


def leaves_among(nodes: Iterable[Any]) -> list[torch.Tensor]:
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


def operations_of(nodes: list[Any]) -> tuple[Counter[str], set[tuple[str, str]]]:
    """How many there are of each, and the shapes that the sums and means are taken over."""
    counts = Counter(map(type, nodes))
    reducing = {kind for kind in counts if kind.__name__.startswith(_REDUCTIONS) or "Loss" in kind.__name__}
    reductions = enumerate(node for node in nodes if type(node) in reducing)
    shapes = {(f"reduction {min(at, _MOST_REDUCTIONS)}", internals.input_shapes(node)) for at, node in reductions}
    return Counter({kind.__name__: count for kind, count in counts.items()}), shapes


def sketch(gradients: Iterable[torch.Tensor | None], device: torch.device) -> torch.Tensor:
    """A few numbers that add up as the gradients do, so that no second set of those is needed."""
    table = torch.zeros(len(gradients := list(gradients)), 65, dtype=torch.float64, device=device)
    for row, gradient in zip(table, gradients, strict=True):
        if gradient is not None:
            own = gradient.to_local() if hasattr(gradient, "to_local") else gradient.to_dense()
            flat = (torch.view_as_real(own) if own.is_complex() else own).detach().reshape(-1)
            taken = flat[:: max(1, len(flat) // 64) | 1][:64]
            row[: len(taken)].copy_(taken)
            row[64].copy_(flat.sum() / max(len(flat), 1) ** 0.5)
    return table


def adds_up(whole: torch.Tensor, parts: list[torch.Tensor], tolerance: float) -> bool:
    """Of sketches."""
    if any(each.shape != whole.shape for each in parts):  # FSDP has left other weights gathered
        return False
    if not whole.numel():
        return True
    scale = max(float(each.abs().max()) for each in (whole, *parts))
    return float((whole - sum(parts)).abs().max()) <= 10 * tolerance * scale
