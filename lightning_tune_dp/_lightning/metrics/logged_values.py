"""Makes each value from `self.log` the same on all ranks, and what one device would have logged.

Lightning syncs a value whenever someone reads it, which needs every rank to have logged it and to read it at the same
time. Here `self.log` stays local, whatever `sync_dist` says, and the values are pooled where the ranks meet anyway.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from lightning_tune_dp._lightning.internals.lightning_internals import Inside, Seam, replaced
from lightning_tune_dp._lightning.metrics import metric_objects
from lightning_tune_dp._ranks.transport.channel import Channel

Part = tuple[float, float]
"""One rank's value, and its weight. A weight of 0 means that the rank had no data for it."""
_NEUTRAL = {"mean": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}
_HOOKS_FOR_EACH_BATCH = ("step", "batch", "backward", "zero_grad")


def pool(parts: Sequence[Part], reduction: str) -> float:
    counted = [part for part in parts if part[1]] or parts[:1]
    values = [value for value, _ in counted]
    if reduction == "sum":
        return sum(values)
    if any(map(math.isnan, values)):
        return math.nan
    if reduction != "mean" or len(set(values)) == 1:
        return max(values) if reduction == "max" else min(values)
    return sum(value * weight for value, weight in counted) / sum(weight for _, weight in counted)


class LoggedValues:
    def __init__(self, inside: Inside, channel: Channel) -> None:
        self._inside, self._channel = inside, channel
        self._muted = False
        self._recipes: dict[str, tuple[str, str, dict[str, Any], torch.dtype]] = {}
        """For each key, what a rank that has not logged it needs to do so."""
        self._devices: dict[str, torch.device] = {}
        self._new_step_keys: set[str] = set()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            for results in self._inside.results:
                stack.callback(results.clear)  # Lightning would compare later calls with how we logged these
                stack.enter_context(Seam(results, "log").wrapped(partial(self._log, results)))
            yield

    @contextmanager
    def muted(self) -> Iterator[None]:
        """For a stand-in batch: neither `self.log` nor a torchmetrics object takes note of it."""
        self._muted = True
        try:
            with metric_objects.not_counting(self._inside.trainer.lightning_module):
                yield
        finally:
            self._muted = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _log(self, results: Any, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
        if self._muted:
            return
        options |= {"sync_dist": True, "sync_dist_fn": _unchanged, "sync_dist_group": None}
        key = self._inside.key_of(results, hook, name, options["add_dataloader_idx"])
        # Lightning moves the entry to the value's device each time, which is most of what `self.log` costs.
        stays = key in results and self._devices.get(key) == value.device
        with replaced(results[key], "to", _unchanged) if stays else nullcontext():
            log(hook, name, value, **options)
        self._devices[key] = value.device
        self._recipes[key] = hook, name, options, value.dtype
        if options["on_step"] and results.training:
            self._new_step_keys.add(key)

    def exchange_after_step(self, weight: float, extra: Any) -> list[Any]:
        """Pool the step values logged since the last time. `extra` rides along, and every rank's is returned."""
        results, own = self._inside.active_results, {}
        for key in self._new_step_keys:
            value = self._inside.step_value(results[key])
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                own[key] = (value.item(), weight if self._counts(key) else 0.0)
        self._new_step_keys.clear()
        everyone = self._channel.gather((own, extra))
        for key, parts in self._by_key(results, [theirs for theirs, _ in everyone]).items():
            like = self._inside.step_value(results[key])
            self._inside.set_step_value(results[key], _tensor(pool(parts, _reduction(results[key])), like))
        return [theirs for _, theirs in everyone]

    def pool_epoch(self, samples: float) -> None:
        """Pool the epoch values. `samples` is how much of the epoch this rank has seen. May be called again."""
        results = self._inside.active_results
        metric_objects.prepare_to_compute(self._inside.trainer.lightning_module, self._channel)
        own = {key: self._part(key, entry, samples) for key, entry in results.valid_items() if entry.meta.on_epoch}
        for key, parts in self._by_key(results, self._channel.gather(own)).items():
            entry = results[key]
            if entry.is_tensor:
                for_each_rank = any(word in entry.meta.fx for word in (*_HOOKS_FOR_EACH_BATCH, "epoch_end"))
                reduction = _reduction(entry) if for_each_rank or _reduction(entry) != "sum" else "mean"
                self._inside.set_epoch_value(entry, _tensor(pool(parts, reduction), entry.value))
            elif not all(is_computed for is_computed, _ in parts) or not self._inside.has_epoch_value(entry):
                self._inside.set_epoch_value(entry, None)
                entry.compute()  # a collective, so it must not be left to whoever reads the value first

    def _part(self, key: str, entry: Any, samples: float) -> Part:
        if not entry.is_tensor:
            return float(self._inside.has_epoch_value(entry)), 1.0
        value, weight = entry.value.item(), 1.0
        if _reduction(entry) == "mean":
            weight = entry.cumulated_batch_size.item()
            value = value / weight if weight else 0.0
        if "epoch_end" in entry.meta.fx and (not samples or self._recipes[key][2]["batch_size"] is None):
            weight = samples if weight else 0.0
        return value, weight if self._counts(key) else 0.0

    def _counts(self, key: str) -> bool:
        return self._channel.rank == 0 or not self._recipes[key][2]["rank_zero_only"]

    def _by_key(self, results: Any, everyone: list[dict[str, Part]]) -> dict[str, list[Part]]:
        """The ranks' parts of each value. A rank that lacks a value logs a neutral one, so that it has the key."""
        keys = sorted({key for theirs in everyone for key in theirs})
        own = everyone[self._channel.rank]
        if any(len(theirs) < len(keys) for theirs in everyone):
            for theirs in self._channel.gather({key: self._recipes[key] for key in own}):
                self._recipes = theirs | self._recipes
            for key in keys:
                if key not in own:
                    self._log_neutral(results, key)
        return {key: [theirs.get(key, (0.0, 0.0)) for theirs in everyone] for key in keys}

    def _log_neutral(self, results: Any, key: str) -> None:
        hook, name, options, dtype = self._recipes[key]
        module = self._inside.trainer.lightning_module
        value: Any
        if options["metric_attribute"] is None:
            reduction = getattr(options["reduce_fx"], "__name__", options["reduce_fx"]).lower()
            device = results[key].value.device if key in results else module.device
            value = torch.tensor(_NEUTRAL.get(reduction, 0.0), device=device)
            value = value.double() if dtype == torch.float64 else value  # or ranks would round the result differently
        else:
            value = module.get_submodule(options["metric_attribute"])
        self._devices.pop(key, None)
        type(results).log(results, hook, name, value, **options | {"batch_size": 0})


def _unchanged(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


def _reduction(entry: Any) -> str:
    return str(entry.meta.reduce_fx.__name__)


def _tensor(value: float, like: Any) -> torch.Tensor:
    return like.new_full((), value) if isinstance(like, torch.Tensor) else torch.tensor(value)
