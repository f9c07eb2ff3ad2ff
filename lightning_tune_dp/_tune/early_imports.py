"""The modules that a trial's function will need, so that all its ranks can import them side by side."""

import dis
import io
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from ray import cloudpickle

from lightning_tune_dp._ranks.transport.faithful import Faithful

_CAN_CHANGE_AN_IMPORT = {"environ", "putenv", "sys", "chdir", "load_dotenv"}
_BRANCHES = {*dis.hasjrel, *dis.hasjabs}


class ImportNoter(Faithful, cloudpickle.CloudPickler):
    """Its `imports` are names of modules, or "module:name" for `from module import name`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.imports: dict[str, None] = {}

    def reducer_override(self, obj: Any) -> Any:
        reduction = super().reducer_override(obj)
        if isinstance(obj, ModuleType):
            self.imports[obj.__name__] = None
        elif isinstance(obj, type | FunctionType) and reduction is NotImplemented:
            self.imports[obj.__module__] = None
        if isinstance(obj, FunctionType) and not (obj.__module__ or "").startswith(("ray.", "lightning_tune_dp.")):
            self.imports |= dict.fromkeys(_opening_imports(obj))
        return reduction


def _opening_imports(function: FunctionType) -> Iterator[str]:
    """Those that a call makes before its first branch, and before it touches the environment or `sys.path`."""
    module = ""
    for instruction in dis.get_instructions(function):
        if instruction.opcode in _BRANCHES:
            return
        if instruction.opname == "IMPORT_NAME":
            module = instruction.argval
            yield module
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}:{instruction.argval}"
        elif isinstance(instruction.argval, str) and instruction.argval in _CAN_CHANGE_AN_IMPORT:
            return
