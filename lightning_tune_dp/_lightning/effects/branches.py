"""Branches of the user's own code that no step has taken yet. A rehearsal says nothing about them.

What stands under `if self.global_step > 500` may mix the inputs, and change no graph, size or attribute. Python's
tracing shows it. That makes Python half as fast, so a step is traced only while its code has such a branch.
"""

import dis
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from lightning_tune_dp._lightning.effects.flags import JUMPS
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.process.importing import without_collecting
from lightning_tune_dp._ranks.process.ownership import is_installed

_START = -1
"""In the place of an offset, for a function's being called at all."""
_Tracer = Callable[[FrameType, str, Any], Any]


class Branches:
    """Of one stage's steps, a layer's calls or a `collate_fn`. Their names are the same in every process."""

    def __init__(self) -> None:
        self._untaken: dict[CodeType, dict[int, str]] = {}
        self._taken: set[str] = set()
        self._of_libraries: set[str] = set()
        self._has_run = False

    @contextmanager
    def followed(self, before_one: Callable[[], None], *, is_rehearsed: bool) -> Iterator[set[str]]:
        """It gives those that are new, once it has ended. The first run's are not, since it follows a rehearsal."""
        if not (is_rehearsed or any(self._untaken.values())):
            yield set()
            return
        with self._traced(before_one if (has_run := self._has_run) else None) as found:
            yield found
        if not has_run:
            self.accept(found)
            found.clear()

    def entered(self) -> AbstractContextManager[set[str]]:
        """It gives all that have not been accepted."""
        return self._traced(None) if not self._has_run or any(self._untaken.values()) else nullcontext(set())

    @contextmanager
    def _traced(self, before_one: Callable[[], None] | None) -> Iterator[set[str]]:
        found: set[str] = set()

        def enter(name: str) -> None:
            if before_one is not None and not found:
                before_one()
            found.add(name)

        if sys.gettrace() is not None:  # a debugger's stays
            yield found
            return
        inspect.currentframe().f_trace_opcodes = True  # type: ignore[union-attr]  # or Python 3.12 reports none
        with without_collecting():  # or the user's finalizers would pass for branches, now here and now there
            sys.settrace(tracer := self._tracer(enter))
            try:
                yield found
            finally:
                if sys.gettrace() is tracer:
                    sys.settrace(None)
        self._has_run = True

    def accept(self, names: Set[str]) -> None:
        """Once a rehearsal has been held for them."""
        self._taken |= names
        for untaken in self._untaken.values() if names else ():
            for offset in [offset for offset, name in untaken.items() if name in names]:
                del untaken[offset]

    def _tracer(self, enter: Callable[[str], None]) -> _Tracer:
        of_libraries = self._of_libraries

        def on_call(frame: FrameType, *_: Any) -> _Tracer | None:
            return None if frame.f_code.co_filename in of_libraries else self._enter(frame, enter)

        return on_call

    def _enter(self, frame: FrameType, enter: Callable[[str], None]) -> _Tracer | None:
        code = frame.f_code
        if code.co_filename == torch_internals.FILE_THAT_COMPILES:  # which would take twice as long
            sys.settrace(None)
            return None
        if is_installed(code.co_filename):
            self._of_libraries.add(code.co_filename)
            return None
        if (untaken := self._untaken.get(code)) is None:
            untaken = self._untaken[code] = {at: name for at, name in _ways_in(code) if name not in self._taken}
        if not untaken:
            return None

        lines = {_lines_in(code).get(offset) for offset in untaken if offset != _START}

        def on_instruction(frame: FrameType, event: str, _: Any) -> _Tracer:
            if event == "line":  # single instructions cost ten times as much
                frame.f_trace_opcodes = frame.f_lineno in lines or None in lines
            elif frame.f_lasti in untaken:
                enter(untaken[frame.f_lasti])
            return on_instruction

        if _START in untaken:
            enter(untaken[_START])
        frame.f_trace, frame.f_trace_opcodes = on_instruction, True
        return on_instruction


@lru_cache(maxsize=1024)
def _ways_in(code: CodeType) -> list[tuple[int, str]]:
    """Where each branch begins, with a name. One that only raises an error cannot change a result."""
    steps = list(dis.get_instructions(code))
    places = {step.offset: at for at, step in enumerate(steps)}
    sides = set()
    for at, step in enumerate(steps):
        is_a_condition = step.opcode in JUMPS and "_IF_" in step.opname
        latest = " ".join(each.opname for each in steps[max(at - 2, 0) : at + 1])
        if step.opname == "FOR_ITER" or (is_a_condition and "EXC_MATCH" in latest):  # a loop's body, or a handler
            sides.add(at + 1)
        elif is_a_condition and "EXC" not in latest:  # each `with` has such a one
            sides |= {at + 1, places[step.argval]}
    offsets = [steps[side].offset for side in sides if not _only_raises(steps[side:])]
    function = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}:{code.co_name}"
    return [(offset, f"{function}:{offset}") for offset in (_START, *offsets)]


@lru_cache(maxsize=1024)
def _lines_in(code: CodeType) -> dict[int, int | None]:
    return {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}


def _only_raises(steps: list[dis.Instruction]) -> bool:
    ends = (step for step in steps if step.opcode in JUMPS or step.opname.startswith(("RETURN", "RAISE", "RERAISE")))
    return "RAISE" in next(ends).opname
