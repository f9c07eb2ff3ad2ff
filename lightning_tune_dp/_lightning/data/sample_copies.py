"""Copies of samples for a `collate_fn`, which may `pop` from them or pad them in place."""

import copy
from collections import UserDict
from typing import Any

import numpy as np
import torch


def shallow(samples: Any) -> Any:
    if not isinstance(samples, list):
        return samples
    return [copy.copy(each) if isinstance(each, dict | list) else each for each in samples]


def deep(value: Any) -> Any:
    """`copy.deepcopy` would copy all of the table that a tensor is a row of."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.clone() if isinstance(value, torch.Tensor) else value.copy()
    if type(value) in (list, tuple):
        return type(value)([each if type(each) in (int, float, str) else deep(each) for each in value])
    if isinstance(value, dict | UserDict):
        own = copy.copy(value)
        for key, each in value.items():
            own[key] = deep(each)
        return own
    return value
