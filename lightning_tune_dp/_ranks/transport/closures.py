"""cloudpickle gives each function cells of its own, so that a `nonlocal` variable would arrive as several."""

from collections.abc import Container
from functools import cached_property
from types import CellType, FunctionType
from typing import Any


class SharingCells:
    """Goes before a pickler of cloudpickle's among a class's bases."""

    known: Container[int] = ()
    """The ids of cells that the receiver has already, and that `persistent_id` names."""

    @cached_property
    def _empty_cells(self) -> dict[int, tuple[CellType, CellType]]:
        return {}

    def reducer_override(self, obj: Any) -> Any:
        reduction = super().reducer_override(obj)  # type: ignore[misc]
        if type(obj) is not FunctionType or reduction is NotImplemented or not obj.__closure__:
            return reduction
        make, (*arguments, _), *rest = reduction  # the function is made with empty cells, which its state then fills
        return make, (*arguments, tuple(map(self._cell_for, obj.__closure__))), *rest

    def _cell_for(self, cell: CellType) -> CellType:
        return cell if id(cell) in self.known else self._empty_cells.setdefault(id(cell), (cell, CellType()))[1]
