"""Pickling the objective."""

import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import optuna
from ray import cloudpickle

from lightning_tune_dp._optuna import stand_ins
from lightning_tune_dp._optuna.messages import STUDY
from lightning_tune_dp._optuna.slot_actor import Job
from lightning_tune_dp._ranks.transport.faithful import is_a_generator
from lightning_tune_dp._ranks.transport.module_globals import Variables
from lightning_tune_dp._tune.early_imports import ImportNoter
from lightning_tune_dp._tune.request import Request
from lightning_tune_dp._tune.trainable import Trainable

_ALLOWED_BY_TORCH = ("torch.distributed", "torch.nested", "torch._dynamo")


def pack(
    objective: Callable[..., Any], study: optuna.Study, request: Request, imports: Sequence[str]
) -> tuple[bytes, list[Any]]:
    """The pickle of a `Trainable`, and the classes and functions that it holds by value.

    Each rank loads `imports` as it starts, besides the modules that the objective refers to.
    """
    code: list[Any] = []
    generators: list[Any] = []

    class Pickler(ImportNoter):
        shares_modules = True

        def reducer_override(self, obj: Any) -> Any:
            if obj is study:  # a copy would know nothing of later trials, and its `stop` would stop nothing
                return stand_ins.named, (STUDY,)
            if type(obj) is Variables:
                self.imports |= dict.fromkeys(imports)
                sent = self.memo.copy() | {id(study): (0, study)}
                return obj.beside(sent, [name.partition(":")[0] for name in self.imports])
            reduction = super().reducer_override(obj)
            if isinstance(obj, type | FunctionType) and reduction is not NotImplemented:
                code.append(obj)
            elif is_a_generator(obj):
                generators.append(obj)
            return reduction

    try:
        job = Job(objective, _safe_globals(), Variables(), code, generators)
        return cloudpickle.dumps(Trainable(job, request, Pickler)), code
    except Exception as error:
        raise TypeError(
            f"Cannot send the objective to the trials' processes: {error}. All that it refers to is pickled with it. "
            "Make open files, connections and locks inside the objective. "
            "`ray.util.inspect_serializability(objective)` finds them."
        ) from error


def _safe_globals() -> list[Any]:
    """What the program has allowed `torch.load` to build. torch adds its own as it is imported."""
    allowed = sys.modules["torch"].serialization.get_safe_globals() if "torch" in sys.modules else []
    return [each for each in allowed if not getattr(each, "__module__", "").startswith(_ALLOWED_BY_TORCH)]
