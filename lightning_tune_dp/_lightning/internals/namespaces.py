"""`lightning.pytorch` and `pytorch_lightning`: two sets of classes of the same shape. Annotations name the first."""

import importlib
from typing import Any

from lightning.pytorch import LightningModule, Trainer

__all__ = ["LightningModule", "Trainer", "namespace_of"]


def namespace_of(obj: object) -> Any:
    """The package that the object's class comes from."""
    legacy = any(cls.__module__.startswith("pytorch_lightning.") for cls in type(obj).__mro__)
    return importlib.import_module("pytorch_lightning" if legacy else "lightning.pytorch")
