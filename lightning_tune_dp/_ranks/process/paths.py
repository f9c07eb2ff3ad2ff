"""One name for a file, however a program has spelled its path."""

import os
from pathlib import Path
from typing import Any


def located(path: Any, folder: int | None = None) -> str:
    """With links followed up to its last part. `folder` is the descriptor that a relative path starts from."""
    start = "" if folder is None or folder < 0 else f"/proc/self/fd/{folder}"
    full = Path(start, os.fsdecode(path))
    return os.path.normpath(os.path.join(os.path.realpath(full.parent), full.name))
