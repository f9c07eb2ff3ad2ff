"""How the program starts processes, such as a loader's workers. One that is not forked imports the script anew."""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from typing import NamedTuple

from lightning_tune_dp._upstream import set_for_a_while


class Spawning(NamedTuple):
    method: str | None
    """None for the default, which any lock sets. A script's `set_start_method` would then raise an error."""
    script: str | None
    module: str | None
    """The script's name after `python -m`."""

    @classmethod
    def capture(cls) -> "Spawning":
        main = sys.modules["__main__"]
        file, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
        method = multiprocessing.get_start_method(allow_none=True)
        is_chosen = method != multiprocessing.get_all_start_methods()[0]
        return cls(method if is_chosen else None, file and os.path.abspath(file), spec and spec.name)

    @contextmanager
    def adopted(self) -> Iterator[None]:
        """Where the script is missing, as on another machine, only a fork can know its classes."""
        main = sys.modules["__main__"]
        with ExitStack() as stack:
            if self.script is None or os.path.exists(self.script):
                stack.callback(multiprocessing.set_start_method, self.capture().method, force=True)
                multiprocessing.set_start_method(self.method, force=True)
                stack.enter_context(set_for_a_while(main, "__file__", self.script or main.__file__))
                stack.enter_context(set_for_a_while(main, "__spec__", self.module and ModuleSpec(self.module, None)))
            yield
