"""Whether a module of the script empties or removes files as it is imported. Another rank would do that again."""

import os
import sys
import tempfile
import traceback
from contextlib import AbstractContextManager
from typing import Any

from lightning_tune_dp._ranks.process import auditing
from lightning_tune_dp._ranks.process.ownership import PYTHON, library_of


class ImportWrites:
    def __init__(self) -> None:
        self.module = ""

    def watched(self) -> AbstractContextManager[None]:
        return auditing.heard(
            dict.fromkeys(("os.remove", "os.rename", "shutil.rmtree"), self._hear) | {"open": self._hear_open}
        )

    def _hear_open(self, path: Any, mode: object, flags: int) -> None:
        if flags & os.O_TRUNC and not isinstance(path, int) and path != os.devnull:
            self._hear(path)

    def _hear(self, path: Any, *_: object) -> None:
        """Locks, caches and temporary files are their libraries' own affair."""
        for frame, _line in traceback.walk_stack(sys._getframe()):
            library, name = library_of(frame.f_code.co_filename), frame.f_globals.get("__name__", "__main__")
            if library not in (None, PYTHON, "lightning_tune_dp") or name == "tempfile":
                return
            if frame.f_code.co_name == "<module>":
                is_temporary = str(path).startswith(os.path.join(tempfile.gettempdir(), tempfile.gettempprefix()))
                if library is None and name != "__main__" and not is_temporary:
                    self.module = self.module or name
                return
