"""A piece of a call keeps no activations: it runs without gradients, and again in the backward pass."""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_tune_dp._lightning.effects import copies, record, walk
from lightning_tune_dp._lightning.effects.record import STATE, Change
from lightning_tune_dp._lightning.effects.walk import Node
from lightning_tune_dp._lightning.internals import position
from lightning_tune_dp._lightning.step import batch_norm
from lightning_tune_dp._lightning.step.calls.cuts import Cut, LayerCall
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.rehearsal import calm, graph, rules
from lightning_tune_dp._ranks.internals.autograd_internals import keeps_the_graph, layers_in, version_of

Run = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]
_HAS_CHANGED = (
    "The call of `{}` runs in pieces, and so again in the backward pass, where it has given another result. It must "
    "not depend on `requires_grad`, nor on a change that cannot be put back, as to a large tensor that earlier steps "
    "have left alone. Make such a change after the backward pass, as in `on_train_batch_end`."
)


class Moment:
    """What a call finds. The step may change that before the backward pass, as when it adds keys to a queue."""

    def __init__(
        self, parts: Parts, call: LayerCall, cut: Cut, rewritten: set[str], is_due: bool, trained: Set[int]
    ) -> None:
        """Large arrays are copied only if a rehearsal `is_due`, or if their names are among those seen `rewritten`."""
        device = self.device = parts.call.device
        self.name, self.pieces = call.name, 0
        self._at_its_step = partial(position.at_global_step, parts.trainer, parts.trainer.global_step)
        self.is_in_doubt = is_due
        """Whether the pieces are to be compared with their first runs."""
        self._rewritten, self._runs_again, self._changes = rewritten, 0, list[Change]()
        self._batch_norms = batch_norm.layers_among(layers := layers_in(call.layer))
        self.with_gradients = [cut.traits[path].has_a_gradient for path in cut.outputs]
        """For each output. Empty if the first runs must build a graph: to find that out, or to get the same values."""
        if not any(self.with_gradients) or any(map(_has_a_fast_path, layers)):
            self.with_gradients = []
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self._default_device = torch.get_default_device()  # it does not hold in a backward pass
        self._nodes = cut.glance.walk_anew({f"{call.name}()": call.arguments})
        arrays = [node for node in self._nodes if node.kind is walk.Kind.ARRAY and _may_be_read(node)]
        self._versions = {node: version_of(node.obj) for node in arrays if isinstance(node.obj, torch.Tensor)}
        self._saved: dict[Node, copies.Saved] = {}
        for node in arrays:
            is_at_hand = copies.is_small(node) or node.name in rewritten
            if is_at_hand or (is_due and id(node.obj) not in trained):
                self._saved[node] = copies.copy_of(node, on_the_host=not is_at_hand)

    @property
    def precisions(self) -> list[torch.Tensor]:
        return [torch.empty(0, dtype=self._autocast[0])] * self._autocast[1]

    @contextmanager
    def again(self) -> Iterator[None]:
        """For each of its `pieces` in turn."""
        if self._runs_again % self.pieces == 0:
            self._changes = self._changes_since()
        self._runs_again += 1
        go_back = batch_norm.bookmark(self._batch_norms)
        now = [
            each._replace(old=copies.copy_of(each.node) if each.key is STATE else each.new) for each in self._changes
        ]
        try:
            for change in self._changes:
                record.put_back(change)
            with (
                self._at_its_step(),
                torch.autocast(self.device.type, *self._autocast),
                nullcontext() if self._default_device.type == "cpu" else self._default_device,
            ):
                yield
        finally:
            for change in now:
                record.put_back(change)
            go_back()
            if self._runs_again % self.pieces == 0:
                self._changes = []  # they may hold the call's output, whose graph holds this object

    def _changes_since(self) -> list[Change]:
        written = {node for node, version in self._versions.items() if version_of(node.obj) != version}
        # A write through `.data` changes no version.
        written |= {node for node, saved in self._saved.items() if node not in written and not saved.holds_for(node)}
        self._rewritten.update(node.name for node in written)
        self.is_in_doubt |= not written <= self._saved.keys()
        arrays = [Change(node, STATE, saved, node.obj) for node, saved in self._saved.items() if node in written]
        return [*record.changes_among(self._nodes), *arrays]


def _has_a_fast_path(layer: nn.Module) -> bool:
    """Without gradients it gives zeros at padded places."""
    return isinstance(layer, nn.TransformerEncoder) and not layer.training


def _may_be_read(array: Node) -> bool:
    is_only_written = array.is_a_running_statistic and array.parent is not None and array.parent.owner.training
    return copies.has_state(array) and not is_only_written


class Again(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, moment: Moment, *inputs: torch.Tensor) -> Any:
        ctx.run, ctx.moment = run, moment
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        with torch.enable_grad(), calm.with_activations():
            given = [each.detach() for each in inputs]
            # Views, since autocast would keep a copy of each leaf until the step ends.
            made = run(given if moment.with_gradients else [each.requires_grad_().view_as(each) for each in given])
        ctx.with_gradients = moment.with_gradients or [each.requires_grad for each in made]
        outputs = [each.detach() for each in made]
        ctx.sketch = _sketch_of(outputs, moment)
        moment.pieces += 1
        ctx.mark_non_differentiable(
            *(each for each, wanted in zip(outputs, ctx.with_gradients, strict=True) if not wanted)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        goes_on = torch.is_grad_enabled()  # as under `create_graph`
        saved, run, moment = ctx.saved_tensors, ctx.run, ctx.moment
        if not keeps_the_graph():  # or an output that the model keeps would hold the one before it, and so on
            del ctx.run, ctx.moment
        with torch.enable_grad(), moment.again():
            inputs = [each.view_as(each) if goes_on else each.detach().requires_grad_() for each in saved]
            made = run(inputs)
        has_lost_one = any(each.requires_grad > had for each, had in zip(made, ctx.with_gradients, strict=True))
        if has_lost_one or (moment.is_in_doubt and not _are_as_at_first(ctx.sketch, made, gradients, moment)):
            raise RuntimeError(_HAS_CHANGED.format(moment.name))
        pairs = zip(made, gradients, strict=True)
        wanted = [(output, gradient) for output, gradient in pairs if gradient is not None and output.requires_grad]
        if not wanted:
            return (None,) * (2 + len(inputs))
        outputs, weights = zip(*wanted, strict=True)
        return None, None, *torch.autograd.grad(outputs, inputs, weights, allow_unused=True, create_graph=goes_on)


def _sketch_of(outputs: Sequence[torch.Tensor], moment: Moment) -> torch.Tensor:
    fractions = (each if each.is_floating_point() else None for each in outputs)
    return graph.sketch(fractions, moment.device).nan_to_num(0, 0, 0)


def _are_as_at_first(first: torch.Tensor, outputs: Sequence[torch.Tensor], gradients: Any, moment: Moment) -> bool:
    """Those with a gradient. Another may come from a head whose optimizer has stepped since."""
    count, tolerance = [each is not None for each in gradients], rules.tolerance_for([*outputs, *moment.precisions])
    return graph.adds_up(first[count], [_sketch_of(outputs, moment)[count]], tolerance)
