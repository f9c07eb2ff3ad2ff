"""What training has changed in the user's objects, which a Lightning checkpoint leaves out.

A resumed fit sets the switches again, such as `requires_grad`. Any other lost change is only named in a warning.
Setting it could be worse: a flag would say that a hook has been added or a dataset changed, and it has not.
"""

from collections.abc import Iterator
from typing import Any

from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.notices import Notices
from lightning_tune_dp._lightning.resume.marks import marks_of


class Attributes:
    """Made as the first epoch starts. What comes before runs again in a resumed fit, and may follow a new config."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._switches = self._read_switches()
        self._marks = marks_of(trainer) if trainer.is_global_zero else {}

    def capture(self) -> dict[str, Any]:
        """On rank 0."""
        switches = self._read_switches()
        return {
            "switches": switches,
            "switched": [name for name, value in switches.items() if self._switches.get(name) != value],
            "marks": {
                owner + name: mark
                for owner, marks in marks_of(self._trainer).items()
                if owner in self._marks
                for name, mark in marks.items()
                if self._marks[owner].get(name) != mark
            },
        }

    def take_up(self, captured: dict[str, Any], *, is_own: bool) -> None:
        """Another trial's config may have set the switches differently, so only what its training changed is taken."""
        wanted = set(captured["switches" if is_own else "switched"])
        for name, owner, switch in _switches_of(self._trainer):
            if name in wanted and getattr(owner, switch) != captured["switches"][name]:
                setattr(owner, switch, captured["switches"][name])
        if not (self._trainer.is_global_zero and captured["marks"]):
            return
        own = {owner + name: mark for owner, marks in marks_of(self._trainer).items() for name, mark in marks.items()}
        Notices(0).warn_of(
            [name for name, mark in captured["marks"].items() if own.get(name) != mark],
            "Training had changed {}, which the checkpoint does not hold. If later steps depend on that, this trial "
            "differs from an unbroken one: save it in `on_save_checkpoint` and set it in `on_load_checkpoint`.",
        )

    def _read_switches(self) -> dict[str, Any]:
        return {name: getattr(owner, switch) for name, owner, switch in _switches_of(self._trainer)}


def _switches_of(trainer: Trainer) -> Iterator[tuple[str, object, str]]:
    """What freezing a layer sets, and what a schedule of accumulation does."""
    yield "accumulate_grad_batches", trainer, "accumulate_grad_batches"
    for name, parameter in trainer.lightning_module.named_parameters():
        yield f"{name}.requires_grad", parameter, "requires_grad"
    for name, module in trainer.lightning_module.named_modules():
        for switch in ("training", *vars(module).keys() & {"track_running_stats"}):
            if hasattr(module, switch):  # a frozen TorchScript module has no mode
                yield f"{name}.{switch}", module, switch
