"""A piece of a call keeps no activations: it runs without gradients, and again in the backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from lightning_tune_dp._lightning.effects import walk
from lightning_tune_dp._lightning.step import batch_norm
from lightning_tune_dp._ranks.internals import autograd_internals

Run = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


class Again(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, as_it_was: Any, is_trained: list[bool], *inputs: torch.Tensor) -> Any:
        ctx.run, ctx.as_it_was = run, as_it_was
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        outputs = run([each.detach() for each in inputs])
        ctx.mark_non_differentiable(*(each for each, wanted in zip(outputs, is_trained, strict=True) if not wanted))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        goes_on = torch.is_grad_enabled()  # as under `create_graph`
        with torch.enable_grad(), ctx.as_it_was():
            inputs = [each.view_as(each) if goes_on else each.detach().requires_grad_() for each in ctx.saved_tensors]
            pairs = zip(ctx.run(inputs), gradients, strict=True)
            wanted = [(output, gradient) for output, gradient in pairs if gradient is not None and output.requires_grad]
        if not wanted:
            return (None,) * (3 + len(inputs))
        outputs, weights = zip(*wanted, strict=True)
        return None, None, None, *torch.autograd.grad(outputs, inputs, weights, allow_unused=True, create_graph=goes_on)


def circumstances(layer: nn.Module, device: torch.device) -> Callable[[], Any]:
    """Makes contexts in which the layer runs as it does now, whatever the step has switched since."""
    tables = autograd_internals.settings_of(layers := autograd_internals.layers_in(layer))
    then = list(map(dict.copy, tables))
    autocast = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
    default = torch.get_default_device()  # it does not hold in a backward pass

    @contextmanager
    def as_it_was() -> Iterator[None]:
        now = list(map(dict.copy, tables))
        _fill(tables, then)
        go_back = batch_norm.bookmark(batch_norm.layers_among(layers))
        try:
            with (
                torch.autocast(device.type, autocast[1], autocast[0]),
                nullcontext() if default.type == "cpu" else default,
            ):
                yield
        finally:
            go_back()
            _fill(tables, now)

    return as_it_was


def _fill(tables: list[dict[str, Any]], contents: list[dict[str, Any]]) -> None:
    for table, content in zip(tables, contents, strict=True):
        walk.fill(table, content)
