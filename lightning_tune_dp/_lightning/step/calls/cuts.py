"""The rehearsal of a layer's call, with the arguments that the step has just given it."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_tune_dp._lightning.effects.glance import Glance
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.effects.watch import Watch, is_kept_by_lightning
from lightning_tune_dp._lightning.step import batch_norm, shortage
from lightning_tune_dp._lightning.step.calls import results
from lightning_tune_dp._lightning.step.calls.arguments import left_as_they_were
from lightning_tune_dp._lightning.step.calls.crossings import Rows, own_rows
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.rehearsal import calm, detours, graph, rules, trees
from lightning_tune_dp._lightning.step.rehearsal.flow import Flow
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import (
    FEW,
    Inconclusive,
    Objection,
    many_rows,
    rows_for_hooks,
    spans_to_try,
    tries,
    undone,
)
from lightning_tune_dp._lightning.step.rehearsal.trace import Trace
from lightning_tune_dp._lightning.step.rehearsal.trees import Path
from lightning_tune_dp._ranks.failures import memory
from lightning_tune_dp._ranks.internals import autograd_internals as internals
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._ranks.transport.digests import digest
from lightning_tune_dp._upstream import Seam

Axes = dict[Path, int]


class LayerCall(NamedTuple):
    name: str
    layer: nn.Module
    forward: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    tensors: dict[Path, torch.Tensor]
    """Those among the arguments."""
    parameters: dict[internals.Slot, torch.Tensor]
    """Those that get a gradient."""
    samples: int
    """Of the step's batch."""
    tried_paddings: list[str]

    @property
    def given(self) -> dict[Any, torch.Tensor]:
        """By their paths or slots."""
        return {**self.tensors, **self.parameters}

    def run(self, tensors: dict[int, torch.Tensor]) -> Any:
        """With other tensors in the place of its own, by their ids. One that it was given twice stays one."""
        new = {path: tensors[id(each)] for path, each in self.tensors.items() if id(each) in tensors}
        args, kwargs = arguments = trees.with_leaves(self.arguments, new)
        weights = {slot: tensors.get(id(each), each) for slot, each in self.parameters.items()}
        with internals.with_parameters(weights), left_as_they_were(arguments, list(weights.values())):
            return self.forward(*args, **kwargs)

    def rows(self, axes: Axes) -> int | None:
        counts = {self.tensors[path].shape[axis] for path, axis in axes.items()}
        return counts.pop() if len(counts) == 1 else None


def numbers_in(result: Any) -> list[Any]:
    return [each for each in trees.leaves(result).values() if isinstance(each, Real | str)]


@dataclass
class Cut:
    """How a call has been shown to divide."""

    inputs: Axes
    outputs: Axes
    without_gradients: set[Any]
    """The keys of those among the `given` tensors to which no output leads."""
    traits: dict[Path, results.Traits]
    has_dropout: bool
    glance: Glance
    has_untried_hooks: bool


class _Detour(Inconclusive):
    """Its rows go through Python."""


class _Run(NamedTuple):
    result: Any
    without_gradients: set[Any]
    traits: dict[Path, results.Traits]
    dropped: int
    trace: Trace
    gradients: torch.Tensor | None


def rehearse(
    parts: Parts, reach: Reach, call: LayerCall, piece_size: int | None, share: float, known: Axes | None
) -> Cut:
    """Raises an `Objection` unless the call's outputs are rows that follow from rows of its inputs.

    `share` is the part of the rows that a rank runs at a time. The `known` axes have had their look with many rows.
    """
    with closing(Watch({call.name: call.layer}, is_kept_by_lightning(parts.trainer))) as watch:
        watch.logs = reach.logs
        first: Objection | None = None
        for axes in _guesses(call):
            rehearse_it = partial(_rehearse_with, parts, watch, call, axes, piece_size, share * (axes != known))
            try:  # a later guess may leave all of the samples together, and then need not fit
                if (cut := shortage.if_it_fits(parts, rehearse_it) if first else rehearse_it()) is None:
                    continue
            except _Detour:  # with fewer arguments cut, it would only go out of sight
                raise
            except Objection as objection:
                first = first or objection.without_frames()
                continue
            if len(cut.traits) > 1:
                names = parts.hooks.in_steps(reach.stage).names | parts.hooks.of_the_layers().names
                results.check(cut.traits.values(), names)
            return cut
        raise first or Inconclusive("has too few rows")


def _guesses(call: LayerCall) -> Iterator[Axes]:
    """The rows are on the first or the second axis of the first array, and perhaps in others of that length.

    Where the samples are on one, the other is likely time, whose first places may show nothing. But the second may
    also have as many features as there are samples.
    """
    arrays = {path: each for path, each in call.tensors.items() if trees.is_dense(each) and each.ndim}
    if (first := next(iter(arrays.values()), None)) is None:
        return
    tried = []
    for axis, rows in sorted(enumerate(first.shape[:2]), key=lambda each: each[1] != call.samples):
        if rows != call.samples and first.shape[0] == call.samples > 1:
            return
        alone = {path: axis for path, each in arrays.items() if each is first}
        alike = {path: axis for path, each in arrays.items() if each.shape[axis : axis + 1] == (rows,)}
        anywhere = {path: each.shape.index(rows) for path, each in arrays.items() if rows in each.shape} | alike
        for axes in (anywhere, alike, alone) if rows > 1 else ():
            if axes not in tried:
                tried.append(axes)
                yield axes


def _rehearse_with(
    parts: Parts, watch: Watch, call: LayerCall, axes: Axes, piece_size: int | None, share: float
) -> Cut:
    tried, call = call.tried_paddings, call._replace(tried_paddings=list(call.tried_paddings))

    def look(count: int, with_gradients: bool, call: LayerCall = call) -> Cut:
        return _judge(watch, call, axes, _run_all(parts, watch, call, axes, count, with_gradients))

    *earlier, last = tries(rows := call.rows(axes) or 2, piece_size)
    cut = next(filter(None, (shortage.if_it_fits(parts, look, *each) for each in earlier)), None) or look(*last)
    if many := many_rows(rows, math.ceil(rows * share)):
        with torch.no_grad():
            shortage.if_it_fits(parts, look, many, False, call._replace(parameters={}))
    if cut.has_untried_hooks:
        shortage.if_it_fits(parts, look, rows_for_hooks(rows, piece_size), True)
    tried[:] = call.tried_paddings  # only now has it been shown not to count
    return cut


def _run_all(parts: Parts, watch: Watch, call: LayerCall, axes: Axes, rows: int, with_gradients: bool) -> list[_Run]:
    device, statistics, runs = parts.call.device, batch_norm.OfTheFirstRun(), list[_Run]()
    is_autocast, writes = torch.is_autocast_enabled(device.type), [len(log.writes) for log in watch.logs]
    with ExitStack() as stack:
        stack.enter_context(batch_norm.taking(batch_norm.layers_among(internals.layers_in(call.layer)), statistics))
        stack.enter_context(calm.precise(device))
        stack.enter_context(calm.with_activations() if with_gradients else calm.without_activations())
        for layer in internals.layers_in(call.layer)[1:]:
            if hasattr(layer, "forward"):  # a scripted RNN has none
                stack.enter_context(Seam(layer, "forward").wrapped(_outside_a_checkpoint))
        record, drawn = stack.enter_context(undone(watch)), RandomState.capture(device)
        stack.callback(drawn.restore, device)
        for span in spans_to_try(rows):
            statistics.start_run()
            copies = _copies(call, axes, span, widens=is_autocast)
            given = [] if runs or rows > FEW else [copies[id(each)] for each in call.tensors.values()]
            marks = list(map(digest, given))  # a write through `.data` or NumPy changes no version
            runs.append(_run_one(call, copies, with_gradients, is_whole=not runs, is_traced=rows <= FEW))
            if list(map(digest, given)) != marks:
                raise Objection("changes its arguments")
            if RandomState.capture(device) != drawn:
                raise Objection("draws random numbers")
            if len(runs) == 2:
                continue
            changes = [each for each in record.changes() if not (each.is_of_batch_norm or each.is_of_a_handle)]
            written = [log.node.name for log, count in zip(watch.logs, writes, strict=False) if len(log.writes) > count]
            if changed := [each.place.name for each in changes] + written:
                raise Inconclusive(f"changes `{changed[0]}`")
    if not statistics.counts_add_up():
        raise Objection("has a BatchNorm whose input rows do not match the call's")
    flow = Flow([run.trace for run in runs], list(map(len, spans_to_try(rows))))
    if flow.mixing:
        raise Objection(flow.mixing)
    if detour := detours.first_in(flow) or detours.untried_padding(flow, call.tried_paddings, call.name):
        raise _Detour(detour)
    return runs


def _outside_a_checkpoint(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """That would call the layer again after the divided call has ended."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is _run_one.__code__:
            break
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            raise Objection("runs layers again in its backward pass")
    return forward(*args, **kwargs)


def _copies(call: LayerCall, axes: Axes, span: range, *, widens: bool) -> dict[int, torch.Tensor]:
    """They have a graph of their own, and none of the hooks on the originals."""
    made: dict[int, torch.Tensor] = {}
    for path, each in call.tensors.items():
        own = (
            own_rows(each.detach(), Rows(axes[path], span.start, len(span))) if path in axes else each.detach().clone()
        )
        own = own.float() if widens and own.dtype in (torch.float16, torch.bfloat16) else own
        made.setdefault(id(each), own.requires_grad_(each.requires_grad and torch.is_grad_enabled()))
    return {id(each): each.detach().requires_grad_() for each in call.parameters.values()} | made


def _run_one(
    call: LayerCall, copies: dict[int, torch.Tensor], with_gradients: bool, *, is_whole: bool, is_traced: bool
) -> _Run:
    noise, trace = calm.Calm(), Trace(is_whole=is_whole)
    trained = [each for each in copies.values() if each.requires_grad]
    try:
        with noise.kept(trace if is_traced else None):
            result = call.run(copies)
        trace.end_with(trees.tensors(result).values())
        with noise.kept():
            if noise.has_combined_ranks:
                raise calm.CombinesRanksError
            if noise.has_a_shared_embedding:
                raise Objection("has an embedding with `scale_grad_by_freq` or `max_norm`")
            outputs = {path: each for path, each in trees.tensors(result).items() if each.requires_grad}
            reached = _leaves_behind(list(outputs.values()), trained, trace)
            traits = results.traits_of(trees.tensors(result)) if is_whole else {}
            sketch = _gradients(call, list(outputs.values()), trained) if with_gradients and outputs else None
    except Exception as error:
        if memory.ran_out(error) or isinstance(error, calm.CombinesRanksError):
            raise
        raise Inconclusive(f"fails on a part of its rows ({type(error).__name__}: {error})") from None
    result = trees.with_leaves(result, {path: each.detach() for path, each in outputs.items()})
    unreached = {place for place, each in call.given.items() if id(copies[id(each)]) not in reached}
    return _Run(result, unreached, traits, noise.dropped, trace, sketch)


def _leaves_behind(outputs: Sequence[torch.Tensor], trained: Sequence[torch.Tensor], trace: Trace) -> set[int]:
    """Their ids. A gradient that leaves the call by any but the `trained` ones would be only this rank's."""
    nodes = list(graph.nodes_of(outputs))
    for node in nodes:
        if "Checkpoint" in type(node).__name__:
            raise Objection("runs layers again in its backward pass")
        trace.note_node(node)
    found = {id(each) for each in (*graph.leaves_among(nodes), *outputs) if each.is_leaf}
    if not found.issubset(map(id, trained)):
        raise Objection("uses a tensor that is neither an argument nor a parameter of its own")
    return found


def _gradients(call: LayerCall, outputs: Sequence[torch.Tensor], trained: Sequence[torch.Tensor]) -> torch.Tensor:
    weights = [each.detach().cos() for each in outputs]  # they differ by row, and a row's are the same in each run
    gradients = torch.autograd.grad(outputs, trained, weights, allow_unused=True)
    if any(each is not None and each.is_sparse for each in gradients):
        raise Objection("has sparse gradients")
    of_parameters = len(set(map(id, call.parameters.values())))
    sums = [
        None if each is None else each.square().sum() if at >= of_parameters else each
        for at, each in enumerate(gradients)
    ]
    return graph.sketch(sums, outputs[0].device)


def _judge(watch: Watch, call: LayerCall, axes: Axes, runs: list[_Run]) -> Cut:
    whole, *rest = runs
    tensors = trees.tensors(whole.result)
    tolerance = rules.tolerance_for([*internals.parameters_in(call.layer), *tensors.values()])
    found, outputs = rules.fitting(whole.result, [run.result for run in rest], {}, tolerance), {}
    for path, fits in found.items():
        if path in tensors and fits and fits[0][0] == rules.ROWS:
            outputs[path] = fits[0][1]
        elif rules.SAME not in fits or (path in tensors and tensors[path].numel()):
            raise Objection("computes an output row from several input rows")
    if not outputs or whole.dropped != sum(run.dropped for run in rest):
        raise Objection("computes an output row from several input rows")
    cut = [call.tensors[path].narrow(axis, 0, min(FEW, call.rows(axes) or 2)) for path, axis in axes.items()]
    if all(bool((each == each.narrow(axis, 0, 1)).all()) for each, axis in zip(cut, axes.values(), strict=True)):
        raise Inconclusive("is given rows that are all alike")
    sketches = [run.gradients for run in runs if run.gradients is not None]
    if len(sketches) == len(runs) and not graph.adds_up(sketches[0], sketches[1:], tolerance):
        raise Objection("has gradients in which one row depends on other rows")
    if whole.trace.has_changed_a_gradient:
        raise Objection("has a hook that changes a gradient, and would see that of some rows")
    has_untried_hooks = whole.trace.has_gradient_hooks and whole.gradients is None
    has_dropout = whole.dropped > 0
    return Cut(axes, outputs, whole.without_gradients, whole.traits, has_dropout, Glance(watch), has_untried_hooks)
