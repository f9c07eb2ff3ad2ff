"""What a call's outputs have besides their values, and would lose on being gathered."""

import weakref
from collections.abc import Collection, Mapping, Set
from typing import Any, NamedTuple

import torch

from lightning_tune_dp._lightning.step.rehearsal import graph, trees
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import Objection
from lightning_tune_dp._lightning.step.rehearsal.trees import Path
from lightning_tune_dp._ranks.internals import autograd_internals as internals

_LOOK_AT_A_GRADIENT = frozenset({"grad", "register_hook", "retain_grad"})
_MAKE_A_PASS = frozenset({"grad", "backward", "manual_backward"})


class Traits(NamedTuple):
    first: Path
    """Where the same tensor is first returned."""
    order: list[int]
    """Of its axes in memory, by which `view` and `randn_like` go. Empty if it is the usual one."""
    has_a_gradient: bool
    feeds_another: bool
    """As features do, beside the logits. Once they are gathered, the other's gradient no longer comes through it."""
    has_its_own_graph: bool
    """As an actor's has, beside a critic's. Once they are gathered, a backward pass frees the other's too."""


def check(traits: Collection[Traits], names: Set[str]) -> None:
    """Raises an `Objection` if a step whose code has those `names` may notice that the outputs were gathered."""
    if names & _LOOK_AT_A_GRADIENT and any(each.feeds_another for each in traits):
        raise Objection("computes one output from another, whose gradient the step may look at")
    if names & _MAKE_A_PASS and any(each.has_its_own_graph for each in traits):
        raise Objection("has outputs that the step may give a backward pass each")


def traits_of(outputs: Mapping[Path, torch.Tensor]) -> dict[Path, Traits]:
    firsts = {id(each): path for path, each in reversed(list(outputs.items()))}
    if any(id(internals.base_of(each)) in firsts for each in outputs.values()):
        raise Objection("returns a tensor and a view of it")
    edges = {edge for node in graph.nodes_of(outputs.values()) for edge in node.next_functions}
    graphs = {path: set(filter(internals.keeps_tensors, graph.nodes_of([each]))) for path, each in outputs.items()}
    return {
        path: Traits(
            firsts[id(each)],
            order_of(each),
            each.requires_grad,
            each.requires_grad and (each.is_leaf or (each.grad_fn, each.output_nr) in edges),
            bool(graphs[path]) and any(other and other.isdisjoint(graphs[path]) for other in graphs.values()),
        )
        for path, each in outputs.items()
    }


def order_of(tensor: torch.Tensor) -> list[int]:
    if not trees.is_dense(tensor) or tensor.is_contiguous() or 0 in tensor.stride():
        return []
    return sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)


def with_traits(gathered: dict[Path, torch.Tensor], traits: dict[Path, Traits], name: str) -> dict[Path, torch.Tensor]:
    made: dict[Path, torch.Tensor] = {}
    for path, tensor in gathered.items():
        first, order, _, feeds_another, _ = traits[path]
        if first != path and first in made:
            tensor = made[first]
        elif len(order) == tensor.ndim:
            tensor = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
        if feeds_another and tensor.requires_grad and first == path:
            _refuse_a_look_at_its_gradient(tensor, name)
        made[path] = tensor
    return made


def _refuse_a_look_at_its_gradient(tensor: torch.Tensor, name: str) -> None:
    """By code that no step names, such as a library's."""

    def refuse(_: Any) -> None:
        output = reference()
        if len(hooks) > 1 or (output is not None and (output.retains_grad or internals.is_asked_for(output))):
            raise RuntimeError(
                f"`{name}` returns a tensor along with one that is computed from it, and the first one's gradient is "
                "looked at. After a divided call that gradient lacks the part that comes through the second. Compute "
                "the two by separate calls of your layers, as in `logits = self.head(features)`."
            )

    reference = weakref.ref(tensor)
    tensor.register_hook(refuse)
    hooks = internals.hooks_of_an_activation(tensor)
