"""The rehearsal of a step: a few samples of its batch together, and in two parts. All three runs are undone."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from lightning_tune_dp._lightning.data.pieces import Piece
from lightning_tune_dp._lightning.effects import tripwires
from lightning_tune_dp._lightning.effects.metric_objects import Share
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.internals import results, sending
from lightning_tune_dp._lightning.step import batch_norm, loss_weight
from lightning_tune_dp._lightning.step.candidate import LOSS, SAMPLES, WEIGHT, Candidate, Outcome, Task
from lightning_tune_dp._lightning.step.gradients import Aside, all_parameters
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.plan import Findings
from lightning_tune_dp._lightning.step.rehearsal import calm, graph, in_sequence, rules, trees
from lightning_tune_dp._lightning.step.rehearsal.flow import Flow, Mask
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import (
    FEW,
    FailsTogether,
    Inconclusive,
    Objection,
    undone,
)
from lightning_tune_dp._lightning.step.rehearsal.rules import MAX, MEAN, MIN, SAME, SUM, Rule
from lightning_tune_dp._lightning.step.rehearsal.trace import Trace
from lightning_tune_dp._lightning.step.rehearsal.trees import Path
from lightning_tune_dp._ranks.failures import memory
from lightning_tune_dp._ranks.internals import autograd_internals
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._upstream import Seam

NO_MEAN = "the loss is not a mean over samples"


class Passed(NamedTuple):
    shape: str
    findings: Findings
    has_dropout: bool
    has_untried_hooks: bool
    sums: list[Path]


class _Run(NamedTuple):
    outcome: Outcome
    noise: calm.Calm
    trace: Trace
    nodes: int
    gradients: torch.Tensor | None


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


def rehearse(setting: Setting, pieces: list[Piece]) -> Passed:
    """Raises an `Objection` unless the first piece's result follows from the others'."""
    candidate = setting.candidate
    if setting.parts.loss_weight is not None and candidate.is_training:  # a fault in it is no verdict on the step
        loss_weight.of(setting.parts.loss_weight, pieces[0].batch)
    whole, *rest = runs = _run_all(setting, pieces)
    if len({run.outcome.head.shape for run in runs}) > 1:
        raise Inconclusive("its loss has different terms for some samples")
    losses = [float(run.outcome.values["loss"]) for run in runs] if candidate.is_training else [1, 2]
    if not all(map(math.isfinite, losses)) or len(set(losses)) == 1:
        raise Inconclusive("its loss is the same for all samples, or is not finite")
    if whole.noise.dropped != sum(run.noise.dropped for run in rest):
        raise Objection("its samples share a dropout mask")
    if whole.noise.has_a_shared_embedding:
        raise Objection("an embedding has `scale_grad_by_freq` or `max_norm`")
    tolerance = rules.tolerance_for([*candidate.reach.parameters.values(), whole.outcome.loss])
    found, divisors = _rules_for([run.outcome for run in runs], tolerance)
    sums = _sums_among(found, runs, setting.parts.plans[candidate.reach.stage].sums)
    factors = [1.0] * len(rest)
    if candidate.is_training and (rule := found[LOSS][0]) != SUM:
        factors = [each / sum(divisors[rule[1]]) for each in divisors[rule[1]]]
    if whole.gradients is not None:
        weighted: list[Any] = [run.gradients * factor for run, factor in zip(rest, factors, strict=True)]  # type: ignore[operator]
        if not graph.adds_up(whole.gradients, weighted, tolerance):
            raise Objection("the gradients are not a mean over samples")
    masks = _check_flow(runs, [piece.samples for piece in pieces], found.get(LOSS, []))
    divisor = sum(divisors.get(found[LOSS][0][1], [1])) if candidate.is_training else 1
    findings: Findings = {
        "rules": found,
        "divisor_for_a_sample": divisor / pieces[0].samples,
        "must_read": bool(masks) or _must_be_read(whole, found),
        "graph_has_one_size": len({run.nodes for run in runs}) == 1,
    }
    has_untried_hooks = whole.trace.has_gradient_hooks and not setting.with_gradients
    return Passed(whole.outcome.head.shape, findings, whole.noise.dropped > 0, has_untried_hooks, sums)


# Running


def _run_all(setting: Setting, pieces: list[Piece]) -> list[_Run]:
    parts, candidate = setting.parts, setting.candidate
    reach, glance, device = candidate.reach, candidate.glance, parts.call.device
    statistics, drawn = batch_norm.OfTheFirstRun(), RandomState.capture(device)

    def run(piece: Piece) -> _Run:
        statistics.start_run()
        made = _run_one(setting, piece, is_whole=piece is pieces[0], is_traced=pieces[0].samples <= FEW)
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
            return _run_in_sequence(reach, run, pieces)
        if not candidate.is_new:  # arrays that hooks have made since are not in its sight
            glance.renew()
        glance.take()
        stack.callback(glance.undo)
        record, runs = stack.enter_context(undone(reach, with_weights=not parts.sharded)), []
        counted = [(metric, Share.of(metric)) for metric in reach.metrics.values()]
        for piece in pieces:
            with setting.together():
                runs.append(run(piece))
                for metric, share in counted if piece is pieces[0] else ():
                    share.install(metric)
                changes = [] if piece is pieces[1] else [*record.results(), *glance.changes()]
                if changed := [each for each in changes if not (each.is_of_batch_norm or each.is_of_a_metric)]:
                    raise Inconclusive(f"it changes `{changed[0].place.name}`")
    if not statistics.counts_add_up():
        raise Objection("a BatchNorm's input rows do not match the batch's samples")
    return runs


def _run_in_sequence(reach: Reach, run: Callable[[Piece], _Run], pieces: list[Piece]) -> list[_Run]:
    runs, left = list[_Run](), []
    for group in (pieces[:1], pieces[1:]):
        record = reach.record_step(None)
        try:
            with reach.of_batch(reach.position or 0):
                runs += map(run, group)
            left.append(in_sequence.state_left(record))
        finally:
            lost = record.undo()
        if lost:
            raise Objection(f"it changes `{lost[0]}`")
    in_sequence.compare(left[0], left[1], rules.tolerance_for(reach.parameters.values()))
    return runs


def _run_one(setting: Setting, piece: Piece, *, is_whole: bool, is_traced: bool) -> _Run:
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
        if noise.has_combined_ranks and not parts.sharded:
            raise calm.CombinesRanksError
        if outcome.loss is None:
            return _Run(outcome, noise, trace, 0, None)
        trace.end_with([outcome.loss])
        nodes, sketch = list(graph.nodes_of([outcome.loss])), None
        trace.has_gradient_hooks |= any(map(autograd_internals.runs_a_modules_hook, nodes))
        if setting.with_gradients:
            with noise.kept(), calm.precise(parts.call.device), _failing_on_a_part(parts):
                outcome.loss.backward()
            sketch = graph.sketch((each.grad for each in trained), parts.call.device)
    return _Run(outcome._replace(loss=outcome.loss.detach()), noise, trace, len(nodes), sketch)


@contextmanager
def _failing_on_a_part(parts: Parts, kind: type[Inconclusive] = Inconclusive) -> Iterator[None]:
    """A real fault comes again on the whole batch. But a sharded pass that one rank has left cannot go on."""
    try:
        yield
    except Exception as error:
        if memory.ran_out(error) or parts.needs_every_rank:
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


# Judging


def _check_flow(runs: list[_Run], rows: list[int], of_the_loss: list[Rule]) -> set[Mask]:
    """Returns the untried masks. With the user's `loss_weight`, a loss may divide each sample's term by that total."""
    traces = [run.trace for run in runs]
    if traces[0].has_changed_a_gradient:
        raise Objection("a hook changes a gradient, and would see that of a part")
    flow = Flow(traces, rows)
    if flow.mixing and of_the_loss != [(MEAN, WEIGHT)]:
        raise Objection(f"it {flow.mixing}")
    quotients = runs[0].outcome.head.shape.count("Div") - 1  # one is Lightning's, for accumulation
    takes_constants = SUM not in of_the_loss and quotients <= 0
    if flow.has_a_silent_term(trusts_means=(MEAN, SAMPLES) in of_the_loss, trusts_penalties=takes_constants):
        raise Inconclusive("one of its sums is zero for the samples that were tried, which shows nothing")
    if detour := flow.detour():
        raise Inconclusive(f"it {detour}")
    if Mask.OUT_OF_SIGHT in (masks := flow.untried_masks()):
        raise Inconclusive("one of its masks counts alike for all samples that were tried, which shows nothing")
    return masks


def _rules_for(outcomes: list[Outcome], tolerance: float) -> tuple[dict[Path, list[Rule]], dict[Path, list[float]]]:
    whole, *rest = (outcome.values for outcome in outcomes)
    flat = [trees.leaves(each) for each in (whole, *rest)]
    divisors: dict[Path, list[float]] = {}
    for path in sorted(filter(_may_divide, flat[0]), key=lambda path: (path != SAMPLES, path != WEIGHT)):
        if all(rules.is_a_number(each.get(path)) for each in flat):
            total, *counts = (float(each[path]) for each in flat)
            divisors |= {path: counts} if total > 0 and math.isclose(total, sum(counts), rel_tol=1e-5) else {}
    found = {}
    for path, fits in rules.fitting(whole, rest, divisors, tolerance).items():
        found[path] = [rule for rule in fits if _is_believed(rule, path, whole)]
    if LOSS in found:
        found[LOSS] = _for_the_loss(found[LOSS], outcomes[0].head)
        for path in found:
            if path[0] not in ("divisors", "fixed") and _is_a_multiple_of_the_loss(path, flat):
                found[path] = found[LOSS]
    for path in sorted(found, key=lambda path: path != LOSS):
        if not found[path] and path[0] not in ("shapes", "weight"):
            raise Objection(complaint_about(path))
    return found, divisors


def _sums_among(found: dict[Path, list[Rule]], runs: list[_Run], known: list[Path]) -> list[Path]:
    """Drops the rule where it is not shown. An F1 score is the sum of two parts' too, if one has no positives."""
    whole, *rest = (trees.leaves(run.outcome.values, found) for run in runs)
    sums = []
    for path, fits in found.items():
        if SUM not in fits or fits is found.get(LOSS) or _may_divide(path) or path[0] == "shapes" or "adds" in path:
            continue
        if path in known or runs[0].trace.is_a_plain_sum(whole[path]) or rules.all_add([each[path] for each in rest]):
            sums.append(path)
        elif SAME not in fits:  # zeros throughout are compared in each step
            fits.remove(SUM)
            if not fits:
                raise Inconclusive(complaint_about(path))
    return sums


def complaint_about(path: Path) -> str:
    if path[0] in ("loss", "divisors", "fixed"):
        return NO_MEAN
    if len(path) == 1 and path[0] in ("calls", "appended"):
        return "what it logs or appends to depends on the samples"
    what = {"calls": "{}", "appended": "what it appends to `{}`", "output": "what it returns"}.get(
        path[0], "what `collate_fn` makes"
    )
    return f"{what.format(*path[1:2], '')} cannot be computed from separate parts of the batch"


def _may_divide(path: Path) -> bool:
    return path[0] in ("samples", "weight", "size", "divisors") or path[-1] == "batch_size"


def _is_believed(rule: Rule, path: Path, values: dict[str, Any]) -> bool:
    """A median is the larger of two parts' medians too often. So an extreme needs a second witness."""
    if path[0] == "fixed":
        return rule == SAME
    if path[0] == "calls" and path[2:3] == ("adds",):
        return rule == SUM
    if path[0] == "shapes" or _may_divide(path):
        return rule in (SAME, SUM) or (rule == MAX and path[0] != "divisors")
    if rule in (MAX, MIN):
        told = values["calls"][path[1]].get("options", {}).get("reduce_fx") if path[0] == "calls" else None
        return bool(getattr(told, "__name__", told) == rule[0])
    return True


def _for_the_loss(fits: list[Rule], head: graph.Head) -> list[Rule]:
    """A divisor that the user or a cross-entropy states holds also where it stops going with the samples."""
    for stated in (WEIGHT, ("divisors", len(head.divisors) - 1) if head.counts_targets else None):
        if (MEAN, stated) in fits:
            return [(MEAN, stated)]
    if head.is_opaque and SUM not in fits:
        raise Objection("the loss comes from a function whose divisor cannot be read, and no `loss_weight` names it")
    return [rule for rule in fits if rule[0] == MEAN or rule == SUM]


def _is_a_multiple_of_the_loss(path: Path, runs: list[dict[Path, Any]]) -> bool:
    """Such as the loss in bits."""
    if not all(rules.is_a_number(each.get(path)) for each in runs):
        return False
    values, losses = ([float(each[at]) for each in runs] for at in (path, LOSS))
    factor = values[0] / losses[0] if losses[0] else 1
    is_in_proportion = (
        math.isclose(value, factor * loss, rel_tol=1e-6) for value, loss in zip(values, losses, strict=True)
    )
    return factor != 0 and all(is_in_proportion)


def _must_be_read(run: _Run, found: dict[Path, list[Rule]]) -> bool:
    """A whole number may be the same in all parts by chance, and divisors may part ways."""
    outcome, leaves = run.outcome, trees.leaves(run.outcome.values, found)
    with_rivals = [leaf for path, leaf in leaves.items() if path[0] != "divisors" and len(found[path]) > 1]
    if run.trace.has_a_cross_entropy_behind(with_rivals):
        return True
    for path, leaf in leaves.items():
        if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
            if path[0] == "divisors" and not (outcome.head.counts_targets and len(found[LOSS]) == 1):
                return True
            if SAME in found[path] and bool((leaf.double() % 1 == 0).all()):
                return True
    return False
