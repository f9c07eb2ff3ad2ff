"""This rank's rows of one divided call, and the whole result that all ranks' rows make."""

from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import Any

import torch

from lightning_tune_dp._lightning.step.calls import crossings, cuts, in_pieces, results
from lightning_tune_dp._lightning.step.calls.crossings import Crossing, Rows
from lightning_tune_dp._lightning.step.calls.cuts import Cut, LayerCall
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.rehearsal import graph, trees
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import Objection


class OwnPart:
    def __init__(
        self,
        parts: Parts,
        call: LayerCall,
        cut: Cut,
        crossing: Crossing,
        spans: list[range],
        note_the_moment: Callable[[Set[int]], in_pieces.Moment],
    ) -> None:
        """`note_the_moment` is for pieces, and is given the ids of the tensors that get a gradient."""
        self._parts, self._call, self._cut, self._crossing, self.has_drawn = parts, call, cut, crossing, False
        # A checkpoint draws the same again, in a backward pass, where a default device does not hold.
        self._seed = int(torch.randint(2**62, (), device="cpu")) if cut.has_dropout else None
        self._axes = {id(call.tensors[path]): axis for path, axis in cut.inputs.items()}
        # One that the call ignores or detaches may come from an earlier step, whose graph has been freed.
        unreached = {id(each): each for place, each in call.given.items() if place in cut.without_gradients}
        trained = {id(each): each for each in call.given.values() if each.requires_grad and torch.is_grad_enabled()}
        left_out = [key for key, each in trained.items() if key in unreached and not each.is_leaf]
        self._left_out = {key: trained.pop(key).detach().requires_grad_() for key in left_out}
        self._fixed = {id(each): each for each in call.tensors.values() if id(each) in self._axes.keys() - trained}
        self._fixed |= self._left_out
        start, length = spans[0].start, spans[-1].stop - spans[0].start
        rows = [Rows(self._axes[key], start, length) if key in self._axes else None for key in trained]
        # It ties the way out to the way in, so that every rank comes to both in the backward pass.
        self._tie = torch.zeros((), device=crossing.team.device, requires_grad=True) if trained else None
        self._tie, *taken = crossings.In.apply(crossing, [None, *rows], self._tie, *trained.values())
        self._keys, self.numbers = list(trained), list[Any]()
        if len(spans) == 1:
            self.outputs = list(self._run(spans[0], taken))
            return
        moment, made = note_the_moment(trained.keys() - unreached) if trained else None, []
        for span in spans:
            pairs = zip(taken, rows, strict=True)
            inputs = [
                each if own is None else each.narrow(own.axis, span.start - start, len(span)).contiguous()
                for each, own in pairs
            ]
            run = partial(self._run, span)
            made.append(in_pieces.Again.apply(run, moment, *inputs) if moment else run(inputs))
        self.outputs = [
            torch.cat(each, axis) for each, axis in zip(zip(*made, strict=True), cut.outputs.values(), strict=True)
        ]

    def _run(self, span: range, trained: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        tensors = dict(zip(self._keys, trained, strict=True))
        for key, each in self._fixed.items():
            axis = self._axes.get(key)
            tensors[key] = each if axis is None else crossings.own_rows(each, Rows(axis, span.start, len(span)))
        noise = self._parts.noise.only_dropout(self._seed, span.start, expected=self._cut.has_dropout)
        with noise as drawn:
            result = self._call.run(tensors)
        found, numbers = trees.tensors(result), cuts.numbers_in(result)
        self.has_drawn |= bool(drawn)
        paths = [path for path, each in found.items() if each.numel() or path in self._cut.outputs]
        if paths != list(self._cut.outputs):
            raise Objection("returns something new")
        leaves = graph.leaves_among(graph.nodes_of(found.values())) if self._left_out else []
        if not set(map(id, leaves)).isdisjoint(map(id, self._left_out.values())):
            raise Objection("uses a tensor that it has ignored so far")
        self.numbers += [numbers] * (numbers not in self.numbers)
        self._example = trees.with_leaves(
            result, {path: each.new_empty(0) for path, each in found.items() if each.numel()}
        )
        return [found[path] for path in self._cut.outputs]

    def gathered(self, everyone: list[Any]) -> Any:
        forms = [[None, *theirs] for theirs, *_ in everyone]
        axes = [None, *self._cut.outputs.values()]
        _, *whole = crossings.Out.apply(self._crossing, axes, forms, self._tie, *self.outputs)
        are_trained = map(any, zip(*(theirs for *_, theirs in everyone), strict=True))
        whole = [each if is_trained else each.detach() for each, is_trained in zip(whole, are_trained, strict=True)]
        self.outputs, self._tie = [], None  # the pieces' graph refers to this object
        outputs = dict(zip(self._cut.outputs, whole, strict=True))
        return trees.with_leaves(self._example, results.with_traits(outputs, self._cut.traits, self._call.name))
