"""Whether trials that run side by side meet in a file, which they could not in the program as it was written.

A trial is stopped before it reads what a neighbour has written, or destroys what a neighbour needs. It runs again
alone, and so do the next ones, until two in a row would not have met. Plain values, with no Ray.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from lightning_tune_dp._log import log

_ONE_AT_A_TIME = (
    "Trial %d and another that runs beside it may both be using %s. Such trials start over, and trials go one at a "
    "time for as long as they share a file. To keep them side by side, put the trial's number or its values into the "
    "name: into `model_name` for darts, or into `dirpath` for Lightning's ModelCheckpoint."
)


class Use(Enum):
    READ = auto()
    READ_OF_UNKNOWN_ORIGIN = auto()
    """The file has changed while the trial ran, and the trial was not heard to write it. Native code may have."""
    WRITE = auto()
    REMOVAL = auto()
    BACKUP = auto()
    """What is older than the study has been moved there."""


class Clash(BaseException):
    """Ends an objective whose result will be thrown away. Its `except Exception` does not stop that."""


@dataclass(eq=False)
class Attempt:
    """One run of a trial's objective."""

    number: int
    neighbours: list["Attempt"] = field(default_factory=list)
    """All that have run at the same time."""
    read: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    kept: set[str] = field(default_factory=set)
    """What it has written and not removed."""
    unexplained: set[str] = field(default_factory=set)
    """What it is only presumed to have written."""
    backups: set[str] = field(default_factory=set)
    is_running: bool = True
    is_void: bool = False
    """It has been stopped, and what it has written counts for nothing."""
    clash: str = ""
    """The path for which it must run again."""

    def has_written(self, path: str) -> bool:
        return path in self.kept and path not in self.unexplained

    def meets(self, other: "Attempt") -> bool:
        """Whether it would have, side by side. Both may write a file that neither reads, such as a log."""
        return bool(self.read & other.changed or other.read & self.changed or other.kept & (self.changed - self.kept))


class Clashes:
    def __init__(self) -> None:
        self._running: list[Attempt] = []
        self._users: defaultdict[str, set[Attempt]] = defaultdict(set)
        self._folders: set[str] = set()
        """Those in which attempts have clashed."""
        self._last_alone: Attempt | None = None
        self._calm_needed = 0
        """How many more trials must go by without meeting the one before them."""
        self._rounds = 0
        self._suspects_native_code = self._trusts_native_code = False

    @property
    def go_one_at_a_time(self) -> bool:
        return self._calm_needed > 0

    def begin(self, number: int) -> Attempt:
        attempt = Attempt(number, list(self._running))
        for other in self._running:
            other.neighbours.append(attempt)
        self._running.append(attempt)
        return attempt

    def note(self, attempt: Attempt, use: Use, path: str) -> None:
        """Sets the `clash` of each attempt that must not go on."""
        others = attempt.neighbours
        if use is Use.BACKUP:
            attempt.backups.add(path)
            return
        if use in (Use.WRITE, Use.REMOVAL):
            readers = [each for each in others if each.is_running and path in each.read]
            for each in readers:  # `torch.save` is heard only once it has begun
                self._spoil(each, path)
            # Two ModelCheckpoints that look for a free name at the same time find the same one.
            is_needed = use is Use.REMOVAL or path.endswith(".ckpt")
            if readers or (is_needed and any(each.is_running and path in each.kept for each in others)):
                self._spoil(attempt, path)
        elif writers := [each for each in others if path in each.changed]:
            self._spoil(attempt, path)
            for each in writers:
                if each.is_running and path in each.unexplained:  # what it has read may have been this trial's
                    self._spoil(each, path)
        elif use is Use.READ_OF_UNKNOWN_ORIGIN and others and not self._trusts_native_code:
            self._suspects_native_code = True
            self._spoil(attempt, path)
        self._users[path].add(attempt)
        if use in (Use.READ, Use.READ_OF_UNKNOWN_ORIGIN):
            attempt.read.add(path)
        if use is Use.READ_OF_UNKNOWN_ORIGIN:
            attempt.unexplained.add(path)
        if use is not Use.READ:
            attempt.changed.add(path)
            (attempt.kept.discard if use is Use.REMOVAL else attempt.kept.add)(path)

    def note_error(self, attempt: Attempt, error: BaseException) -> None:
        """Nothing is heard of a look at whether a path exists, whose answer a neighbour can outdate."""
        if attempt.neighbours and isinstance(error, FileExistsError | FileNotFoundError):
            self._spoil(attempt, str(error.filename or "a file"))

    def _spoil(self, attempt: Attempt, path: str) -> None:
        """Each new round of trials that run alone is twice as long, since a clash costs the trials that it meets."""
        if not self.go_one_at_a_time:
            log.warning(_ONE_AT_A_TIME, attempt.number, path)
        attempt.clash, self._last_alone = attempt.clash or path, None
        self._folders |= {os.path.join(os.path.dirname(path), "")} if os.path.isabs(path) else set()
        self._rounds += not self.go_one_at_a_time
        self._calm_needed = 2 ** (self._rounds - 1)

    def end(self, attempt: Attempt, *, is_complete: bool) -> None:
        self._running.remove(attempt)
        for path in attempt.backups if attempt.is_void else ():  # it would be cleared away, or written over
            with suppress(OSError):
                os.rename(path, kept := f"{path}.{time.strftime('%Y%m%d-%H%M%S')}")
                log.warning("Trial %d starts over. What it had moved to %s is kept as %s.", attempt.number, path, kept)
        was_alone, attempt.is_running, attempt.neighbours = not attempt.neighbours, False, []
        if self.go_one_at_a_time and was_alone and is_complete:
            if self._last_alone is not None:
                has_met = attempt.meets(self._last_alone)
                self._calm_needed = 2 ** (self._rounds - 1) if has_met else self._calm_needed - 1
            self._last_alone = attempt
            if not self.go_one_at_a_time:
                self._trusts_native_code = self._suspects_native_code
                log.info("The last trials have shared no file, so the next run side by side again.")

    def clear_away(self, created: Iterable[str], by_others: Iterable[str] = ()) -> None:
        """What a stopped attempt has made and only such have used, since the next may insist on a new name.

        Other stopped attempts' files go too in a folder where they have clashed, or half of a cache would pass for all.
        """
        folders = tuple(each for each in self._folders if not os.path.join(os.getcwd(), "").startswith(each))
        made = {*created, *(path for path in by_others if os.path.join(path, "").startswith(folders))}
        inside = [path for path in self._users if os.path.dirname(path) in made]
        made |= {path for path in inside if any(each.has_written(path) for each in self._users[path])}
        for path in sorted(made, reverse=True):
            if all(each.is_void for each in self._users[path]):
                with suppress(OSError):  # a folder that holds more
                    (os.rmdir if os.path.isdir(path) else os.remove)(path)
