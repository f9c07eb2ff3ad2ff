"""Small collectives on Python objects, through rank 0.

They do not use the process group, because here a wait can last for ever or be cut short from another thread, a dead
rank is noticed at once, no card is synchronised, and a rank can sit a round out.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lightning_tune_dp._ranks.transport import pickling
from lightning_tune_dp._ranks.transport.line import Line

T = TypeVar("T")
_Entry = tuple[bool, str, bytes]
"""Whether the rank waits for everyone, the name of its collective, and its value."""


class Channel:
    def __init__(self, rank: int, lines: Sequence[Line], receiver: pickling.Receiver) -> None:
        """`lines` lead from rank 0 to each other rank in order, or from another rank to rank 0."""
        self.rank = rank
        self.waiting = False
        self.while_sitting_out: Callable[[str], None] | None = None
        """Called with the name of each `gather_present` that others make while this rank waits in `gather`."""
        self._lines = lines
        self._receiver = receiver

    def gather(self, value: T, name: str = "") -> list[T]:
        """Every rank's value, once all have come here."""
        if not self._lines:
            return [value]
        message = self._pack(value)
        while True:
            entries = self._round((True, name, message))
            if all(waits for waits, _, _ in entries):
                _check_alike(entries, name)
                return [value if rank == self.rank else self._unpack(entry[2]) for rank, entry in enumerate(entries)]
            if self.while_sitting_out is not None:
                self.while_sitting_out(next(other for waits, other, _ in entries if not waits))

    def gather_present(self, value: T, name: str) -> dict[int, T]:
        """The values of the ranks that make this call too, without those that wait in `gather`."""
        if not self._lines:
            return {self.rank: value}
        entries = self._round((False, name, self._pack(value)))
        return {rank: self._unpack(message) for rank, (waits, _, message) in enumerate(entries) if not waits}

    def barrier(self) -> None:
        self.gather(None)

    def collect(self, value: T) -> list[T]:
        """On rank 0 every rank's value. The others get their own, and do not wait."""
        if self.rank and self._lines:
            self._lines[0].send(self._pack(value))
            return [value]
        return [value, *(self._unpack(self._receive(line)) for line in self._lines)]

    def broadcast(self, value: T) -> T:
        """The value of rank 0, which does not wait."""
        if self.rank and self._lines:
            received: T = self._unpack(pickle.loads(self._receive(self._lines[0]))[0][2])
            return received
        if self._lines:
            self._send_to_all([(True, "", self._pack(value))])
        return value

    def detach(self) -> None:
        """From now on act as if alone, so that code which cleans up after an error waits for nobody."""
        self._lines = ()

    def _round(self, entry: _Entry) -> list[_Entry]:
        entries: list[_Entry]
        if self.rank:
            self._lines[0].send_object(entry)
            entries = pickle.loads(self._receive(self._lines[0]))
        else:
            entries = [entry, *(pickle.loads(self._receive(line)) for line in self._lines)]
            self._send_to_all(entries)
        return entries

    def _send_to_all(self, entries: list[_Entry]) -> None:
        message = pickle.dumps(entries)
        for line in self._lines:
            line.send(message)

    def _receive(self, line: Line) -> bytearray:
        self.waiting = True
        try:
            return line.receive()
        finally:
            self.waiting = False

    def _pack(self, value: Any) -> bytes:
        return b"" if value is None else pickling.dumps(value, self._receiver.classes)

    def _unpack(self, message: Any) -> Any:
        return pickling.loads(message, self._receiver) if message else None


def _check_alike(entries: list[_Entry], own_name: str) -> None:
    if any(name != own_name for _, name, _ in entries):
        doing = ", ".join(f"rank {rank} in {name or 'none'}" for rank, (_, name, _) in enumerate(entries))
        raise RuntimeError(
            f"The ranks are in different collectives: {doing}. Every rank must make the same ones, so do not put "
            "`self.all_gather`, `trainer.save_checkpoint` or `trainer.log_dir` under `if trainer.is_global_zero`."
        )
