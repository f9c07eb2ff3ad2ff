"""The rehearsal of a step: a few samples of its batch together, and in two parts. All three runs are undone."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from lightning_tune_dp._lightning.data.pieces import Piece
from lightning_tune_dp._lightning.effects import optimizer_settings, tripwires
from lightning_tune_dp._lightning.effects.metric_objects import Share
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.effects.walk import Node
from lightning_tune_dp._lightning.internals import results, sending
from lightning_tune_dp._lightning.step import batch_norm, loss_weight
from lightning_tune_dp._lightning.step.candidate import Candidate, Task
from lightning_tune_dp._lightning.step.gradients import Aside, all_parameters
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.rehearsal import calm, graph, in_sequence, rules
from lightning_tune_dp._lightning.step.rehearsal.judging import Passed, Run, judge
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import (
    FEW,
    FailsTogether,
    Inconclusive,
    Objection,
    undone,
)
from lightning_tune_dp._lightning.step.rehearsal.trace import Trace
from lightning_tune_dp._ranks.failures import errors, memory
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._upstream import Seam

_MAGNIFIED = 2**14
"""The parts' gradients, if the backward pass runs the user's code. A clamp then shows before real ones reach it."""
_ON_A_PART = (
    "This came in a rehearsal on a few samples of the batch. If the step needs its whole batch, use `TuneDDPStrategy`."
)


class Setting(NamedTuple):
    """All that a rehearsal is given."""

    parts: Parts
    candidate: Candidate
    task: Task
    with_gradients: bool
    together: Callable[[], AbstractContextManager[None]]
    """At its end, ranks that need each other for their passes raise an objection that any has had."""
    losses: dict[int, float]
    """By their number, it gets that of the samples together, whatever the verdict."""
    has_a_twin: bool = False
    """Whether one sample is in both parts. Only values are compared then."""


def rehearse(setting: Setting, pieces: list[Piece]) -> Passed:
    """Raises an `Objection` unless the first piece's result follows from the others'."""
    candidate = setting.candidate
    if setting.parts.loss_weight is not None and candidate.is_training:  # a fault in it is no verdict on the step
        loss_weight.of(setting.parts.loss_weight, pieces[0].batch)
    runs = _run_all(setting, pieces)
    if setting.parts.needs_every_rank and len({run.nodes for run in runs}) > 1:  # as with a mixture of experts
        raise Objection("its samples take different paths through the model")
    return judge(runs, candidate, setting.parts.plans[candidate.reach.stage].sums)


def check_the_state(setting: Setting, pieces: list[Piece]) -> bool:
    """The part of a rehearsal that pieces in sequence need before every step, as nothing else watches their state."""
    return bool(_run_all(setting, pieces))


def _run_all(setting: Setting, pieces: list[Piece]) -> list[Run]:
    parts, candidate = setting.parts, setting.candidate
    reach, glance, device = candidate.reach, candidate.glance, parts.call.device
    statistics, drawn = batch_norm.OfTheFirstRun(), RandomState.capture(device)
    added_up = set(map(id, all_parameters(parts.trainer)))

    def run(piece: Piece, held: Mapping[int, Node]) -> Run:
        statistics.start_run()
        is_whole, is_traced = piece is pieces[0], pieces[0].samples <= FEW and not setting.has_a_twin
        check = partial(_check_the_leaves, added_up, held)
        made = _run_one(setting, piece, statistics, check, is_whole=is_whole, is_traced=is_traced)
        if RandomState.capture(device) != drawn:
            raise Objection("it draws random numbers")
        if piece is pieces[0] and made.outcome.loss is not None:
            setting.losses[piece.samples] = float(made.outcome.loss)
        return made

    with ExitStack() as stack:
        stack.enter_context(batch_norm.taking(batch_norm.layers_among(reach.layers.values()), statistics))
        stack.enter_context(_in_private(parts, reach.stage))
        stack.enter_context(nullcontext() if setting.with_gradients else calm.without_activations())
        stack.callback(drawn.restore, device)
        if candidate.runs_in_sequence:
            return _run_in_sequence(reach, parts, partial(run, held={}), pieces)
        if not candidate.is_new:  # arrays that hooks have made since are not in its sight
            glance.renew()
        glance.take()
        stack.callback(glance.undo)
        record, runs = stack.enter_context(undone(reach, with_weights=not parts.sharded)), []
        counted = [(metric, Share.of(metric)) for metric in reach.metrics.values()]
        for piece in pieces:
            with setting.together():
                runs.append(run(piece, record.nodes))
                for metric, share in counted if piece is pieces[0] else ():
                    share.install(metric)
                changes = [] if piece is pieces[1] else [*record.results(), *glance.changes()]
                if changed := [each for each in changes if not (each.is_of_batch_norm or each.is_of_a_metric)]:
                    reach.expect(changed)
                    raise Inconclusive(f"it changes `{changed[0].place.name}`")
    if not statistics.counts_add_up():
        raise Objection("a BatchNorm's input rows do not match the batch's samples")
    return runs


def _run_in_sequence(reach: Reach, parts: Parts, run: Callable[[Piece], Run], pieces: list[Piece]) -> list[Run]:
    runs, left, trainer = list[Run](), [], parts.trainer
    for group in (pieces[:1], pieces[1:]):
        record, settings = reach.record_step(None), optimizer_settings.Bookmark(trainer)
        try:
            with reach.of_batch(reach.position or 0):
                for piece in group:
                    runs.append(run(piece))
                    left.append(in_sequence.state_left(record, optimizer_settings.tables(trainer)))
        finally:
            lost = record.undo()
            settings.go_back()
        if lost:
            raise Objection(f"it changes `{lost[0]}`")
    tolerance = rules.tolerance_for(reach.parameters.values())
    in_sequence.compare(left[0], left[1], left[-1], tolerance, parts.plans[reach.stage].largest_moves)
    return runs


def _run_one(
    setting: Setting,
    piece: Piece,
    statistics: batch_norm.OfTheFirstRun,
    check_the_leaves: Callable[[set[int]], None],
    *,
    is_whole: bool,
    is_traced: bool,
) -> Run:
    parts, noise = setting.parts, calm.Calm()
    trace = Trace(is_whole=is_whole, is_trained=setting.candidate.is_training)
    failure = FailsTogether if is_whole else Inconclusive
    trained = [each for each in all_parameters(parts.trainer) if each.requires_grad]
    with ExitStack() as stack:
        stack.callback(Aside(trained).put_back)
        with noise.kept(trace if is_traced else None), setting.together(), _failing_on_a_part(parts, failure):
            outcome = setting.candidate.run(setting.task, piece, passes_on=is_whole)
            if any(each.grad is not None for each in trained):
                raise Objection("it makes a backward pass of its own")
            if trace.uses_a_gradient:
                raise Inconclusive("it reads or clears the gradients of earlier passes")
            if statistics.has_had_a_gradient:
                raise Objection("it takes a gradient through BatchNorm")
        if noise.has_combined_ranks and not parts.sharded:
            raise calm.CombinesRanksError
        if outcome.loss is None:
            return Run(outcome, noise, trace, 0, None)
        trace.end_with([outcome.loss])
        nodes, sketch = list(graph.nodes_of([outcome.loss])), None
        for node in nodes:
            trace.note_node(node)
        check_the_leaves(set(map(id, graph.leaves_among(nodes))))
        if setting.with_gradients:
            may_overflow = parts.sharded or any(each.dtype == torch.float16 for each in trained)
            scale = _MAGNIFIED if trace.has_gradient_hooks and not (is_whole or may_overflow) else 1
            with noise.kept(), calm.precise(parts.call.device), _failing_on_a_part(parts):
                outcome.loss.backward(torch.full_like(outcome.loss, scale))
            sketch = graph.sketch((each.grad for each in trained), parts.call.device) / scale
    return Run(outcome._replace(loss=outcome.loss.detach()), noise, trace, len(nodes), sketch)


def _check_the_leaves(added_up: set[int], held: Mapping[int, Node], leaves: set[int]) -> None:
    """By their ids. A gradient that the ranks do not add up must not outlast the step."""
    if names := sorted(held[each].name for each in leaves - added_up if each in held):
        raise Objection(f"it computes a gradient for `{names[0]}`, which is in neither the model nor an optimizer")


@contextmanager
def _failing_on_a_part(parts: Parts, kind: type[Inconclusive] = Inconclusive) -> Iterator[None]:
    """A real fault comes again on the whole batch. But a sharded pass that one rank has left cannot go on."""
    try:
        yield
    except Exception as error:
        if memory.ran_out(error):
            raise
        if parts.needs_every_rank:
            errors.append(error, _ON_A_PART)
            raise
        raise kind(f"it fails on a part of its batch ({type(error).__name__}: {error})") from None


@contextmanager
def _in_private(parts: Parts, stage: str) -> Iterator[None]:
    """Exact arithmetic within the precision plugin's own context, and nothing that reaches a logger."""

    def precisely(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with calm.precise(parts.call.device):
            return step(*args, **kwargs)

    def refuse() -> None:
        raise Objection("it writes to a logger directly")

    def refuse_to_show() -> None:
        raise Objection("it reads logged values")

    holder, names = results.logged_so_far(parts.trainer)
    name = "training_step" if stage == "train" else f"{stage}_step"
    with (
        Seam(parts.trainer.lightning_module, name).wrapped(precisely),
        tripwires.laid(vars(parts.trainer), {sending.LOGGERS: refuse} if parts.trainer.loggers else {}),
        tripwires.laid(vars(holder), dict.fromkeys(names, refuse_to_show)),
    ):
        yield
