"""The command that a sweep searches: a script, and arguments of which some are ranges."""

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_tune_dp._scripts.sweep import ranges
from lightning_tune_dp._scripts.sweep.ranges import Range

_FLAG = re.compile(r"--?[A-Za-z_][^=\s]*")
_ASSIGNMENT = re.compile(r"([^=\s(]+=)(.*)", re.DOTALL)


@dataclass(frozen=True)
class Script:
    typed: str
    file: str
    module: str = ""

    @classmethod
    def of_file(cls, typed: str) -> "Script":
        if not (file := Path(typed).expanduser()).is_file():
            advice = "For a module, write `-m package.module`. The options of `sweep` go before the script."
            raise ValueError(f"There is no script {typed!r} in {os.getcwd()}. {advice}")
        return cls(typed, os.path.abspath(file))

    @classmethod
    def of_module(cls, name: str) -> "Script":
        """Found without an import, which would run the user's packages in this process."""
        first, *inner = name.split(".")
        spec = PathFinder.find_spec(first, [os.getcwd(), *sys.path]) or (find_spec(first) if first else None)
        for part in [*inner, "__main__"]:
            if spec is not None and spec.submodule_search_locations is not None:
                spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
            elif part != "__main__":
                spec = None
        if spec is None or not spec.has_location or spec.origin is None:
            raise ValueError(f"There is no module {name!r} that `python -m` could run in {os.getcwd()}.")
        return cls(name, spec.origin, name)

    @property
    def digest(self) -> str:
        return hashlib.sha256(Path(self.file).read_bytes()).hexdigest()


@dataclass(frozen=True)
class _Searched:
    name: str
    before: str
    """Such as "--lr=", or nothing if the range is the whole argument."""
    range: Range


class Command:
    def __init__(self, script: Script, arguments: Sequence[str]) -> None:
        self.script = script
        self.space: dict[str, Range] = {}
        self._arguments: list[str | _Searched] = []
        flag = ""
        for position, argument in enumerate(arguments, 1):
            assignment = _ASSIGNMENT.fullmatch(argument)
            before, text = assignment.groups() if assignment else ("", argument)
            if (found := ranges.parse(text)) is None:
                self._arguments.append(argument)
            else:
                name = self._unused((before or flag).strip("-+=") or f"argument_{position}")
                self.space[name] = found
                self._arguments.append(_Searched(name, before, found))
            flag = "" if before else argument if _FLAG.fullmatch(argument) else flag

    def _unused(self, name: str) -> str:
        """`--betas` has two values."""
        names = [name, *(f"{name}_{number}" for number in range(2, len(self.space) + 2))]
        return next(each for each in names if each not in self.space)

    def arguments_for(self, values: Mapping[str, Any]) -> list[str]:
        return [
            each if isinstance(each, str) else each.before + each.range.text_of(values[each.name])
            for each in self._arguments
        ]

    def to_type(self, values: Mapping[str, Any]) -> str:
        script = ["-m", self.script.module] if self.script.module else [self.script.typed]
        return shlex.join(["python", *script, *self.arguments_for(values)])

    def describe(self, values: Mapping[str, Any]) -> str:
        def shortly(name: str) -> str:
            is_long = isinstance(values[name], float) and not self.space[name].texts
            return f"{values[name]:.4g}" if is_long else self.space[name].text_of(values[name])

        return " ".join(f"{name}={shortly(name)}" for name in self.space if name in values)

    @property
    def outline(self) -> list[Any]:
        """The arguments, however their ranges were spelled."""

        def of(found: Range) -> list[Any]:
            return list(found.texts) or [getattr(found.distribution, name) for name in ("low", "high", "log", "step")]

        return [each if isinstance(each, str) else [each.before, of(each.range)] for each in self._arguments]
