"""Hearing `torch.save`, which opens a path in native code and so raises no audit event."""

import os
import traceback
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch

_AHEAD_OF_TORCHS_OWN = -7_000


def on_saving_to_a_path(listener: Callable[[Any], None]) -> None:
    """For good. torch asks each registered tagger about each tensor that it saves, and ours never has an answer."""

    def tagger(_: object) -> None:
        for frame, _ in islice(traceback.walk_stack(None), 8):
            if frame.f_code.co_name == "save" and frame.f_globals is vars(torch.serialization):
                if isinstance(target := frame.f_locals["f"], str | os.PathLike):
                    listener(target)
                return

    torch.serialization.register_package(_AHEAD_OF_TORCHS_OWN, tagger, lambda *_: None)
