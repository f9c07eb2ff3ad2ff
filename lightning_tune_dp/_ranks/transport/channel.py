"""Small collectives on Python objects, through rank 0.

They do not use the process group, because here a wait can last for ever or be cut short from another thread, a dead
rank is noticed at once, no card is synchronised, and a rank can sit a round out.

Every message carries a tag. A *round* is a round trip in which all ranks take part, and its tag is what the rank is
doing: ranks that have fallen out of step get an error, never each other's values. A *post* goes one way, and nobody
waits to send it. Its tag is a topic and a serial number, under which it is kept until the receiver asks for it.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from lightning_tune_dp._ranks.transport import pickling
from lightning_tune_dp._ranks.transport.connections import Connection

T = TypeVar("T")
Serial = tuple[int, ...]


_SMALLEST_UNCOPIED = 4096
_PASSED = "rank 0's having passed a point"


class _Parcel(NamedTuple):
    """A pickle, and beside it the memory of its larger arrays. It is sent before that memory can change."""

    body: bytes = b""
    buffers: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Parcel, (self.body, tuple(map(pickle.PickleBuffer, self.buffers)))


class _Entry(NamedTuple):
    """One rank's part in a round."""

    operation: str
    name: str
    value: _Parcel

    @property
    def can_do_without_others(self) -> bool:
        return self.operation == "gather_present"


class _Post(NamedTuple):
    topic: Hashable
    serial: Serial
    value: _Parcel


class Channel:
    def __init__(self, rank: int, connections: Sequence[Connection], receiver: pickling.Receiver) -> None:
        """`connections` lead from rank 0 to each other rank in order, or from another rank to rank 0."""
        self.rank = rank
        self.waiting = False
        self.while_sitting_out: Callable[[str], None] | None = None
        """Called with the name of each `gather_present` that others make while this rank waits in another round."""
        self._connections = connections
        self._receiver = receiver
        self._posts: defaultdict[tuple[Connection, Hashable], dict[Serial, _Parcel]] = defaultdict(dict)
        self._intersections = self._topics = self._rounds = self._points = 0

    # Rounds

    def gather(self, value: T, name: str) -> list[T]:
        """Every rank's value, once all have come here."""
        return self._values(self._meet("gather", name, value), value)

    def collect(self, value: T, name: str) -> list[T]:
        """On rank 0 every rank's value. The others get their own alone."""
        entries = self._meet("collect", name, value if self.rank else None)
        return [value] if self.rank else self._values(entries, value)

    def broadcast(self, value: T, name: str) -> T:
        """The value of rank 0."""
        return self._values(self._meet("broadcast", name, None if self.rank else value), value)[0]

    def barrier(self, name: str) -> None:
        self._meet("barrier", name, None)

    def gather_present(self, value: T, name: str) -> dict[int, T]:
        """The values of the ranks that make this call too, without those that wait in another kind of round."""
        if not self._connections:
            return {self.rank: value}
        entries = self._round(_Entry("gather_present", name, _Parcel(self.pack(value))))
        present = {rank: entry for rank, entry in enumerate(entries) if entry.can_do_without_others}
        _check_alike(present)
        return {rank: self._open(entry.value) for rank, entry in present.items()}

    def _meet(self, operation: str, name: str, value: Any) -> list[_Entry]:
        """Repeats the round until every rank is in it."""
        if not self._connections:
            return []
        own = _Entry(operation, name, self._wrap(value))
        while True:
            entries = self._round(own)
            elsewhere = next((entry for entry in entries if entry.can_do_without_others), None)
            if elsewhere is None:
                _check_alike(dict(enumerate(entries)))
                return entries
            if self.while_sitting_out is not None:
                self.while_sitting_out(elsewhere.name)

    def _round(self, own: _Entry) -> list[_Entry]:
        self._rounds, self._points = self._rounds + 1, 0
        if self.rank:
            self._connections[0].send_object(own)
            entries: list[_Entry] = self._next_in_round(self._connections[0])
            return entries
        entries = [own, *map(self._next_in_round, self._connections)]
        self._send([entry._replace(value=_Parcel()) if entry.operation == "collect" else entry for entry in entries])
        return entries

    def _next_in_round(self, connection: Connection) -> Any:
        while (message := self._receive(connection)) is None:
            pass
        return message

    def _values(self, entries: list[_Entry], own: T) -> list[T]:
        return [own if rank == self.rank else self._open(entry.value) for rank, entry in enumerate(entries)] or [own]

    # Posts

    def new_topic(self) -> int:
        """A number that is the same on all ranks, if they ask in the same order."""
        self._topics += 1
        return self._topics

    def post(self, topic: Hashable, serial: Serial, value: Any) -> None:
        """From rank 0 to all others, or from another rank to rank 0."""
        if self._connections:
            self._send(_Post(topic, serial, self._wrap(value)))

    def take(self, topic: Hashable, serial: Serial) -> list[Any]:
        """That post from each rank that can send one here. Those with lower serial numbers are dropped unread."""
        self._drop_before(topic, serial)
        values = []
        for connection in self._connections:
            kept = self._posts[connection, topic]
            while serial not in kept:
                if any(other > serial for other in kept) or self._receive(connection) is not None:
                    raise RuntimeError(
                        f"The ranks have fallen out of step: rank {self.rank} waits for {topic} number {serial}, but "
                        "its sender has gone past that."
                    )
            values.append(self._open(kept.pop(serial)))
        return values

    def intersect(self, own: set[T], name: str) -> set[T]:
        """What all ranks have in their sets. A rank whose set is empty knows the answer, and waits for nobody."""
        self._intersections += 1
        serial = (self._intersections,)
        self._drop_before(name, serial)
        if self.rank:
            self.post(name, serial, own or None)  # None needs no pickling
        common = own.intersection(*(theirs or () for theirs in self.take(name, serial))) if own else own
        if not self.rank:
            self.post(name, serial, common or None)
        return common

    def follow_rank_0(self) -> None:
        """A barrier that any rank may leave out. Rank 0 never waits, and another until rank 0 is here or beyond."""
        self._points += 1
        self.post(_PASSED, serial := (self._rounds, self._points), None)
        if self.rank:
            self.take(_PASSED, serial)

    def _drop_before(self, topic: Hashable, serial: Serial) -> None:
        for connection in self._connections:
            kept = self._posts[connection, topic]
            for old in [other for other in kept if other < serial]:
                del kept[old]

    # Messages

    def detach(self) -> None:
        """From now on act as if alone, so that code which cleans up after an error waits for nobody."""
        self._connections = ()

    def _send(self, message: object) -> None:
        for connection in self._connections:
            connection.send_object(message)

    def _receive(self, connection: Connection) -> Any:
        """The next message if it belongs to a round. A post is put aside, and gives None."""
        self.waiting = True
        try:
            message = connection.receive_object()
        finally:
            self.waiting = False
        if not isinstance(message, _Post):
            return message
        if message.topic == _PASSED and not self.rank:  # in case it has left that point out
            connection.send_object(message)
        else:
            self._posts[connection, message.topic][message.serial] = message.value
        return None

    def _wrap(self, value: Any) -> _Parcel:
        buffers = []

        def is_copied(buffer: pickle.PickleBuffer) -> bool:
            if is_large := len(buffer.raw()) >= _SMALLEST_UNCOPIED:
                buffers.append(buffer)
            return not is_large

        if value is None:
            return _Parcel()
        return _Parcel(pickling.dumps(value, self._receiver.classes, is_copied, compact=True), tuple(buffers))

    def _open(self, parcel: _Parcel) -> Any:
        return pickling.loads(parcel.body, self._receiver, parcel.buffers) if parcel.body else None

    def pack(self, value: Any) -> bytes:
        return b"" if value is None else pickling.dumps(value, self._receiver.classes, compact=True)

    def unpack(self, message: bytes) -> Any:
        return pickling.loads(message, self._receiver) if message else None


def _check_alike(entries: dict[int, _Entry]) -> None:
    if len({(entry.operation, entry.name) for entry in entries.values()}) > 1:
        doing = ", ".join(f"rank {rank} in {entry.name} ({entry.operation})" for rank, entry in entries.items())
        raise RuntimeError(
            f"The ranks are in different collectives: {doing}. Every rank must make the same ones, so do not put "
            "`self.all_gather`, `strategy.broadcast` or a metric's `compute()` in a training step under "
            "`if trainer.is_global_zero`."
        )
