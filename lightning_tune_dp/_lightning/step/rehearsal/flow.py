"""What a rehearsal's operations show that its values can hide.

A mask's mean is 1 until a value is missing, and a rare class's term is 0 until one of its samples comes. Values then
agree by chance. But the shapes of the three runs tell which tensors have a row for each sample, and which are totals.
"""

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from lightning_tune_dp._ranks.internals import autograd_internals as internals

_ALONG_AN_AXIS = {
    f"aten::{name}": 1 for name in ("cumsum", "cumprod", "logcumsumexp", "flip", "_softmax", "_log_softmax")
}
_ALONG_AN_AXIS["aten::roll"] = 2
"""They keep the shape and mix the entries. Each has the place of the argument that names its axes."""
_ADD_UP = ("aten::sum", "aten::mean", "aten::mv", "aten::index_add", "aten::scatter_add", "aten::scatter_reduce")
_USES_A_TOTAL = "computes a sample's values from a total over all samples"
_is_unseen: ContextVar[bool] = ContextVar("is unseen", default=False)

Place = tuple[int, int]
"""The number of an operation, and that of one of its results."""


@contextmanager
def unseen() -> Iterator[None]:
    """For code whose look at all samples is made right in another way."""
    token = _is_unseen.set(True)
    try:
        yield
    finally:
        _is_unseen.reset(token)


class _Operation(NamedTuple):
    name: str
    given: list[torch.Size]
    origins: list[Place | None]
    made: list[torch.Size]
    moved_axes: Sequence[int]
    has_a_zero: torch.Tensor | bool


class _Holds(enum.Enum):
    ROWS = enum.auto()
    A_TOTAL = enum.auto()


class Trace:
    """Of one forward pass. It keeps no tensor alive."""

    def __init__(self, *, is_whole: bool, is_trained: bool = True) -> None:
        """Of a run on a part of the samples, only the names and the shapes are needed."""
        self.operations: list[_Operation] = []
        self.has_gradient_hooks = False
        self.has_changed_a_gradient = False
        """By a hook in the backward pass. A clamp would act on other values in a part than in the batch."""
        self._is_whole, self._is_trained, self._origins = is_whole, is_trained, WeakIdKeyDictionary()

    def note(self, name: str, args: Sequence[Any], result: Any) -> None:
        if _is_unseen.get():
            return
        takes_only_the_form = name.endswith("_like") or name.startswith("aten::new_")
        given, made = [] if takes_only_the_form else _tensors_in(args), _tensors_in([result])
        if not self._is_whole:
            self.operations.append(_Operation(name, _shapes_of(given), [], _shapes_of(made), (), False))
            return
        for hooks in filter(None, map(internals.hooks_of_an_activation, given)):
            self.has_gradient_hooks = True
            hooks |= {key: partial(self._run_hook, hook) for key, hook in hooks.items()}
        axes = _flat(args[at : at + 1]) if given and (at := _ALONG_AN_AXIS.get(name)) else []
        has_a_zero = bool(given and made) and self._may_be_a_term(name, given, made[0]) and ~made[0].all()
        origins = list(map(self._origins.get, given))
        for number, each in enumerate(made):
            self._origins[each] = len(self.operations), number
        self.operations.append(_Operation(name, _shapes_of(given), origins, _shapes_of(made), axes, has_a_zero))

    def _run_hook(self, hook: Callable[[Any], Any], gradient: Any) -> Any:
        result = hook(gradient)
        self.has_changed_a_gradient |= result is not None and result is not gradient
        return result

    def _may_be_a_term(self, name: str, given: list[torch.Tensor], made: torch.Tensor) -> bool:
        """In training only the loss counts, or an accuracy of zero would."""
        if type(made) is not torch.Tensor:  # reading a sharded one would be a collective
            return False
        if not made.is_floating_point() or (self._is_trained and not any(each.requires_grad for each in given)):
            return False
        return given[0].numel() != 1 if made.numel() == 1 else name.startswith(_ADD_UP)


def _shapes_of(tensors: list[torch.Tensor]) -> list[torch.Size]:
    return [each.shape for each in tensors]


def _flat(values: Sequence[Any]) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, list | tuple) else (value,))]


def _tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    tensors = (each for each in _flat(values) if isinstance(each, torch.Tensor))
    return [each for each in tensors if each.layout == torch.strided and not each.is_nested]


def _side_by_side(traces: Sequence[Trace]) -> dict[int, tuple[_Operation, ...]]:
    """By their numbers in the first run. Where the runs differ, as in a loop over the samples, there are none."""

    def while_alike(runs: Iterable[Iterable[_Operation]]) -> list[tuple[_Operation, ...]]:
        return list(takewhile(lambda row: len({each.name for each in row}) == 1, zip(*runs, strict=False)))

    start = while_alike(trace.operations for trace in traces)
    end = while_alike(reversed(trace.operations[len(start) :]) for trace in traces)
    return dict(enumerate(start)) | dict(enumerate(reversed(end), len(traces[0].operations) - len(end)))


def has_a_silent_term(traces: Sequence[Trace], rows: Sequence[int], *, trusts_means: bool) -> bool:
    """Whether a sum over the samples was zero in the first run. Any rule fits such a term."""
    paired = _side_by_side(traces)

    def is_over_samples(number: int, operation: _Operation) -> bool:
        if number not in paired:
            return operation.made[0].numel() == 1
        whole, part, *_ = operations = paired[number]
        if trusts_means and whole.name == "aten::mean" and _axes_of(rows, [each.given[0] for each in operations]):
            return False
        return whole.made == part.made and (whole.given != part.given or not all(map(all, whole.given)))

    found = ((at, each) for at, each in enumerate(traces[0].operations) if each.has_a_zero is not False)
    return any(is_over_samples(at, each) and each.has_a_zero for at, each in found)


def mixing_of(traces: Sequence[Trace], rows: Sequence[int]) -> str:
    """How one sample's result depends on other samples, or "". Each run has had so many `rows`."""
    held: dict[Place | None, _Holds] = {}
    for number, operations in _side_by_side(traces).items():
        first, given = operations[0], list(zip(*(each.given for each in operations), strict=False))
        if any({axis, axis + len(first.given[0])} & _axes_of(rows, given[0]) for axis in first.moved_axes):
            return f"runs `{first.name.removeprefix('aten::')}` across the samples"
        if len({len(each.made) for each in operations}) > 1:  # it takes the samples apart
            continue
        origins = zip(given, first.origins, strict=False)
        inputs = {_Holds.ROWS if _axes_of(rows, shapes) else held.get(origin) for shapes, origin in origins}
        if inputs >= set(_Holds):
            return _USES_A_TOTAL
        for at, shapes in enumerate(zip(*(each.made for each in operations), strict=True)):
            if len(axes := _axes_of(rows, shapes)) > 1:
                return "computes a value for each pair of samples"
            if axes or (len(set(shapes)) > 1 and _Holds.ROWS in inputs):
                if _Holds.A_TOTAL in inputs:
                    return _USES_A_TOTAL
                held[number, at] = _Holds.ROWS
            elif inputs - {None} and shapes[0].numel():
                held[number, at] = _Holds.A_TOTAL
    return ""


def _axes_of(rows: Sequence[int], shapes: Sequence[torch.Size]) -> set[int]:
    """Those that grow with the rows from run to run."""
    return {
        axis
        for axis, sizes in enumerate(zip(*shapes, strict=False))
        if sizes[0] != sizes[1] and len({size / count for size, count in zip(sizes, rows, strict=True)}) == 1
    }
