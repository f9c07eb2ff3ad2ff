"""Sizes and switches that have been the same in every step so far. A rehearsal says nothing about their other values.

While every image has one box, a mean over boxes passes for a mean over samples, and so does one under a mask that has
never dropped a row. So the first step in which such a size changes is rehearsed, on the samples that have changed it.
"""

from collections.abc import Sequence, Set
from typing import Any

from lightning_tune_dp._lightning.effects.branches import Branches

Outline = set[tuple[str, Any]]
"""Names with values."""
_SWITCHES = (bool, int, float, type(None))


def switches_in(tables: Sequence[dict[str, Any]]) -> Outline:
    """Of attributes. A hook may turn a term or mixup on by a flag, or by a weight that was zero."""
    found = ((at, name, value) for at, table in enumerate(tables) for name, value in table.items())
    return {(f"{at}.{name} is {bool(value)}", None) for at, name, value in found if type(value) in _SWITCHES}


class Outlines:
    """Of the pieces of one stage, on one rank."""

    def __init__(self) -> None:
        self.branches = Branches()
        self._usual: dict[int, Outline] = {}
        self._varying: set[str] = set()

    def news_in(self, outline: Outline, samples: int) -> set[str]:
        return {name for name, _ in outline - self._usual.setdefault(samples, outline)} - self._varying

    def accept(self, names: Set[str]) -> None:
        """Once a rehearsal has seen them vary."""
        self._varying.update(names)
        self.branches.accept(names)
