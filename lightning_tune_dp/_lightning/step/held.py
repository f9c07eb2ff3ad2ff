"""A piece's calls of `self.log` and of metric objects are held back. They are made once, with joined arguments."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.aggregation import BaseAggregator

from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.effects.walk import Node
from lightning_tune_dp._lightning.step.rehearsal import trace, tracing, trees
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import Objection
from lightning_tune_dp._ranks.internals import torchmetrics_internals as internals
from lightning_tune_dp._ranks.internals.autograd_internals import layers_in, version_of
from lightning_tune_dp._upstream import Seam, replaced

Calls = dict[str, dict[str, Any]]
"""Each under a name that a message can use. It has its method, and its arguments or what it adds to a metric."""
_LARGE_ROW = 1024
"""Smaller arguments travel, since a metric may look at all of them, as to tell logits from probabilities."""


class Held:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._twins: dict[str, Any] = {}
        self._calls: Calls = {}
        self._results: dict[int, tuple[Any, int, tuple[Any, ...]]] = {}
        """What a metric's `forward` has returned for the piece. Logged as it is, it stands for the batch's value."""
        self._is_inside = False

    def _metrics(self) -> dict[str, Any]:
        return {address.name: metric for address, metric in self._reach.metrics.items()} | self._reach.collections

    @contextmanager
    def holding(self, divisors: list[Any], *, passes_on: bool = False) -> Iterator[Calls]:
        """If it `passes_on`, the metrics count too, which shows a step that reads their state."""
        self._calls = {}
        with ExitStack() as stack:
            stack.callback(self._results.clear)
            stack.enter_context(Seam(self._reach.roots["model"], "log").wrapped(self._log))
            wrapped: set[str] = set()

            def wrap_metrics(reached: Sequence[Node] = ()) -> None:
                for node in (each for each in reached if isinstance(each.obj, Metric)):
                    if all(node.obj is not each for each in self._metrics().values()):  # a stand-in has handed it out
                        raise Objection(f"it uses `{node.name}`, which a step has made")
                for name, metric in self._metrics().items():
                    for method in ("forward", "update", "compute", "reset") if name not in wrapped else ():
                        wrapper = partial(self._use_metric, name, method, divisors, passes_on)
                        stack.enter_context(Seam(metric, method).wrapped(wrapper))
                    wrapped.add(name)

            wrap_metrics()
            self._reach.followers.append(wrap_metrics)
            stack.callback(self._reach.followers.remove, wrap_metrics)
            yield self._calls

    def _note(self, name: str, call: dict[str, Any]) -> str:
        while name in self._calls:
            name += "'"
        self._calls[name] = call
        return name

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _log(self, _: Any, name: str, value: Any, *args: Any, **options: Any) -> None:
        call = {"method": "log", "name": name, "args": args, "options": options}
        if (result := self._results.get(id(value))) is not None and version_of(value) == result[1]:
            call["result"] = result[2]
        else:
            call["value"] = value.detach().clone() if isinstance(value, torch.Tensor) else value
        self._note(f"the logged `{name}`", call)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _use_metric(
        self, name: str, method: str, divisors: list[Any], passes_on: bool, real: Any, *args: Any, **options: Any
    ) -> Any:
        if self._is_inside:
            return real(*args, **options)
        if method in ("compute", "reset"):
            raise Objection(f"it calls `{name}.{method}`")
        call: dict[str, Any] = {"method": method, "name": name}
        is_large = any(each.ndim and each[:1].numel() > _LARGE_ROW for each in trees.tensors((args, options)).values())
        earlier, by_state = len(divisors), is_large and _only_adds_up(self._metrics()[name])
        with replaced(self, "_is_inside", True), tracing.into(None):
            result = getattr(self._twin(name), method)(*args, **options) if by_state or method == "forward" else None
            if by_state:
                twin, defaults = self._twins[name], internals.defaults(self._twins[name])
                call["adds"] = {
                    key: (each - defaults[key].to(each)).detach() for key, each in twin.metric_state.items()
                }
            else:
                given = {"args": args, "options": options}
                call |= trees.with_leaves(
                    given, {at: each.detach().clone() for at, each in trees.tensors(given).items()}
                )
            result = real(*args, **options) if passes_on else result
        del divisors[earlier:]
        if tracing.is_on() and _may_take_logits(self._metrics()[name], (*args, *options.values())):
            tracing.note(trace.A_GUESS_AT_LOGITS, args, list(trees.tensors(result).values()))
        key = self._note(f"what `{name}` is given", call)
        self._results |= {
            id(each): (each, version_of(each), (key, *path)) for path, each in trees.tensors(result).items()
        }
        return result

    def _twin(self, name: str) -> Any:
        """An empty copy."""
        if name not in self._twins:
            held = trees.tensors([vars(part) for part in layers_in(self._metrics()[name])]).values()
            without_graphs = {id(each): each.detach().clone() for each in held if not each.is_leaf}  # or torch refuses
            self._twins[name] = copy.deepcopy(self._metrics()[name], without_graphs)
            for part in self._twins[name].modules():
                part.dist_sync_on_step, part.distributed_available_fn = False, bool  # a wrapper computes its inner ones
        self._twins[name].reset()
        return self._twins[name]

    def make(self, calls: Calls) -> None:
        results: dict[tuple[Any, ...], Any] = {}
        for key, call in calls.items():
            if call["method"] == "log":
                value = results[call["result"]] if "result" in call else call["value"]
                self._reach.roots["model"].log(call["name"], value, *call["args"], **call["options"])  # type: ignore[attr-defined]
                continue
            metric = self._metrics()[call["name"]]
            if "adds" in call:
                with replaced(metric, "update", partial(_add, metric, call["adds"])):
                    result = getattr(metric, call["method"])()
            else:
                result = getattr(metric, call["method"])(*call["args"], **call["options"])
            results |= {(key, *path): each for path, each in trees.tensors(result).items()}


def _only_adds_up(metric: Any) -> bool:
    """Then its state travels in the place of its arguments, which may be all the logits of a language model."""
    if not isinstance(metric, Metric) or isinstance(metric, BaseAggregator) or any(True for _ in metric.children()):
        return False
    are_tensors = all(isinstance(each, torch.Tensor) for each in metric.metric_state.values())
    return (
        are_tensors and set(internals.reductions(metric).values()) == {"sum"} and type(metric).forward is Metric.forward
    )


def _may_take_logits(metric: Any, given: tuple[Any, ...]) -> bool:
    """A binary or multilabel metric takes scores for logits if any in the call lies outside 0 to 1."""
    has_scores = any(isinstance(each, torch.Tensor) and each.is_floating_point() for each in given)
    return has_scores and any(type(each).__name__.startswith(("Binary", "Multilabel")) for each in layers_in(metric))


def _add(metric: Metric, states: dict[str, torch.Tensor]) -> None:
    internals.set_states(
        metric, {name: getattr(metric, name) + each for name, each in states.items()}, metric.update_count + 1
    )
