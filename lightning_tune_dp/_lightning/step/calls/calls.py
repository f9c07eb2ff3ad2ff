"""Divides the outermost calls that pass a rehearsal. A call that fails runs as written, and its layers are tried."""

import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import islice, takewhile
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from lightning_tune_dp._lightning.effects.branches import Branches
from lightning_tune_dp._lightning.effects.kinds import Kind, kind_of
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.effects.walk import elements_in
from lightning_tune_dp._lightning.step import batch_norm
from lightning_tune_dp._lightning.step.calls import crossings, cuts, in_pieces, results
from lightning_tune_dp._lightning.step.calls.crossings import Crossing
from lightning_tune_dp._lightning.step.calls.cuts import Cut, LayerCall
from lightning_tune_dp._lightning.step.calls.own_part import OwnPart
from lightning_tune_dp._lightning.step.gradients import has_a_hook
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.rehearsal import rules, trees
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import Inconclusive, Objection
from lightning_tune_dp._lightning.step.running_statistics import RunningStatistics
from lightning_tune_dp._lightning.step.team import Abandoned, Team
from lightning_tune_dp._ranks.failures import memory
from lightning_tune_dp._ranks.internals import autograd_internals, torch_internals
from lightning_tune_dp._ranks.internals.autograd_internals import layers_in, parameters_in
from lightning_tune_dp._ranks.transport.digests import digest
from lightning_tune_dp._upstream import Seam, replaced

_MOST_SETTINGS = 128
_MOST_VARIANTS = 12
"""Of one layer's call in an epoch. Beyond that, rehearsing each would cost more than dividing gains."""


@dataclass
class _Verdict:
    number: int
    """Of the step in which it was reached."""
    cut: Cut | None


class Calls:
    """For the steps of one epoch, or of one evaluation loader."""

    def __init__(self, parts: Parts, reach: Reach, team: Team) -> None:
        self.team, self.cause = team, ""
        self._sharers = team
        self.divided_now: dict[str, nn.Module] = {}
        self.is_due = self.has_dropout = self.has_had_too_few_rows = False
        self._parts, self._reach, self._model = parts, reach, parts.trainer.lightning_module
        self._refused = parts.plans[reach.stage].refused_calls
        self._verdicts: dict[tuple[Any, ...], _Verdict] = {}
        self._branches: defaultdict[tuple[Any, ...], Branches] = defaultdict(Branches)
        self._variants: Counter[str] = Counter()
        self._seen_with_many: dict[tuple[Any, ...], cuts.Axes] = {}
        self._rewritten: set[str] = set()
        self._is_inside = self._are_apart = False
        self._first: int | None = None

    @contextmanager
    def divided(self, samples: int, piece_size: int | None, number: int) -> Iterator[None]:
        """For a step with its backward pass, in which a checkpoint may call layers again."""
        self._samples, self._piece_size, self._number = samples, piece_size, number
        self._first = self._first or number
        is_alone = self._parts.ranks_differ or self._parts.sameness.is_in_doubt(self._reach.stage)
        self._sharers = Team(self._parts.call, alone=True) if is_alone else self.team
        self.is_due = number == self._first or number.bit_count() == 1
        self.divided_now, self._are_apart, self.has_had_too_few_rows = {}, False, False
        with ExitStack() as stack:
            stack.enter_context(batch_norm.taking(batch_norm.layers_among(layers_in(self._model)), None))
            if not self._parts.sharded and (self._sharers.size > 1 or (piece_size or samples) < samples):
                stack.enter_context(torch.compiler.set_stance("force_eager"))  # each seam would break a graph
                stack.enter_context(Seam(self._model, "log").wrapped(self._log))
                for name, layer in self._worth_dividing("model", self._model, set()):
                    stack.enter_context(Seam(layer, "forward").wrapped(partial(self._call, name, layer)))
            yield

    def _worth_dividing(self, name: str, layer: nn.Module, seen: set[int]) -> list[tuple[str, nn.Module]]:
        """Those that multiply by a matrix, or hold one that does. Other work costs less than gathering its result."""
        if id(layer) in seen or isinstance(layer, Metric | torch.jit.ScriptModule):
            return []
        seen.add(id(layer))
        children = autograd_internals.children_of(layer).items()
        found = [each for key, child in children for each in self._worth_dividing(f"{name}.{key}", child, seen)]
        is_a_table = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        has_a_matrix = not is_a_table and any(
            is_lazy(each) or each.ndim > 1 for each in layer.parameters(recurse=False)
        )
        sees_a_piece = self._piece_size is not None and torch_internals.is_batch_norm(layer)
        return [*found, (name, layer)] if found or has_a_matrix or sees_a_piece else []

    def share_of_the_weights(self) -> float:
        divided = {each for layer in self.divided_now.values() for each in parameters_in(layer)}
        return sum(map(elements_in, divided)) / max(1, sum(map(elements_in, parameters_in(self._model))))

    def _log(self, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._is_inside:
            raise Objection("logs a value")
        log(*args, **kwargs)

    def _call(self, name: str, layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_inside or self._are_apart:
            return forward(*args, **kwargs)
        if autograd_internals.is_in_a_transform():
            self.cause = self.cause or f"`{name}` runs within a transform such as `vmap` or `jvp`"
            return forward(*args, **kwargs)
        leaves = trees.leaves((args, kwargs))
        tensors = {path: each for path, each in leaves.items() if isinstance(each, torch.Tensor)}
        parameters = autograd_internals.trained_slots(layer) if torch.is_grad_enabled() else {}
        if not tensors or any(map(is_lazy, _weights_of(layer))):
            return forward(*args, **kwargs)
        tried = self._parts.plans[self._reach.stage].tried_paddings
        call = LayerCall(
            name, layer, partial(self._inside, forward), (args, kwargs), tensors, parameters, self._samples, tried
        )
        key = (
            name,
            id(layer),
            _settings_of(layer),
            len(parameters),
            *((path, _kind_of(each)) for path, each in leaves.items()),
            *(tuple(results.order_of(each)) for each in tensors.values()),
        )
        place = name, _lines_of_the_callers(), len(parameters), [each.requires_grad for each in tensors.values()]
        if (cut := self._cut_for(call, key, place)) is not None and (result := self._divide(call, cut, key, place)):
            self.divided_now[name] = layer
            return result[0]
        return forward(*args, **kwargs)

    def _inside(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with replaced(self, "_is_inside", True):
            return forward(*args, **kwargs)

    def _meet(self, place: object, own: Any) -> list[Any] | None:
        """Once a rank has made a call that another has not, their later calls cannot be matched either."""
        everyone = None if self._are_apart else self._sharers.meet_at(place, own)
        self._are_apart = everyone is None
        return everyone

    def _cut_for(self, call: LayerCall, key: tuple[Any, ...], place: object) -> Cut | None:
        verdict = self._verdicts.get(key)
        if verdict and (verdict.number == self._number or not self.is_due):
            return verdict.cut
        self._variants[call.name] += verdict is None
        if verdict is None and self._variants[call.name] > _MOST_VARIANTS:
            return None
        if cause := self._refused.get(in_any_process := repr((key[0], *key[2:]))):
            self.cause, self._verdicts[key] = self.cause or cause, _Verdict(self._number, None)
            return None
        cut, objection = None, None
        share = self._piece_size / self._samples if self._piece_size else 1 / self._sharers.size
        try:
            cut = cuts.rehearse(self._parts, self._reach, call, self._piece_size, share, self._seen_with_many.get(key))
        except Objection as raised:
            objection = raised.without_frames()
        real = [each for each in call.tensors.values() if trees.is_dense(each) and not each.is_complex()]
        sums = [float(each.detach().double().abs().nansum()) for each in real]
        if (
            everyone := self._meet((place, "a rehearsal"), (objection, cut and (cut.inputs, cut.outputs), sums))
        ) is None:
            return None
        objections = [theirs for theirs, *_ in everyone if theirs is not None]
        if not (objections or all(rules.are_close(list(each[1:]), list(everyone[0][1:]), 1e-4) for each in everyone)):
            objections = [Objection("gets different inputs on each rank")]
        if objections:
            self.cause = self.cause or f"`{call.name}` {objections[0]}"
        self._seen_with_many |= {key: cut.inputs} if cut and not objections else {}
        if any(not isinstance(each, Inconclusive) for each in objections):
            self._refused[in_any_process] = f"`{call.name}` {objections[0]}"
        verdict = self._verdicts[key] = _Verdict(self._number, None if objections else cut)
        return verdict.cut

    def _divide(self, call: LayerCall, cut: Cut, key: tuple[Any, ...], place: object) -> tuple[Any] | None:
        """None if the call has to run as written after all. It has then left no trace."""
        rows, team = call.rows(cut.inputs) or 1, self._sharers
        if cut.has_dropout and team.size > 1 and self._parts.plans[self._reach.stage].draws_as_one_device:
            return None
        if any(has_a_hook(each) for slot, each in call.parameters.items() if slot in cut.without_gradients):
            return None  # it would be called with None
        size = self._piece_size and max(1, self._piece_size * max(rows, self._samples) // self._samples)
        spans = self._parts.dealer(team.size).pieces(rows, size)
        if sum(map(len, spans)) == 1 or not (size or all(spans)):
            self.has_had_too_few_rows = True
            return None
        if not all(spans):  # the pieces must not depend on the number of ranks
            team, spans = Team(self._parts.call, alone=True), [[span for theirs in spans for span in theirs]]
        layers = batch_norm.layers_among(layers_in(call.layer))
        go_back, merging = batch_norm.bookmark(layers), RunningStatistics(layers) if layers and size else None
        crossing, own, report = Crossing(team, place), None, None
        branches, is_rehearsed = self._branches[key], self._verdicts[key].number == self._number
        moment = partial(in_pieces.Moment, self._parts, call, cut, self._rewritten, self.is_due or is_rehearsed)
        cut.glance.take()
        try:
            with (
                batch_norm.taking(layers, None if size else batch_norm.of_all_ranks(team)),
                branches.followed(cut.glance.copy_the_rest, is_rehearsed=is_rehearsed) as news,
            ):
                own = OwnPart(self._parts, call, cut, crossing, spans[team.rank], moment)
            if is_rehearsed:
                branches.accept(news)
            if not (cut.glance.changes() or own.has_drawn) and (is_rehearsed or not news):
                report = crossings.forms_of(own.outputs), own.numbers, [each.requires_grad for each in own.outputs]
        except Abandoned:
            self._are_apart = True
        except Objection:
            pass
        except Exception as error:
            if memory.ran_out(error) or memory.is_of_nccl(error) or autograd_internals.ends_a_checkpoint(error):
                raise
        everyone = self._meet(place, report)
        if own is None or everyone is None or not _can_be_gathered(everyone, cut):
            go_back(), cut.glance.undo()
            if everyone is not None:
                self._verdicts[key] = _Verdict(self._number, None)
            return None
        if merging is not None and team.size > 1:
            merging.merge(team)
        self.has_dropout |= cut.has_dropout
        return (own.gathered(everyone if team is self._sharers else [report]),)


def _can_be_gathered(everyone: list[Any], cut: Cut) -> bool:
    if None in everyone or any(numbers != everyone[0][1] or len(numbers) > 1 for _, numbers, _ in everyone):
        return False
    columns = zip(*(forms for forms, *_ in everyone), strict=True)
    return all(
        rules.can_join((rules.ROWS, axis), forms) for axis, forms in zip(cut.outputs.values(), columns, strict=True)
    )


def was_raised_in_a_call(error: Exception) -> bool:
    codes = Calls._inside.__code__, in_pieces.Again.backward.__code__, cuts.rehearse.__code__
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _weights_of(layer: nn.Module) -> list[torch.Tensor]:
    return [*parameters_in(layer), *(each for part in layers_in(layer) for each in part.buffers(recurse=False))]


def _kind_of(leaf: Any) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.ndim, leaf.requires_grad and torch.is_grad_enabled()
    if isinstance(leaf, Enum):
        return leaf.name
    if isinstance(leaf, int | float):  # 0 and 1 turn terms off, and a small whole number may choose a branch
        return leaf if leaf in range(-1, 9) else "a number"
    return leaf if isinstance(leaf, str | None) else type(leaf).__qualname__


def _settings_of(layer: nn.Module) -> bytes:
    """A step may switch a flag or add a hook between two calls, and what was shown of one then says nothing."""
    values = [value for each in layers_in(layer) for value in vars(each).values()]
    for holder in {id(each): each for each in values if kind_of(type(each)) in (Kind.MAPPING, Kind.OBJECT)}.values():
        inner = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})  # such as a config
        values += [len(inner), *islice(inner.values(), _MOST_SETTINGS)] if inner else ()
    plain = (each for each in values if kind_of(type(each)) in (Kind.CONSTANT, Kind.ARRAY))
    return digest(list(map(_kind_of, plain)))


def _lines_of_the_callers() -> int:
    """Up to Lightning's loop, above which rank 0 is in other code than the rest."""
    frames = takewhile(lambda each: ".loops." not in each[0].f_globals.get("__name__", ""), traceback.walk_stack(None))
    return hash(
        tuple(line for frame, line in frames if not frame.f_globals.get("__name__", "").startswith("lightning"))
    )
