"""Where BatchNorm gets its statistics from. Each layer runs its own `forward`, with another `F.batch_norm` in it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from lightning_tune_dp._lightning.step.rehearsal import tracing
from lightning_tune_dp._lightning.step.team import Team
from lightning_tune_dp._ranks.internals import autograd_internals, torch_internals
from lightning_tune_dp._ranks.transport.hiding import group_hidden_from_torch
from lightning_tune_dp._upstream import Seam

Statistics = Callable[[torch.Tensor, torch.Tensor, int], tuple[torch.Tensor, torch.Tensor, Any]]
"""From the mean, the variance and the count of the rows at hand, to those that are to be used."""


def layers_among(modules: Iterable[nn.Module]) -> list[Any]:
    """Those that look at the batch. A frozen one does not."""
    layers: list[Any] = list(filter(torch_internals.is_batch_norm, modules))
    return [layer for layer in layers if layer.training or layer.running_mean is None]


@contextmanager
def taking(layers: Iterable[nn.Module], statistics: Statistics | None) -> Iterator[None]:
    """With None each layer sees the rows at hand, a SyncBatchNorm too."""
    with ExitStack() as stack:
        for layer in layers:
            if statistics is not None or isinstance(layer, nn.SyncBatchNorm):
                stack.enter_context(Seam(layer, "forward").wrapped(partial(_forward, layer, statistics)))
        yield


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(layer: Any, statistics: Statistics | None, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with (
        group_hidden_from_torch() if isinstance(layer, nn.SyncBatchNorm) else nullcontext(),
        nullcontext() if statistics is None else _Redirecting(statistics),
    ):
        return forward(*args, **kwargs)


class _Redirecting(torch.overrides.TorchFunctionMode):
    def __init__(self, statistics: Statistics) -> None:
        super().__init__()
        self._statistics = statistics

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.batch_norm and kwargs["training"]:
            with tracing.into(None):
                result = self._normalize(*args, **kwargs)
            tracing.note("BatchNorm", [args[0], kwargs["weight"]], result)
            return result
        return function(*args, **kwargs or {})

    def _normalize(self, batch: torch.Tensor, running_mean: Any, running_var: Any, **options: Any) -> Any:
        wide = batch.to(torch.promote_types(batch.dtype, torch.float32))
        axes = [0, *range(2, batch.ndim)]
        variance, mean = torch.var_mean(wide, axes, correction=0) if batch.numel() else [wide.sum(axes)] * 2
        mean, variance, count = self._statistics(mean, variance, batch.numel() // batch.shape[1])
        if running_mean is not None and count is not None:
            for running, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
                running.data.lerp_(new.detach().where(count > 1, running).to(running.dtype), options["momentum"])
        shape, scale = (-1, *[1] * (batch.ndim - 2)), (variance + options["eps"]).rsqrt().to(wide.dtype)
        scale = scale if options["weight"] is None else scale * options["weight"]
        result = (wide - mean.to(wide.dtype).view(shape)) * scale.view(shape)
        return (result if options["bias"] is None else result + options["bias"].view(shape)).to(batch.dtype)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, team: Team, own: torch.Tensor) -> torch.Tensor:
        ctx.team = team
        team.insist_on(("BatchNorm", len(own)))
        return team.add_up([own])[0].clone()

    @staticmethod
    @autograd_internals.one_gradient_at_a_time
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, _Summed.apply(ctx.team, gradient)


def of_all_ranks(team: Team, *, counts: bool = True) -> Statistics:
    """The rows of a stand-in do not count."""

    def pool(mean: torch.Tensor, variance: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor, Any]:
        mean = mean.double()
        own = torch.cat([mean, variance + mean * mean, mean.new_ones(1)]) * (count * counts)
        sums, squares, total = _Summed.apply(team, own).split(len(mean))
        total = total.clamp(min=1)
        mean = sums / total
        return mean, (squares / total - mean * mean).clamp(min=0), total

    return pool


class OfTheFirstRun:
    """Takes BatchNorm out of a rehearsal: the parts get the statistics of the whole, as constants."""

    def __init__(self) -> None:
        self._found: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._counts: list[list[int]] = []
        self.has_had_a_gradient = False
        """In this run. On real ranks it would pass through the statistics, and so from each sample to the others."""

    def start_run(self) -> None:
        self._counts.append([])
        self.has_had_a_gradient = False

    def counts_add_up(self) -> bool:
        """Rows that every part has, such as prototypes, would count once for each."""
        whole, *parts = self._counts
        return all(len(each) == len(whole) for each in parts) and whole == list(map(sum, zip(*parts, strict=True)))

    def __call__(self, mean: torch.Tensor, variance: torch.Tensor, count: int) -> tuple[Any, Any, None]:
        if (call := len(self._counts[-1])) == len(
            self._found
        ):  # a few rows may be nearly equal, which would magnify all rounding
            self._found.append((mean.detach(), (variance + variance.mean()).detach()))
        self._counts[-1].append(count)
        if mean.requires_grad:
            mean.register_hook(lambda _: setattr(self, "has_had_a_gradient", True))
        return self._found[call][0] + 0 * mean, self._found[call][1], None


def bookmark(layers: Iterable[Any]) -> Callable[[], None]:
    """Returns a function that puts the running statistics back."""
    buffers = [each for layer in layers for each in layer.buffers(recurse=False) if not nn.parameter.is_lazy(each)]
    saved = torch.cat([each.reshape(-1).double() for each in buffers]) if buffers else None

    def go_back() -> None:
        parts = () if saved is None else saved.split([each.numel() for each in buffers])
        for buffer, values in zip(buffers, parts, strict=True):
            buffer.data.copy_(values.view(buffer.shape))

    return go_back
