"""The operations of one forward pass of a rehearsal, with their shapes and with which fed which."""

import math
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from lightning_tune_dp._lightning.step.rehearsal import guards, keeping, trees
from lightning_tune_dp._ranks.internals import autograd_internals as internals
from lightning_tune_dp._ranks.internals import torchmetrics_internals

READ = "a read"
"""The name of each operation by which the user's own code takes a tensor's value into Python."""
CROSS_ENTROPY, _AS_A_MEAN = "aten::nll_loss", 1
QUOTIENTS = ("aten::div", "aten::div_", "aten::reciprocal")
SELECTIONS = ("aten::index", "aten::masked_select", "aten::nonzero")
IS_FINITE = "isfinite"
FROM_PYTHON = "aten::lift_fresh"
PADS_TO_THE_LONGEST = "padding to the longest sequence at hand"
COUNTS_OF_ANY_LENGTH = "a `bincount` without `minlength`"
A_GUESS_AT_LOGITS = "a metric that looks at all scores to tell whether they are logits"
A_GUESS_IN_A_FUNCTION = "the same in one of torchmetrics' functions"
_MOST_DIVISORS = 1024
READ_BY_A_LIBRARY = "aten::_local_scalar_dense"
_READS = (READ_BY_A_LIBRARY, "aten::equal", "aten::allclose", "aten::_linalg_check_errors")
_KEEP_A_SUM = (
    "aten::clone",
    "aten::detach",
    "aten::_to_copy",
    "aten::add",
    "aten::view",
    "aten::stack",
    "aten::select",
)
_SUMS = ("aten::sum", "aten::count_nonzero", "aten::bincount", "aten::index_add", "aten::scatter_add")
_ALONG_AN_AXIS = {
    f"aten::{name}": 1
    for name in ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "flip", "_softmax", "_log_softmax")
}
_ALONG_AN_AXIS |= {"aten::roll": 2, "aten::topk": 2}
"""They mix the entries, and but for the last keep the shape. Each has the place of the argument that names its axes."""
_LOSSES = dict.fromkeys(("aten::mse_loss", "aten::smooth_l1_loss", "aten::huber_loss"), 2)
_LOSSES |= dict.fromkeys(("aten::nll_loss_forward", "aten::nll_loss2d_forward", "aten::binary_cross_entropy"), 3)
_LOSSES["aten::binary_cross_entropy_with_logits"] = 4
"""Each has the place of its `reduction`."""
_CAPS = ("aten::clamp_max", "aten::minimum", "aten::fmin")
_CLAMPS = ("aten::clamp", "aten::maximum", "aten::fmax", *_CAPS)
_ADD_UP = ("aten::sum", "aten::mean", "aten::mv", "aten::index_add", "aten::scatter_add", "aten::scatter_reduce")

Place = tuple[int, int]
"""The number of an operation, and that of one of its results."""


class Operation(NamedTuple):
    name: str
    given: list[torch.Size]
    made: list[torch.Size]
    number: Any
    """What its last operand has decided: a value that is read, a divisor, how many entries a mask has chosen, or the
    length of the longest sequence."""
    site: int
    """Stands for the place in the code, with those of all its callers."""
    origins: Sequence[Place | None] = ()
    moved_axes: Sequence[int] = ()
    has_a_zero: torch.Tensor | bool = False
    is_learned: bool = False
    """Whether its result depends on a parameter."""
    is_by_the_user: bool = False
    have_gradients: Sequence[bool] = ()
    """For each operand."""
    is_smooth: bool = False
    """Whether its result would have a gradient, if nothing were detached."""
    use: guards.Use | None = None
    """What the user's code does with the value that it reads, or with the rows that it selects."""
    line: keeping.Line | None = None
    """Of the user's code that reads."""
    callers: Sequence[CodeType] = ()
    is_a_mean: bool = False
    would_cut_off_rows: bool = False
    constant: object = None
    """Its last argument, if that is a number: what it compares with, or the target that a cross-entropy ignores."""
    bounded: Sequence[Any] = ()
    """The single number that it clamps, and the bounds."""
    has_one_fraction: bool = False
    """Whether it brings fractions from Python that are all the same."""
    is_an_accuracy: bool = False
    """The quotient in torchmetrics' function for that."""


class Trace:
    """It keeps no activation alive."""

    def __init__(self, *, is_whole: bool, is_trained: bool = True) -> None:
        """Of a run on a part of the samples, only the names, the shapes and the numbers are needed."""
        self.operations: list[Operation] = []
        self.has_gradient_hooks = False
        """Or an `autograd.Function`, by which a layer's hooks also run."""
        self.has_a_function_of_a_number = False
        """An `autograd.Function`, whose backward pass may give that number a gradient of its own."""
        self.has_changed_a_gradient = False
        """By a hook in the backward pass. A clamp would act on other values in a part than in the batch."""
        self.uses_a_gradient = False
        """That of a weight, as `zero_grad` does. A part would find other ones than the batch."""
        self.ends: list[Place] = []
        """Of the loss, or of a layer's outputs. An evaluation has none."""
        self.caller: FrameType | None = None
        """While a function of torch runs that the user's own code has called."""
        self.site = 0
        self.callers: Sequence[CodeType] = ()
        self.lists: dict[int, tuple[int, CodeType, list[Any]]] = {}
        """By their ids: what `tolist` has made for one taker, with the number of that read and the code it was in."""
        self.handed_back: set[int] = set()
        """The reads whose list that function has given to torch as it was, as the lengths of sequences do."""
        self._is_whole, self._is_trained, self._origins = is_whole, is_trained, WeakIdKeyDictionary()

    def note_node(self, node: Any) -> None:
        """Of the autograd graph."""
        if internals.is_custom(node):
            self.has_gradient_hooks = True
            self.has_a_function_of_a_number |= 1 in internals.input_sizes(node)

    def end_with(self, results: Iterable[torch.Tensor]) -> None:
        self.ends = self.places_of(results)

    def places_of(self, results: Iterable[torch.Tensor]) -> list[Place]:
        return list(filter(None, map(self._origins.get, results)))

    def behind(self, numbers: Iterable[int]) -> set[int]:
        """Those operations, and the ones that have led to them."""
        found = set(numbers)
        for number in range(max(found, default=-1), -1, -1):
            if number in found:
                found.update(at for at, _ in filter(None, self.operations[number].origins))
        return found

    def behind_values(self, values: Sequence[Any]) -> set[int]:
        """A number in Python may come from any value that was read."""
        numbers = [number for number, _ in self.places_of(tensors_in(values))]
        if any(isinstance(each, float) for each in values):
            numbers += [number for number, each in enumerate(self.operations) if each.name in (READ, *_READS)]
        return self.behind(numbers)

    def has_a_cross_entropy_behind(self, values: Sequence[Any]) -> bool:
        """One that is a mean."""
        found = (self.operations[number] for number in self.behind_values(values))
        return any(each.name.startswith(CROSS_ENTROPY) and each.number is not None for each in found)

    def is_a_plain_sum(self, value: Any) -> bool:
        """Whether nothing has been done to it since. A whole number in Python is told by its value."""
        origins: Sequence[Place | None] = self.places_of(tensors_in([value]))
        if type(value) is int:
            origins = [each.origins[0] for each in self.operations if each.name == READ and each.number == value]
        return bool(origins) and all(map(self._is_a_sum, origins))

    def _is_a_sum(self, origin: Place | None) -> bool:
        if origin is None:
            return False
        operation = self.operations[origin[0]]
        return operation.name in _SUMS or (
            operation.name in _KEEP_A_SUM and all(map(self._is_a_sum, operation.origins))
        )

    def add(self, name: str, args: Sequence[Any], result: Any) -> None:
        takes_only_the_form = name.endswith("_like") or name.startswith("aten::new_")
        given, made = [] if takes_only_the_form else tensors_in(args), tensors_in([result])
        if name in _READS and guards.can_change_the_result(self.caller):
            name = READ
        elif name == "aten::pow" and type(args[1]) in (int, float) and args[1] == -1:
            name = "aten::reciprocal"
        elif name == "aten::bincount" and not any(args[2:]):
            name = COUNTS_OF_ANY_LENGTH
        elif name == "aten::all" and _is_within(torchmetrics_internals.GUESSES_AT_LOGITS):
            name = A_GUESS_IN_A_FUNCTION
        number = _number_of(name, args, given, result)
        operation = Operation(name, _shapes_of(given), _shapes_of(made), number, self.site)
        self.operations.append(self._in_detail(operation, args, given, made) if self._is_whole else operation)

    def _in_detail(
        self, operation: Operation, args: Sequence[Any], given: list[torch.Tensor], made: list[torch.Tensor]
    ) -> Operation:
        for hooks in filter(None, map(internals.hooks_of_an_activation, given)):
            self.has_gradient_hooks = True
            hooks |= {key: partial(self._run_hook, hook) for key, hook in hooks.items()}
        name, origins = operation.name, list(map(self._origins.get, given))
        default = [-1] if name == "aten::topk" else []
        axes = _flat(args[at : at + 1] or default) if given and (at := _ALONG_AN_AXIS.get(name)) else []
        has_a_zero = bool(given and made) and self._may_be_a_term(name, given, made[0]) and ~made[0].all()
        has_a_weight = any(map(_is_a_weight, given))
        is_learned = has_a_weight or any(map(self.is_learned, origins))
        is_smooth = bool(made) and made[0].is_floating_point() and (has_a_weight or any(map(self.is_smooth, origins)))
        for number, each in enumerate(made):
            self._origins[each] = len(self.operations), number
            if name.endswith("_") and (base := internals.base_of(each)) is not None:  # as in `terms[0] = loss`
                self._origins[base] = len(self.operations), number
        return Operation(
            *operation[:5],
            origins=origins,
            moved_axes=axes,
            has_a_zero=has_a_zero,
            is_learned=is_learned,
            is_by_the_user=self.caller is not None,
            have_gradients=[each.requires_grad for each in given],
            is_smooth=is_smooth,
            use=self._use_of(operation),
            callers=self.callers,
            line=(self.caller.f_code.co_filename, self.caller.f_lineno) if self.caller and name == READ else None,
            is_a_mean=name == "aten::mean"
            or (name in _LOSSES and _flat(args[_LOSSES[name] :])[:1] in ([], [_AS_A_MEAN])),
            would_cut_off_rows=name == "aten::slice" and _would_cut_off_rows(*args),
            has_one_fraction=name == FROM_PYTHON and made[0].is_floating_point() and len(made[0].unique()) == 1,
            is_an_accuracy=name in QUOTIENTS and _is_within(torchmetrics_internals.DIVIDES_BY_THE_SAMPLES),
            constant=args[-1] if args and type(args[-1]) in (int, float) else None,
            bounded=_bounded_in(name, args) if name.startswith(_CLAMPS) and made and made[0].numel() == 1 else (),
        )

    def _use_of(self, operation: Operation) -> guards.Use | None:
        if operation.name == READ:
            return guards.use_in(self.caller, is_a_flag=isinstance(operation.number, bool))
        return guards.Use.MEASURED if operation.name in SELECTIONS and guards.is_measured(self.caller) else None

    def is_smooth(self, origin: Place | None) -> bool:
        return origin is not None and self.operations[origin[0]].is_smooth

    def is_learned(self, origin: Place | None) -> bool:
        return origin is not None and self.operations[origin[0]].is_learned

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


def _is_within(function: str) -> bool:
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(None))


def divisor_of(quotient: str, args: Sequence[Any]) -> Any:
    return args[0] if quotient == "aten::reciprocal" else args[1]


def _number_of(name: str, args: Sequence[Any], given: list[torch.Tensor], result: Any) -> Any:
    if name == READ:
        return False if result is None else result  # a check that has not raised
    if name == PADS_TO_THE_LONGEST:
        return args[1]
    if name.startswith(CROSS_ENTROPY) and args[3] == _AS_A_MEAN:
        return result[1]
    if name in SELECTIONS and given and (given[-1].dtype == torch.bool or name == "aten::nonzero"):
        return result.numel()
    if name in QUOTIENTS and type(divisor := divisor_of(name, args)) is torch.Tensor and given:
        is_a_count = 0 < divisor.numel() <= _MOST_DIVISORS and not (divisor.requires_grad or divisor.is_complex())
        return divisor if is_a_count else None
    return None


def _is_a_weight(tensor: torch.Tensor) -> bool:
    """The rehearsal of a call has plain copies of the trained ones."""
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _would_cut_off_rows(tensor: torch.Tensor, axis: int = 0, start: Any = None, end: Any = None, *_: Any) -> bool:
    """If there were more of them, as in `chosen[:capacity]` or `chosen[-capacity:]`."""
    return axis == 0 and (len(tensor) < (end or 0) < sys.maxsize or len(tensor) < -(start or 0))


def _bounded_in(name: str, args: Sequence[Any]) -> list[Any]:
    if name.startswith(_CAPS) or any(each is not None for each in args[2:]):  # the whole may reach what no part does
        return [math.inf]
    return [each.detach() if isinstance(each, torch.Tensor) else each for each in args if each is not None]


def _shapes_of(tensors: list[torch.Tensor]) -> list[torch.Size]:
    return [each.shape for each in tensors]


def _flat(values: Sequence[Any]) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, list | tuple) else (value,))]


def tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    return [each for each in _flat(values) if isinstance(each, torch.Tensor) and trees.is_dense(each)]
