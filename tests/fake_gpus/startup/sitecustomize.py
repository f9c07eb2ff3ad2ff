"""Runs in every Python process of a run. Most never import torch, so the work waits for that import."""

import os
import sys
from contextlib import suppress
from importlib.machinery import PathFinder, SourceFileLoader


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        import fake_cuda

        fake_cuda.plug_in()


class TorchFinder:
    @staticmethod
    def find_spec(fullname, path=None, target=None):
        spec = PathFinder.find_spec(fullname, path) if fullname == "torch" else None
        if spec and spec.origin:
            spec.loader = TorchLoader(fullname, spec.origin)
        return spec


if os.environ.get("FAKE_GPUS_LOG"):
    sys.meta_path.insert(0, TorchFinder)
with suppress(ImportError):  # this file hides the tests' own
    import lean_imports  # noqa: F401
