"""Makes each value from `self.log` the same on all ranks, and what one device would have logged.

Lightning syncs a value whenever someone reads it, which needs every rank to have logged it and to read it at the same
time. Here `self.log` stays local, whatever `sync_dist` says, and the values are pooled where the ranks meet anyway.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from lightning_tune_dp._lightning.internals import results as lightning_results
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.internals.results import Entry, Results
from lightning_tune_dp._lightning.step.collectives import are_one_value
from lightning_tune_dp._lightning.step.logged.epoch_sums import (
    EqualSteps,
    add_sums,
    constant_in,
    set_as_on_one_device,
    sums_of,
)
from lightning_tune_dp._lightning.step.logged.pooling import Part, pool
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._upstream import Seam, replaced

_NEUTRAL = {"mean": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}
_HOOKS_FOR_EACH_BATCH = ("step", "batch", "backward", "zero_grad")


class Recipe(NamedTuple):
    """What a rank that has not logged a key needs to do so."""

    hook: str
    name: str
    options: dict[str, Any]
    dtype: torch.dtype
    asks_for_sync: bool
    is_alike: bool

    @property
    def reduction(self) -> str:
        return _reduction_in(self.options)

    def plain(self) -> tuple[Any, ...]:
        """For a checkpoint."""
        options = self.options | {"reduce_fx": self.reduction, "sync_dist_fn": None, "batch_size": None}
        return self.hook, self.name, options, *self[3:]

    @classmethod
    def of(cls, plain: Sequence[Any]) -> "Recipe":
        recipe = cls(*plain)
        return recipe._replace(options=recipe.options | {"sync_dist_fn": _unchanged})


Keys = dict[str, Recipe | None]
"""Each key's recipe comes along the first time."""


class HandedOver(NamedTuple):
    """Rank 0's, with the sums of all ranks."""

    entries: list[dict[str, Entry]]
    recipes: dict[str, Recipe]
    carried: dict[str, list[Any]]


class LoggedValues:
    def __init__(self, trainer: Trainer, channel: Channel) -> None:
        self.muted = False
        """For a batch that counts on another rank."""
        self.slice: tuple[int, float] | None = None
        """Where each rank has samples of its own: how many, and their share of all."""
        self.is_alike = False
        """Where every rank has seen all of the data, so that only rank 0's values count."""
        self._trainer, self._channel = trainer, channel
        self._recipes: dict[str, Recipe] = {}
        self._told: set[str] = set()
        self._devices: dict[str, torch.device] = {}
        self._new_step_keys: dict[str, None] = {}
        self._equal_steps: dict[str, EqualSteps] = {}
        self._neutral: set[str] = set()
        """The keys that this rank has only because others have logged them."""
        self._carried: dict[str, list[Any]] = {}
        """The sums of an epoch that was begun by other processes, until their keys are logged here."""

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            for results in lightning_results.of_all_loops(self._trainer):
                stack.callback(results.clear)  # Lightning would compare later calls with how we logged these
                stack.enter_context(Seam(results, "log").wrapped(partial(self._log, results)))
            yield

    def keys_so_far(self) -> set[str]:
        """Of the loop that is running."""
        return {key for key, _ in lightning_results.active(self._trainer).valid_items()}

    def bookmark(self) -> Callable[[], None]:
        """Returns a function that takes back whatever is logged from now on."""
        results = lightning_results.active(self._trainer)
        entries = {key: dict(vars(entry)) for key, entry in results.items()}
        means = {key: copy.copy(mean) for key, mean in self._equal_steps.items()}
        step_keys, carried = dict(self._new_step_keys), dict(self._carried)

        def go_back() -> None:
            for key in list(results):
                if key in entries:
                    vars(results[key]).update(entries[key])
                else:
                    del results[key]
            self._equal_steps, self._new_step_keys, self._carried = means, step_keys, carried

        return go_back

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _log(
        self, results: Results, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any
    ) -> None:
        if self.muted:
            return
        asks_for_sync = options["sync_dist"]
        options |= {"sync_dist": True, "sync_dist_fn": _unchanged, "sync_dist_group": None}
        key = lightning_results.key_of(results, hook, name, options["add_dataloader_idx"])
        is_new = key not in results or results[key].has_reset
        if is_new:
            self._equal_steps.pop(key, None)
        elif self.slice is not None and key not in self._equal_steps and _is_a_mean(results[key], options):
            entry = results[key]
            self._equal_steps[key] = EqualSteps(before=(entry.value.clone(), entry.cumulated_batch_size.clone()))
        # Lightning moves the entry to the value's device each time, which is most of what `self.log` costs.
        stays = key in results and self._devices.get(key) == value.device
        with replaced(results[key], "to", _unchanged) if stays else nullcontext():
            log(hook, name, value, **options)
        self._devices[key] = value.device
        self._neutral.discard(key)
        self._recipes[key] = Recipe(hook, name, options, value.dtype, asks_for_sync, self.is_alike)
        if key in self._carried:
            self._add_carried(key, results[key])
        if options["on_step"] and results.training and (self.slice is not None or self.is_alike):
            self._new_step_keys[key] = None
        if self.slice is not None and _is_a_mean(results[key], options):
            mean = self._equal_steps.setdefault(key, EqualSteps())
            samples, share = self.slice
            mean.total, mean.shares = mean.total + value.detach().double() * share, mean.shares + share
            mean.sizes.add((options["batch_size"] or results.batch_size or 1, samples, round(samples / share)))

    # The values of a training step

    def take_step_values(self) -> tuple[Keys, dict[str, torch.Tensor]]:
        """Those logged since the last time."""
        results, values = lightning_results.active(self._trainer), {}
        for key in filter(self._counts, self._new_step_keys):
            value = lightning_results.step_value(results[key])
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                values[key] = value
        self._new_step_keys.clear()
        return self._tell(values), values

    def share_step_values(self, gather: Callable[[Any], list[Any]]) -> None:
        """Every rank calls this. A hook may have logged a value on rank 0 alone, which callbacks then act on."""
        results, keys = lightning_results.active(self._trainer), list(self._new_step_keys)
        self._new_step_keys.clear()
        everyone = gather(self._tell(dict.fromkeys(keys)))
        self.agree_on(everyone)
        if rare := [key for key in everyone[0] if any(key not in theirs for theirs in everyone)]:
            own = [lightning_results.step_value(results[key]) for key in rare]
            for key, value in zip(rare, self._channel.broadcast(own, "sending logged values"), strict=True):
                lightning_results.set_step_value(results[key], value)

    def agree_on(self, everyone: Sequence[Keys]) -> dict[str, str]:
        """The keys of all ranks, with their reductions. A rank that lacks one logs a neutral value, to have the key."""
        for theirs in everyone:
            self._recipes = {key: recipe for key, recipe in theirs.items() if recipe is not None} | self._recipes
        keys = sorted({key for theirs in everyone for key in theirs})
        for key in keys:
            if key not in everyone[self._channel.rank]:
                self._log_neutral(key)
        return {key: self._recipes[key].reduction for key in keys}

    def set_step_value(self, key: str, value: torch.Tensor) -> None:
        entry = lightning_results.active(self._trainer)[key]
        own = lightning_results.step_value(entry)
        keeps_type = isinstance(own, torch.Tensor) and own.is_floating_point()
        lightning_results.set_step_value(entry, value.to(own.dtype if keeps_type else torch.get_default_dtype()))

    # The values of an epoch

    def sums_so_far(self) -> dict[str, list[Any]]:
        """This rank's, in the middle of a training epoch, as plain values."""
        sums = dict(self._carried)
        for key, entry in lightning_results.active(self._trainer).valid_items():
            is_own = self._channel.rank == 0 or _is_for_each_batch(self._recipes[key].hook)
            if entry.meta.on_epoch and is_own and self._counts(key):
                mean = self._equal_steps.get(key, EqualSteps())
                sums[key] = sums_of(entry, self._recipes[key].reduction, mean) if entry.is_tensor else []
        return sums

    def recipes_for(self, keys: Iterable[str]) -> dict[str, tuple[Any, ...]]:
        return {key: self._recipes[key].plain() for key in keys if key in self._recipes}

    def carry_on(self, everyone: Sequence[Mapping[str, list[Any]]], recipes: Mapping[str, Sequence[Any]]) -> None:
        """Rank 0 takes all of them, since it has a part in every step."""
        self._recipes = {key: Recipe.of(each) for key, each in recipes.items()} | self._recipes
        for key, sums in (entry for theirs in everyone for entry in theirs.items() if self._channel.rank == 0):
            self._carried[key] = [*self._carried.get(key, ()), *sums]

    def _add_carried(self, key: str, entry: Entry) -> None:
        reduction = self._recipes[key].reduction
        mean = add_sums(entry, reduction, self._carried.pop(key))
        if reduction == "mean" and entry.is_tensor:
            self._equal_steps[key] = mean

    def end_epoch(self, end: Callable[[], None]) -> None:
        """What was logged only before the fit was resumed counts too."""
        for key in [key for key in self._carried if key in self._recipes]:
            self._log_neutral(key)
            self._neutral.discard(key)
            self._add_carried(key, lightning_results.active(self._trainer)[key])
        self._carried.clear()
        end()

    def hand_over(self) -> HandedOver:
        """Every rank calls this, between two training steps."""
        results = lightning_results.active(self._trainer)
        sums = {key: each for key, each in self.sums_so_far().items() if key not in self._carried}
        own = {key: each for key, each in sums.items() if _is_for_each_batch(self._recipes[key].hook)}
        everyone = self._channel.gather((self._tell(dict(results.valid_items())), own), "handing over logged values")
        for key, reduction in self.agree_on([keys for keys, _ in everyone]).items():
            if parts := [part for _, theirs in everyone for part in theirs.get(key, ())]:
                set_as_on_one_device(results[key], reduction, parts)
                self._neutral.discard(key)
        entries = list(map(dict, lightning_results.of_all_loops(self._trainer)))
        return HandedOver(entries, self._recipes, self._carried)

    def take_over(self, handed: HandedOver) -> None:
        self._recipes, self._carried = handed.recipes, handed.carried
        for results, entries in zip(lightning_results.of_all_loops(self._trainer), handed.entries, strict=True):
            results.update(entries)

    def pool_epoch(self, samples: float, *, whole: bool = True) -> None:
        """Every rank calls this, and may do so again.

        Args:
            samples: How much of the epoch this rank has seen.
            whole: Whether the hooks after the steps have seen what one device would.
        """
        results = lightning_results.active(self._trainer)
        own = {key: self._part(key, entry, samples) for key, entry in results.valid_items() if entry.meta.on_epoch}
        by_step = {
            key: replace(mean, total=float(mean.total), before=(float(mean.before[0]), float(mean.before[1])))
            for key, mean in self._equal_steps.items()
            if key in own
        }
        everyone = self._channel.gather((self._tell(own), own, by_step), "pooling logged values")
        for key, reduction in self.agree_on([keys for keys, _, _ in everyone]).items():
            entry, recipe = results[key], self._recipes[key]
            parts = [theirs[key] for _, theirs, _ in everyone if key in theirs]
            if not entry.is_tensor:  # someone may have read it on rank 0 alone, and reset the metric since
                if parts[0] is not None:
                    lightning_results.set_epoch_value(entry, parts[0])
                continue
            stepwise = [theirs[key] for _, _, theirs in everyone if key in theirs]
            if batch_size := constant_in({size for mean in stepwise for size in mean.sizes}):
                parts = [mean.part(batch_size) for mean in stepwise if mean.shares or mean.before[1]]
            if reduction == "sum" and not _is_for_each_batch(recipe.hook) and (whole or not recipe.asks_for_sync):
                values = [torch.tensor(value, device="cpu") for value, weight in parts if weight]
                are_equal = bool(values) and are_one_value(values)
                reduction = "mean" if are_equal or "end" not in recipe.hook else "sum"
            lightning_results.set_epoch_value(entry, entry.value.new_full((), pool(parts, reduction)))

    def _part(self, key: str, entry: Entry, samples: float) -> Any:
        if not entry.is_tensor:
            return lightning_results.epoch_value(entry)
        value, weight = entry.value.item(), 1.0
        if self._recipes[key].reduction == "mean":
            weight = entry.cumulated_batch_size.item()
            value = value / weight if weight else 0.0
        if "epoch_end" in entry.meta.fx and (not samples or self._recipes[key].options["batch_size"] is None):
            weight = samples if weight else 0.0
        part: Part = value, weight if self._counts(key) and key not in self._neutral else 0.0
        return part

    def _counts(self, key: str) -> bool:
        recipe = self._recipes[key]
        is_dealt_out = _is_for_each_batch(recipe.hook) and any(stage in recipe.hook for stage in ("validation", "test"))
        return self._channel.rank == 0 or not (
            recipe.is_alike or (recipe.options["rank_zero_only"] and not is_dealt_out)
        )

    def _tell(self, own: Mapping[str, Any]) -> Keys:
        keys = {key: None if key in self._told else self._recipes[key] for key in own}
        self._told.update(own)
        return keys

    def _log_neutral(self, key: str) -> None:
        recipe, module = self._recipes[key], self._trainer.lightning_module
        results = lightning_results.active(self._trainer)
        value: Any
        if recipe.options["metric_attribute"] is None:
            device = results[key].value.device if key in results else module.device
            dtype = torch.float64 if recipe.dtype == torch.float64 else None  # or ranks would round it differently
            value = torch.full((), _NEUTRAL[recipe.reduction], dtype=dtype, device=device)
        else:
            value = module.get_submodule(recipe.options["metric_attribute"])
        self._devices.pop(key, None)
        if key not in results or results[key].has_reset:
            self._equal_steps.pop(key, None)
            self._neutral.add(key)
        type(results).log(results, recipe.hook, recipe.name, value, **recipe.options | {"batch_size": 0})


def _unchanged(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


def _reduction_in(options: Mapping[str, Any]) -> str:
    given = options["reduce_fx"]
    return str(getattr(given, "__name__", given)).lower().replace("avg", "mean")


def _is_a_mean(entry: Entry, options: Mapping[str, Any]) -> bool:
    return bool(options["on_epoch"] and entry.is_tensor and _reduction_in(options) == "mean")


def _is_for_each_batch(hook: str) -> bool:
    return any(word in hook for word in _HOOKS_FOR_EACH_BATCH)
