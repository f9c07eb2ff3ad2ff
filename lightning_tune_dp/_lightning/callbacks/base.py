"""A base for callbacks that serve both Lightning packages."""

from typing import Any

import lightning.pytorch
import pytorch_lightning

from lightning_tune_dp._lightning.internals.namespaces import Trainer

_LegacyCallback: Any = pytorch_lightning.Callback  # of the same shape, but annotations name the other


class Callback(lightning.pytorch.Callback, _LegacyCallback):  # type: ignore[misc]
    def __getstate__(self) -> dict[str, Any]:
        """Lightning gives each callback the model's `log` methods, which would take the model along."""
        return {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}


def describe_logged(trainer: Trainer) -> str:
    names = ", ".join(map(repr, sorted(trainer.callback_metrics)))
    return f"the model has logged {names or 'nothing'}"
