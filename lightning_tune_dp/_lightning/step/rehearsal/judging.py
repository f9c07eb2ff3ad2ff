"""What the three runs of a step's rehearsal show: a rule for each value, or an objection."""

import math
from typing import Any, NamedTuple

import torch

from lightning_tune_dp._lightning.step.candidate import LOSS, SAMPLES, WEIGHT, Candidate, Outcome
from lightning_tune_dp._lightning.step.plan import Findings
from lightning_tune_dp._lightning.step.rehearsal import calm, counts, detours, graph, rules, trees
from lightning_tune_dp._lightning.step.rehearsal.counts import Mask
from lightning_tune_dp._lightning.step.rehearsal.flow import Flow
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import (
    Inconclusive,
    Objection,
)
from lightning_tune_dp._lightning.step.rehearsal.rules import FIRST, MAX, MEAN, MIN, ROWS, SAME, SUM, Rule
from lightning_tune_dp._lightning.step.rehearsal.trace import Trace
from lightning_tune_dp._lightning.step.rehearsal.trees import Path

NO_MEAN = "the loss is not a mean over samples"
_TOO_COARSE = (
    "a loss of 16 bits is too coarse to show that it is a mean over samples (compute it from `.float()` values)"
)


class Passed(NamedTuple):
    shape: str
    findings: Findings
    has_dropout: bool
    has_untried_hooks: bool
    sums: list[Path]


class Run(NamedTuple):
    outcome: Outcome
    noise: calm.Calm
    trace: Trace
    nodes: int
    gradients: torch.Tensor | None


def judge(runs: list[Run], candidate: Candidate, known_sums: list[Path]) -> Passed:
    """Raises an `Objection` unless the first run's result follows from the others'."""
    (whole, *rest), samples = runs, [run.outcome.values["samples"] for run in runs]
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
    flow = Flow([run.trace for run in runs], samples)
    found, divisors = _rules_for([run.outcome for run in runs], flow, tolerance)
    _check_rows(found, rest[-1])
    sums = _sums_among(found, runs, known_sums)
    factors = [1.0] * len(rest)
    if candidate.is_training and (rule := found[LOSS][0]) != SUM:
        factors = [each / sum(divisors[rule[1]]) for each in divisors[rule[1]]]
    if whole.gradients is not None:
        weighted: list[Any] = [run.gradients * factor for run, factor in zip(rest, factors, strict=True)]  # type: ignore[operator]
        if not graph.adds_up(whole.gradients, weighted, tolerance):
            raise Objection("the gradients are not a mean over samples")
    if candidate.runs_in_sequence and flow.counts_batches():
        raise Objection("it changes its state, perhaps by whether or how far a value of the whole batch passes a limit")
    masks = _check_flow(flow, whole.outcome, found)
    divisor = sum(divisors.get(found[LOSS][0][1], [1])) if candidate.is_training else 1
    findings: Findings = {
        "rules": found,
        "divisor_for_a_sample": divisor / samples[0],
        "floor": counts.floor(flow),
        "must_read": bool(masks) or _must_be_read(whole, found),
        "graph_has_one_size": len({run.nodes for run in runs}) == 1,
    }
    has_untried_hooks = whole.trace.has_gradient_hooks and whole.gradients is None
    return Passed(whole.outcome.head.shape, findings, whole.noise.dropped > 0, has_untried_hooks, sums)


def _check_flow(flow: Flow, whole: Outcome, found: dict[Path, list[Rule]]) -> set[Mask]:
    """Returns the untried masks. With the user's `loss_weight`, a loss may divide each sample's term by that total."""
    of_the_loss = found.get(LOSS, [])
    if flow.whole.has_changed_a_gradient:
        raise Objection("a hook changes a gradient, and would see that of a part")
    if flow.mixing and of_the_loss != [(MEAN, WEIGHT)]:
        raise Objection(f"it {flow.mixing}")
    results = trees.leaves({kind: whole.values[kind] for kind in ("calls", "appended", "output")})
    if flow.has_a_bend_behind(list(results.values())):
        raise Objection(complaint_about(next(path for path, each in results.items() if flow.has_a_bend_behind([each]))))
    for path, each in (results | {LOSS: whole.values.get("loss")}).items():
        if found.get(path) and not _shows_its_rule(flow, path, each, found[path][0]):
            raise Objection(complaint_about(path))
    quotients = whole.head.shape.count("Div") - 1  # one is Lightning's, for accumulation
    takes_constants = SUM not in of_the_loss and quotients <= 0
    if flow.has_a_silent_term(trusts_means=(MEAN, SAMPLES) in of_the_loss, trusts_penalties=takes_constants):
        raise Inconclusive("one of its sums is zero for the samples that were tried, which shows nothing")
    if detour := detours.first_in(flow, loss_is_a_mean=SUM not in of_the_loss):
        raise Inconclusive(f"it {detour}")
    if Mask.OUT_OF_SIGHT in (masks := counts.untried_masks(flow)):
        raise Inconclusive("one of its masks counts alike for all samples that were tried, which shows nothing")
    for path, each in results.items():
        if found.get(path) and counts.is_a_ratio_of_counts(flow, each):
            raise Objection(complaint_about(path))
    return masks


def _shows_its_rule(flow: Flow, path: Path, value: Any, rule: Rule) -> bool:
    """Whether the operations behind it leave no room for another, in other batches."""
    is_a_logged_number = path[0] == "calls" and path[2:] == ("value",) and rules.is_a_number(value)
    if is_a_logged_number and rule[0] != MEAN and detours.may_come_from_a_list(flow, value):
        return False
    if isinstance(value, torch.Tensor) and rule in (MAX, MIN):
        return not any(map(flow.may_lie_beyond_the_parts, flow.whole.places_of([value])))
    if isinstance(value, torch.Tensor) and flow.bends_a_count(value):
        return False
    if rule[0] != MEAN:
        return True
    has_the_losses_divisor = bool(flow.whole.ends) and rule[1][0] == "divisors"
    is_masked_otherwise = has_the_losses_divisor and counts.has_a_mask_of_its_own(flow, value)
    return not (is_masked_otherwise or detours.may_come_from_numpy(flow, value))


def _rules_for(
    outcomes: list[Outcome], flow: Flow, tolerance: float
) -> tuple[dict[Path, list[Rule]], dict[Path, list[float]]]:
    whole, *rest = (outcome.values for outcome in outcomes)
    flat = [trees.leaves(each) for each in (whole, *rest)]
    divisors: dict[Path, list[float]] = {}
    for path in sorted(filter(_may_divide, flat[0]), key=lambda path: (path != SAMPLES, path != WEIGHT)):
        if all(rules.is_a_number(each.get(path)) for each in flat):
            total, *shares = (float(each[path]) for each in flat)
            divisors |= {path: shares} if total > 0 and math.isclose(total, sum(shares), rel_tol=1e-5) else {}
    found = {}
    for path, fits in rules.fitting(whole, rest, divisors, tolerance).items():
        found[path] = [rule for rule in fits if _is_believed(rule, path, whole)]
    if LOSS in found:
        found[LOSS] = _for_the_loss(found[LOSS], outcomes[0].head)
        for path in found:
            is_a_multiple = path[0] not in ("divisors", "fixed") and _is_a_multiple_of_the_loss(path, flat)
            if is_a_multiple and (not found[path] or flow.shares_a_total_with_the_end(flat[0][path])):
                found[path] = found[LOSS]
    for path in sorted(found, key=lambda path: path != LOSS):
        if not found[path] and path[0] not in ("shapes", "weight"):
            is_coarse = path == LOSS and whole["loss"].element_size() < 4
            raise Objection(_TOO_COARSE if is_coarse else complaint_about(path))
    return found, divisors


def _check_rows(found: dict[Path, list[Rule]], last: Run) -> None:
    """Rows from the first part alone could be the samples' places in the batch, as from `torch.where(is_wrong)`."""
    for path, value in trees.leaves(last.outcome.values, found).items():
        kind, axis = (found.get(path) or [SAME])[0]
        if kind == ROWS and path[0] != "batch" and not (value.shape[axis] if axis else len(value)):
            raise Inconclusive(complaint_about(path))


def _sums_among(found: dict[Path, list[Rule]], runs: list[Run], known: list[Path]) -> list[Path]:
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
    if path[0] == "shapes" and str(path[1]).startswith("padding"):
        return "it pads its parts to other lengths than the whole batch"
    what = {"calls": "{}", "appended": "what it appends to `{}`", "output": "what it returns"}.get(
        path[0], "what `collate_fn` makes"
    )
    return f"{what.format(*path[1:2], '')} cannot be computed from separate parts of the batch"


def _may_divide(path: Path) -> bool:
    return path[0] in ("samples", "weight", "size", "divisors") or path[-1] == "batch_size"


def _is_believed(rule: Rule, path: Path, values: dict[str, Any]) -> bool:
    """A median is the larger of two parts' medians too often. So an extreme needs a second witness."""
    if rule == FIRST:  # of a list of samples, Lightning takes the first one's length for the batch's size
        return path == ("size",)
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


def _must_be_read(run: Run, found: dict[Path, list[Rule]]) -> bool:
    """A value may be the same in all parts by chance, as a count or a clamped one is, and divisors may part ways.

    Only a bare cross-entropy's divisor needs no look. It can be zero, and what is made from that loss is then NaN.
    """
    leaves, of_the_loss = trees.leaves(run.outcome.values, found), found.get(LOSS, [])
    values = {path: leaf for path, leaf in leaves.items() if path[0] != "divisors"}
    unlike_the_loss = [leaf for path, leaf in values.items() if len(found[path]) > 1 or found[path] != of_the_loss]
    if run.trace.has_a_cross_entropy_behind(unlike_the_loss):
        return True
    is_bare = run.outcome.head.can_do_without_targets and len(of_the_loss) == 1
    dividing = {divisor for fits in found.values() for kind, divisor in fits if kind == MEAN}
    return any(
        SAME in found[path] or (path in dividing if path in values else not is_bare)
        for path, leaf in leaves.items()
        if isinstance(leaf, torch.Tensor) and leaf.is_cuda
    )
