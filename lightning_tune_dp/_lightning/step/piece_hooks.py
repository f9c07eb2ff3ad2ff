"""The user's hooks around a batch that runs in pieces. Those that do not look at the batch run once, as ever.

A hook before the step that does look at it runs for each piece, and one after the step is given the pieces joined.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from lightning_tune_dp._lightning.effects import user_code
from lightning_tune_dp._lightning.internals.evaluation import in_hook
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._lightning.notices import Notices
from lightning_tune_dp._upstream import Seam

WHAT_CAN_BE_JOINED = (
    "Pieces are joined where they are made of the loss, logged means, and arrays or lists of which just one axis has "
    "the piece's size. If a second axis has, choose another `micro_batch_size`."
)
_WRITER = "write_on_batch_end"
Arguments = Callable[[Any, bool, bool], list[tuple[Any, Any]]]
"""From the outputs, and whether the hook reads them and the batch, to the outputs and the batch for each call."""


class _Postponed(NamedTuple):
    name: str
    hook: Callable[..., Any]
    arguments: tuple[Any, ...]
    batch_at: int


class PieceHooks:
    def __init__(self, trainer: Trainer, notices: Notices) -> None:
        self.read_the_batch: set[str] = set()
        self.read_the_outputs: set[str] = set()
        """The stages in which a hook after the step does."""
        self._trainer, self._notices = trainer, notices
        self._postponed: list[_Postponed] = []
        self._arguments: Arguments | None = None

    def attach(self, stack: ExitStack) -> None:
        module = self._trainer.lightning_module
        for owner in (module, *callbacks_of(self._trainer)):
            first = 0 if owner is module else 2  # after the Trainer and the module
            for stage in ("train", "validation", "test", "predict"):
                start, end = f"on_{stage}_batch_start", f"on_{stage}_batch_end"
                if _reads(owner, start, first):
                    stack.enter_context(Seam(owner, start).wrapped(partial(self._postpone, start, first)))
                writes = stage == "predict" and hasattr(owner, _WRITER)
                outputs = _reads(owner, end, first) or (writes and _reads(owner, _WRITER, 2))
                batch = _reads(owner, end, first + 1) or (writes and _reads(owner, _WRITER, 4))
                self.read_the_outputs |= {stage} if outputs else set()
                self.read_the_batch |= {stage} if batch else set()
                if outputs or batch:
                    call = partial(self._call_at_the_end, f"{type(owner).__name__}.{end}", first, outputs, batch)
                    stack.enter_context(Seam(owner, end).wrapped(call))

    @contextmanager
    def of_a_batch(self, arguments: Arguments) -> Iterator[None]:
        self._arguments = arguments
        try:
            yield
        finally:
            self._arguments, self._postponed = None, []

    def _postpone(self, name: str, batch_at: int, hook: Callable[..., Any], *args: Any) -> Any:
        if self._arguments is None:
            return hook(*args)
        self._postponed.append(_Postponed(name, hook, args, batch_at))
        return None

    def start_piece(self, batch: Any) -> None:
        for name, hook, args, at in self._postponed:
            with in_hook(self._trainer, name):
                answer = hook(*args[:at], batch, *args[at + 1 :])
            if name == "on_train_batch_start" and isinstance(answer, int) and answer == -1 and at == 0:
                raise RuntimeError(
                    "`on_train_batch_start` has returned -1, but since it looks at the batch it runs for each piece, "
                    "when the step has begun. Decide without `batch`, or set `trainer.should_stop`."
                )

    def _call_at_the_end(self, name: str, at: int, outputs: bool, batch: bool, hook: Any, *args: Any) -> None:
        calls = [args[at : at + 2]] if self._arguments is None else self._arguments(args[at], outputs, batch)
        if len(calls) > 1:
            self._notices.warn(
                name,
                f"`{name}` runs for each piece and not once for the batch, because the pieces' outputs or batches "
                f"cannot be joined. {WHAT_CAN_BE_JOINED}",
            )
        for pair in calls:
            hook(*args[:at], *pair, *args[at + 2 :])


def _reads(owner: object, name: str, position: int) -> bool:
    return user_code.own_hook(owner, name) is not None and user_code.reads_argument(getattr(owner, name), position)
