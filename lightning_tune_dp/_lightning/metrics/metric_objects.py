"""torchmetrics objects on ranks that hold unequal amounts of data, or none."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torchmetrics import Metric

from lightning_tune_dp._ranks import call
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport.channel import Channel

_PADDING = (0, 0, 0, 0, 0)
"""The shape of an item that only fills up a list."""


def _metrics_of(module: torch.nn.Module) -> dict[str, Metric]:
    return {name: part for name, part in module.named_modules() if isinstance(part, Metric)}


def _gather_items(tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    """For metrics that keep a list with one item for each sample, where an empty item still means something."""
    this_call = call.current()
    if this_call is None or this_call.exchange is None:
        return [tensor]
    parts = this_call.exchange(tensor.detach().to("cpu", copy=True), "a torchmetrics compute()").values()
    return [part.to(tensor.device) for part in parts if _is_real(part)]


def _gather(tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    """torchmetrics' own way crashes gloo if one rank's state is empty, and so of another shape and type."""
    return [part for part in _gather_items(tensor) if part.numel()] or [tensor]


def take_over_syncing(module: torch.nn.Module) -> None:
    for metric in _metrics_of(module).values():
        if metric.process_group is None and metric.dist_sync_fn is None:
            metric.dist_sync_fn = _gather_items if _list_lengths(metric) else _gather


def start_from_rank_0(module: torch.nn.Module, rank: int) -> None:
    """What a metric had counted before the call has been copied to every rank, and must count only once."""
    if rank:
        for metric in _metrics_of(module).values():
            metric.reset()


def prepare_to_compute(module: torch.nn.Module, channel: Channel) -> None:
    """Make every rank take the same steps in `compute`. Every rank calls this."""
    take_over_syncing(module)  # of any that have been made since `setup`
    metrics = _metrics_of(module)
    own = {name: (metric.update_called, _list_lengths(metric)) for name, metric in metrics.items()}
    everyone = channel.gather(own) if metrics else []
    for name, metric in metrics.items():
        if metric.process_group is not None or not metric.sync_on_compute:
            continue
        torch_internals.forget_computed(metric)
        if any(theirs[name][0] for theirs in everyone):
            torch_internals.mark_updated(metric)
        for state, length in own[name][1].items():  # these are gathered one item at a time
            missing = max(theirs[name][1][state] for theirs in everyone) - length
            getattr(metric, state).extend([torch.empty(_PADDING, device=metric.device)] * missing)


def _list_lengths(metric: Metric) -> dict[str, int]:
    reductions = torch_internals.metric_reductions(metric)
    return {
        name: len(state)
        for name, state in metric.metric_state.items()
        if isinstance(state, list) and reductions[name] is None
    }


def hand_to_rank_0(module: torch.nn.Module, channel: Channel) -> None:
    """So that `compute` after the call covers the data of all ranks. Every rank calls this."""
    metrics = _metrics_of(module)
    if not metrics:
        return
    everyone = channel.collect({name: metric.metric_state for name, metric in metrics.items() if metric.update_called})
    for name, metric in metrics.items():
        others = [theirs[name] for theirs in everyone[1:] if name in theirs]
        if not others or not metric.sync_on_compute:
            continue
        for state, reduction in torch_internals.metric_reductions(metric).items():
            parts: list[Any] = [
                everyone[0].get(name, metric.metric_state)[state],
                *(theirs[state] for theirs in others),
            ]
            if isinstance(parts[0], list):
                setattr(metric, state, [item for part in parts for item in part if _is_real(item)])
            elif len({part.shape for part in parts}) == 1:
                setattr(metric, state, (reduction or torch.as_tensor)(torch.stack(parts)))
        torch_internals.forget_computed(metric)
        torch_internals.mark_updated(metric)


def _is_real(item: Any) -> bool:
    return not (isinstance(item, torch.Tensor) and item.shape == _PADDING)


def release(module: torch.nn.Module) -> None:
    for metric in _metrics_of(module).values():
        if metric.dist_sync_fn in (_gather, _gather_items):
            metric.dist_sync_fn = None
        for state in _list_lengths(metric):
            setattr(metric, state, list(filter(_is_real, getattr(metric, state))))


@contextmanager
def not_counting(module: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for metric in _metrics_of(module).values():
            stack.enter_context(torch_internals.metric_restored(metric))
        yield
