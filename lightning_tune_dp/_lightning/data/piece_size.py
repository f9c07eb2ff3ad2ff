"""The size of the pieces in one call: the user's number, or the largest that has been found to fit."""

import math

WHOLE = 2**62
"""The size that leaves any batch in one piece."""


class PieceSize:
    def __init__(self, micro_batch_size: int | str, found: dict[str, int], *, is_imposed: bool = False) -> None:
        """`found` is the strategy's, and outlasts the call. Imposed pieces must not change the answer."""
        self.is_imposed = is_imposed
        self.is_automatic = micro_batch_size == "auto"
        self.found = found
        self.largest = 0
        """The samples of the largest piece that has been trained on at the current size."""
        self._given = None if self.is_automatic else int(micro_batch_size)

    def size(self, *, training: bool) -> int | None:
        """None for each rank's whole slice. Evaluation needs less memory, so it does not make training's smaller."""
        sizes = [size for loop, size in self.found.items() if loop == "training" or not training]
        return min(sizes, default=None) if self._given is None else self._given

    def smaller_than(self, samples: int, smallest: int, *, training: bool) -> int | None:
        """The size to try after a piece of that many samples has not fitted. None if there is none."""
        size = max(math.ceil(samples / 2), smallest)
        return size if size < min(samples, self.size(training=training) or WHOLE) else None

    def shrink(self, size: int, *, training: bool) -> None:
        self.learn({"training" if training else "evaluation": size})

    def learn(self, found: dict[str, int]) -> None:
        for loop, size in found.items():
            self.found[loop] = min(size, self.found.get(loop, WHOLE))

    @property
    def size_to_report(self) -> int | None:
        """Given as `micro_batch_size`, it fits in both loops."""
        sizes = filter(None, (self.size(training=False), None if self.size(training=True) else self.largest))
        return min(sizes, default=None)
