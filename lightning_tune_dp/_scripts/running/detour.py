"""Where a path of the script's lies in a trial's folder."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from lightning_tune_dp._ranks.process.paths import located


class Detour(NamedTuple):
    folder: Path
    """The trial's."""
    home: str
    """The script's working directory. What lies outside it keeps its whole path within the folder."""

    def own(self, path: Any) -> str:
        if "://" in str(path) or Path(full := located(path)).is_relative_to(self.folder):
            return str(path)
        start = self.home if Path(full).is_relative_to(self.home) else "/"
        return os.path.normpath(self.folder / os.path.relpath(full, start))

    def origin_of(self, own: str) -> str:
        """Of a folder, if that exists."""
        inner = os.path.relpath(own, self.folder)
        found = (os.path.normpath(os.path.join(start, inner)) for start in (self.home, "/"))
        return next((each for each in found if os.path.isdir(each) and self.own(each) == own), own)
