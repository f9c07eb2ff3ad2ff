"""torchmetrics objects. In the steps each rank counts its own part, and between the steps every rank holds the whole.

So `compute` needs no other rank. torchmetrics' own syncing is kept off: it would count the whole once for each rank,
and it crashes gloo if one rank's state is empty.
"""

import pickle
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, TypeVar

import cloudpickle
import torch
from torchmetrics import MeanMetric, Metric, MetricCollection
from torchmetrics.aggregation import BaseAggregator
from torchmetrics.wrappers import Running
from torchmetrics.wrappers.abstract import WrapperMetric

from lightning_tune_dp._lightning.effects import tripwires
from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.internals import torchmetrics_internals as internals
from lightning_tune_dp._ranks.process.ownership import is_installed
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._ranks.transport.digests import digest
from lightning_tune_dp._upstream import Seam

Key = TypeVar("Key", bound=Hashable)
_EXACT: dict[str, Callable[[Any, Any], Any]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
_COUNT, _READ = ("update", "forward"), ("", "metric_state", "update_count", "update_called")
"""What the user's code has called of a metric, if anything."""


@dataclass(frozen=True)
class Share:
    """What one rank's copy of a metric has counted."""

    states: dict[str, Any]
    updates: int
    ends: dict[int, dict[str, int]] = field(default_factory=dict)
    """The lengths of its list states after each batch, by the batch's position."""
    is_inexact: bool = False
    """It was read in an evaluation step, also by its own `update`, or given the loss of a slice."""
    group: tuple[str, ...] = ()
    """The members of a collection that share its state. Each rank forms them from its own first batch."""

    @classmethod
    def of(cls, metric: Metric) -> "Share":
        states = metric.metric_state.items()
        return cls(
            {name: list(s) if isinstance(s, list) else s.detach().clone() for name, s in states}, _updates_of(metric)
        )

    def install(self, metric: Metric) -> None:
        states = {name: list(s) if isinstance(s, list) else s.clone() for name, s in self.states.items()}
        internals.set_states(metric, states, self.updates)


class MetricObjects:
    def __init__(self, call: Call) -> None:
        self.share = 1.0
        """This rank's share of the samples of the current training step."""
        self._call = call
        self._numbers: dict[int, Any] = {}
        """The last single number that each sum, extreme or list of numbers was given in this run of training steps."""
        self._given_the_loss: set[int] = set()
        self._adopted: dict[int, ExitStack] = {}
        self._metrics: dict[Any, Metric] = {}
        self._everything: dict[int, Metric] = {}
        self._collections: Mapping[str, MetricCollection] = {}
        self._found: Mapping[Any, Metric] = {}
        self._had_counted: set[Any] = set()
        self._ends: dict[Any, dict[int, dict[str, int]]] = {}
        self._stage: str | None = None
        self._read_in_a_step: set[int] = set()
        self._before_stand_in: dict[int, Share] = {}
        self._is_additive: dict[int, bool | None] = {}
        self._wires, self._has_ended_a_batch = ExitStack(), False

    def adopt(self, metrics: Mapping[Any, Metric]) -> None:
        """A metric's `compute` is an attribute that torchmetrics leaves out of pickles, so none of this is stored."""
        for metric in metrics.values():
            if id(metric) not in self._adopted and metric.process_group is None:
                if (leftover := self._call.leftovers.pop(id(metric), None)) is not None:
                    leftover.close()
                self._everything[id(metric)] = metric
                changes = self._adopted[id(metric)] = ExitStack()
                changes.enter_context(Seam(metric, "compute").wrapped(partial(self._compute, metric)))
                if isinstance(metric, BaseAggregator):
                    changes.enter_context(Seam(metric, "update").wrapped(partial(self._aggregate, metric)))
                if _may_read_its_state(metric):
                    changes.enter_context(Seam(metric, "update").wrapped(partial(self._try_out, metric)))

    def _try_out(self, metric: Metric, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Anyone's `update` may read the state that it writes, as a decaying mean does, whatever its reduction says."""
        if self._stage == "evaluation":
            if self._is_additive.get(id(metric)) is None:
                self._is_additive[id(metric)] = _is_additive(metric, (args, kwargs))
            if self._is_additive[id(metric)] is False:
                self._read_in_a_step.add(id(metric))
        update(*args, **kwargs)

    def _aggregate(self, metric: Metric, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """One device gives a `MeanMetric` one number for a batch, so a slice's number weighs the slice's share."""
        given = [*args, *kwargs.values()]
        if self._stage == "training" and len(given) == 1 and getattr(given[0], "ndim", 0) == 0:
            if isinstance(metric, MeanMetric):
                kwargs["weight"] = self.share or 1.0
            else:
                self._numbers[id(metric)] = given[0].detach() if isinstance(given[0], torch.Tensor) else given[0]
        update(*args, **kwargs)

    def look_for(self, loss: torch.Tensor) -> None:
        """After a training step. The sum or the maximum of the slices' losses is not that of the batches' losses."""
        self._given_the_loss |= {key for key, number in self._numbers.items() if float(number) == float(loss) != 0}

    def release(self) -> None:
        """Under `run_on_ranks` the group outlives the Trainer's call, so a metric stays ours until its next update."""
        self._stage = None
        self._wires.close()
        for key, changes in self._adopted.items():
            if self._call.builds_its_own_model:
                metric = self._everything[key]
                changes.enter_context(Seam(metric, "update").wrapped(partial(self._hand_back, metric)))
                self._call.leftovers[key] = changes
            else:
                changes.close()

    def _hand_back(self, metric: Metric, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._call.leftovers.pop(id(metric)).close()
        self._keep_own_share(metric)
        update(*args, **kwargs)

    # A run of steps

    def divide(
        self, metrics: Mapping[Any, Metric], groups: Mapping[str, MetricCollection], *, in_training: bool
    ) -> None:
        """Both may grow as the steps run."""
        self._found, self._collections, self._stage = metrics, groups, "training" if in_training else "evaluation"
        self._metrics, self._ends, self._had_counted = {}, {}, set()
        self._has_ended_a_batch = False
        self._read_in_a_step.clear()
        self._numbers.clear()
        self._given_the_loss.clear()
        self.take_in_new()

    def take_in_new(self, _: object = None) -> None:
        self.adopt(new := {key: metric for key, metric in self._found.items() if key not in self._metrics})
        for key, metric in new.items():
            if id(metric) in self._adopted:
                self._metrics[key] = metric
                self._had_counted |= {key} if _updates_of(metric) else set()
                self._keep_own_share(metric)
                self._ends |= {key: {-1: lengths}} if (lengths := _lengths(metric)) else {}
                if self._stage == "evaluation":
                    names = dict.fromkeys(internals.counted_in(metric), partial(self._note_use, metric))
                    self._wires.enter_context(tripwires.laid(vars(metric), names))

    def _note_use(self, metric: Metric) -> None:
        """Such as `self.confusion.confmat` in a step, which has only this rank's batches."""
        frame: Any = sys._getframe(2)
        called = ""
        while frame and is_installed(frame.f_code.co_filename) and called not in _COUNT:
            called, frame = frame.f_code.co_name, frame.f_back
        is_first = self._call.rank == 0 and not self._has_ended_a_batch  # then a reset drops all that one device has
        is_a_read = called in _READ or (called == "reset" and not is_first)
        if frame and is_a_read and not isinstance(frame.f_locals.get("self"), Metric):
            self._read_in_a_step.add(id(metric))

    def _keep_own_share(self, metric: Metric) -> None:
        """What all ranks hold must count once, so it stays on rank 0."""
        if self._call.rank:
            defaults = internals.defaults(metric).items()
            Share({name: s if isinstance(s, list) else s.to(metric.device) for name, s in defaults}, 0).install(metric)

    def end_batch(self, position: int) -> None:
        self._has_ended_a_batch = True
        for key, ends in self._ends.items():
            ends[position] = _lengths(self._metrics[key])

    @contextmanager
    def not_counting(self) -> Iterator[None]:
        self._before_stand_in = {id(metric): Share.of(metric) for metric in self._metrics.values()}
        yield
        for key, share in self._before_stand_in.items():
            share.install(self._everything[key])
        self._before_stand_in = {}

    def own_shares(self) -> dict[Any, Share]:
        groups: dict[int, tuple[str, ...]] = {}
        for collection in self._collections.values():
            members = dict(collection.items(keep_base=True, copy_state=False))  # only now do they get a group's state
            groups |= {
                id(members[name]): tuple(group)
                for group in collection.compute_groups.values()
                for name in group
                if name in members
            }
        return {
            key: replace(
                Share.of(metric),
                ends=self._ends.get(key, {}),
                is_inexact=id(metric) in self._read_in_a_step | self._given_the_loss,
                group=groups.get(id(metric), ()),
            )
            for key, metric in self._metrics.items()
            if self._call.rank == 0 or _updates_of(metric)
            if _updates_of(metric) or key in self._had_counted or id(metric) in self._read_in_a_step
        }

    def inexact(self, everyone: Sequence[Mapping[Key, Share]]) -> set[Key]:
        """Those whose shares do not add up to what one device would have counted."""
        shares = {key: [theirs[key] for theirs in everyone if key in theirs] for key in self._metrics}
        return {key for key, metric in self._metrics.items() if not _adds_up(metric, shares[key])}

    def combine(self, everyone: Sequence[Mapping[Any, Share]]) -> None:
        self._stage = None
        self._wires.close()
        for key, metric in self._metrics.items():
            shares = [theirs[key] for theirs in everyone if key in theirs]
            if shares and _can_combine(metric, shares):
                _combined(metric, shares).install(metric)

    def _compute(self, metric: Metric, compute: Callable[[], Any]) -> Any:
        wants_everything = internals.wants_to_sync(metric) and bool(metric.metric_state)
        if wants_everything and self._stage == "evaluation" and not internals.is_in_forward(metric):
            self._read_in_a_step.add(id(metric))
        if not (wants_everything and self._stage == "training"):
            with internals.not_syncing(metric):
                return compute()
        own = Share.of(metric)
        counted = self._before_stand_in.get(id(metric), own)
        if counted is not own and internals.is_in_forward(metric):
            counted = replace(own, updates=0)
        shares = [each for each in self._call.channel.gather(counted, "a torchmetrics compute()") if each.updates]
        if shares and _can_combine(metric, shares):
            _combined(metric, shares).install(metric)
        with internals.not_syncing(metric):
            value = compute()
        own.install(metric)
        return value


def _updates_of(metric: Metric) -> int:
    """A wrapper with states of its own, such as `Running`, does not count them."""
    if metric.update_count or not isinstance(metric, WrapperMetric):
        return metric.update_count
    return int(digest(metric.metric_state) != digest(internals.defaults(metric)))


def _may_read_its_state(metric: Metric) -> bool:
    is_foreign = not type(metric).update.__module__.startswith("torchmetrics.")
    has_sums = any(isinstance(each, torch.Tensor) for each in metric.metric_state.values())
    return isinstance(metric, Running) or (is_foreign and has_sums)


def _is_additive(metric: Metric, arguments: Any) -> bool | None:
    """Whether a second update of an empty copy adds what the first has. None if that has left a sum as it was."""
    if isinstance(metric, Running):
        return False
    drawn = RandomState.capture(metric.device)
    with ExitStack() as stack, suppress(Exception):
        stack.callback(drawn.restore, metric.device)
        (twin := metric.clone()).reset()
        pickled, shares = cloudpickle.dumps(arguments), [Share.of(twin)]
        for _ in range(2):
            args, kwargs = pickle.loads(pickled)
            drawn.restore(metric.device)
            twin.update(*args, **kwargs)
            shares.append(Share.of(twin))
        if not _can_combine(twin, shares):
            return False
        empty, once, twice, expected = map(_tensors_of, (*shares, _combined(twin, [shares[1]] * 2)))
        torch.testing.assert_close(twice, expected, rtol=1e-4, atol=1e-7, equal_nan=True, check_dtype=False)
        return None if any(digest(once[name]) == digest(empty[name]) or not once[name].any() for name in once) else True
    return False


def _tensors_of(share: Share) -> dict[str, torch.Tensor]:
    return {name: each for name, each in share.states.items() if isinstance(each, torch.Tensor)}


def _lengths(metric: Metric) -> dict[str, int]:
    reductions, states = internals.reductions(metric), metric.metric_state.items()
    return {
        name: len(each) for name, each in states if isinstance(each, list) or (reductions[name] == "cat" and each.ndim)
    }


def _can_combine(metric: Metric, shares: Sequence[Share]) -> bool:
    """Not a state that has no `dist_reduce_fx`, unless it is one of torchmetrics' running moments."""
    reductions = internals.reductions(metric)
    unreduced = [
        name for name, s in metric.metric_state.items() if reductions[name] is None and not isinstance(s, list)
    ]
    return len(shares) == 1 or not unreduced or internals.has_only_moments(metric, unreduced)


def _adds_up(metric: Metric, shares: Sequence[Share]) -> bool:
    if any(share.is_inexact or share.group != shares[0].group for share in shares):
        return False
    means = [name for name, reduction in internals.reductions(metric).items() if reduction == "mean"]
    differ = any(not torch.equal(share.states[name], shares[0].states[name]) for name in means for share in shares[1:])
    return len(shares) <= 1 or (_can_combine(metric, shares) and not differ and not isinstance(metric, Running))


def _combined(metric: Metric, shares: Sequence[Share]) -> Share:
    if len(shares) == 1:
        return shares[0]
    states: dict[str, Any] = {}
    defaults = internals.defaults(metric)
    for name, reduction in internals.reductions(metric).items():
        parts = [share.states[name] for share in shares]
        if isinstance(parts[0], list):
            states[name] = [item for run in _in_order(name, shares) for item in run]
        elif reduction == "sum":
            states[name] = reduce(torch.add, parts) - (len(parts) - 1) * defaults[name].to(parts[0])
        elif reduction in _EXACT:
            states[name] = reduce(_EXACT[reduction], parts)
        elif reduction == "cat":
            states[name] = torch.cat([run for run in _in_order(name, shares) if len(run)] or parts)
        elif reduction is None:
            states[name] = internals.pooled_moment(name, [share.states for share in shares])
        else:
            rows = torch.stack(torch.broadcast_tensors(*parts))
            states[name] = rows.mean(0) if reduction == "mean" else reduction(rows)
    return Share(states, sum(share.updates for share in shares))


def _in_order(name: str, shares: Sequence[Share]) -> list[Any]:
    """What each batch has added."""
    runs: list[tuple[float, int, Any]] = []
    for rank, share in enumerate(shares):
        items, start = share.states[name], 0
        for position, lengths in share.ends.items():
            if lengths[name] < start:  # it was reset in a step
                runs, start = [run for run in runs if run[1] != rank], 0
            runs.append((position, rank, items[start : lengths[name]]))
            start = lengths[name]
        runs.append((float("inf"), rank, items[start:]))
    return [items for _, _, items in sorted(runs, key=lambda run: run[:2])]
