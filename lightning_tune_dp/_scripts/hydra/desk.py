"""What the caller keeps for its jobs. A job calls these methods there, through `ask`."""

import sys
from dataclasses import dataclass, field
from typing import Any

from hydra.core.utils import JobReturn
from omegaconf import DictConfig

from lightning_tune_dp._optuna import stand_ins


@dataclass
class Desk:
    callbacks: list[Any]
    configs: list[DictConfig] = field(default_factory=list)
    returns: dict[int, JobReturn] = field(default_factory=dict)
    _borrower: int | None = None

    def config_of(self, job: int) -> DictConfig:
        self.leave(job)  # it may be running for the second time
        return self.configs[job]

    def hand_in(self, job: int, result: JobReturn) -> None:
        self.returns[job] = result

    def show(self, stream: str, text: str) -> None:
        print(text, end="", file=getattr(sys, stream), flush=True)

    def borrow(self, job: int, callback: int) -> dict[str, Any] | None:
        """The attributes of a callback, or None while another job has some."""
        if self._borrower is not None:
            return None
        self._borrower = job
        return dict(vars(self.callbacks[callback]))

    def give_back(self, callback: int, changed: dict[str, Any]) -> None:
        vars(self.callbacks[callback]).update(changed)

    def leave(self, job: int) -> None:
        if self._borrower == job:
            self._borrower = None


current = Desk([])


def ask(method: str, *arguments: Any) -> Any:
    return stand_ins.in_the_caller(_answer, method, *arguments)


def _answer(method: str, *arguments: Any) -> Any:
    return getattr(current, method)(*arguments)
