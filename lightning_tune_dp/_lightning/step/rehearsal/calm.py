"""The conditions of a rehearsal: no dropout, no rounding that could hide a wrong rule, and nothing compiled."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch

from lightning_tune_dp._lightning.step.rehearsal import trace, tracing
from lightning_tune_dp._ranks.internals import autograd_internals as internals
from lightning_tune_dp._ranks.internals import cudnn_dropout
from lightning_tune_dp._ranks.process import process_state

_COMBINING = (
    "c10d::allgather",
    "c10d::_allgather",
    "c10d::allreduce",
    "c10d::reduce",
    "c10d::gather",
    "c10d::alltoall",
)


class CombinesRanksError(RuntimeError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "The step combines the ranks' values with `torch.distributed`, but each rank runs it for the whole batch, "
            "so samples would count several times. Use `self.all_gather`, or pass the strategy `split_batches=False`."
        )


class Calm(internals.TorchDispatchMode):
    """Dropout keeps every element, and draws nothing. Any other random number is left to show."""

    entered: ClassVar[list["Calm"]] = []

    def __init__(self) -> None:
        super().__init__()
        self.dropped = 0
        """How many elements dropout was given. Masks that all samples share do not add up from parts."""
        self.has_combined_ranks = False
        self.has_a_shared_embedding = False
        """One that acts on all indices together, as `scale_grad_by_freq` and `max_norm` do."""

    @contextmanager
    def kept(self, into: trace.Trace | None = None) -> Iterator[None]:
        self.entered.append(self)
        try:
            with self, tracing.into(into):
                yield
        finally:
            self.entered.remove(self)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = internals.name_of(operation)
        result = self._without_dropout(operation, name, args, kwargs or {})
        if self.entered[-1:] == [self]:  # within `compare_devices` there are two
            tracing.note(name, args, result)
        return result

    def _without_dropout(self, operation: Any, name: str, args: Any, kwargs: Any) -> Any:
        self.has_combined_ranks |= name.startswith(_COMBINING)
        self.has_a_shared_embedding |= name == "aten::embedding" and args[3:4] == (True,)
        self.has_a_shared_embedding |= name == "aten::embedding_renorm_"
        if name in ("aten::bernoulli_", "aten::native_dropout") and args[1:3] != (0, False):
            self._note(args[0])
            if name == "aten::bernoulli_":
                return args[0].fill_(1)
            return args[0] * (1 if args[2] is False or args[1] == 1 else 1 / (1 - args[1])), torch.ones_like(
                args[0]
            ).bool()
        if name == cudnn_dropout.DRAWS_A_SEED and args[0].is_cuda:
            card = args[0].device
            self._put_the_seed_back = partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state(card), card)
        elif name == cudnn_dropout.TAKES_THE_SEED:
            self._put_the_seed_back()
        elif "attention" in name or "rnn" in name:  # their kernels on cards have dropout built in
            rates = [
                at for at, each in enumerate(internals.arguments_of(operation)) if each in ("dropout", "dropout_p")
            ]
            for at in (at for at in rates if at < len(args) and args[at]):
                self._note(args[0])
                args = (*args[:at], 0.0, *args[at + 1 :])
        return operation(*args, **kwargs)

    def _note(self, tensor: torch.Tensor) -> None:
        """Within `compare_devices` the steps have no dropout either."""
        self.dropped += tensor.numel() * (len(self.entered) == 1)


@contextmanager
def precise(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(process_state.without_tf32() if device.type == "cuda" else nullcontext())
        yield


def with_activations() -> Any:
    """A context whose graph is none of the business of a checkpoint around it."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda each: each)


def without_activations() -> Any:
    """A context whose graph can be read, and takes no memory."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda each: each.detach() if each.numel() == 1 else None, lambda each: each
    )


class Divisors(internals.TorchDispatchMode):
    """For evaluation, which has no graph: notes what each single number was divided by."""

    def __init__(self, found: list[Any], weights: Mapping[int, int], marks: set[Any]) -> None:
        """`marks` gets the numbers of the `weights` that are used, and the widths to which Python has padded rows."""
        super().__init__()
        self._found, self._weights, self._marks = found, weights, marks

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operation(*args, **kwargs or {}), internals.name_of(operation)
        self._marks.update(self._weights[id(each)] for each in args if id(each) in self._weights)
        if name == trace.FROM_PYTHON:
            self._marks.update(result.shape[1:])
        elif name.startswith("aten::nll_loss") and args[3] == 1:
            self._found.append(result[1])
        elif isinstance(result, torch.Tensor) and not result.is_nested:
            is_single = result.numel() == 1
            if is_single and name in trace.QUOTIENTS:
                divisor = trace.divisor_of(name, args)
                self._found.append(divisor.reshape(()) if getattr(divisor, "ndim", 0) else divisor)
            elif (name == "aten::mean" and (is_single or 0 in args[1])) or (
                is_single and "reduction" in internals.arguments_of(operation)
            ):
                self._found.append(args[0].numel())
        return result
