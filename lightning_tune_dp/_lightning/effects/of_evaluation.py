"""What evaluation steps leave behind. Each batch has run on one rank, as if no other had run before it.

That gives one device's result unless a batch has read something that an earlier batch on another rank has written.
Stand-ins and tripwires tell that of containers and attributes. Whatever else has changed counts as read.
"""

import math
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import permutations
from typing import Any, NamedTuple

from torch import nn

from lightning_tune_dp._lightning.effects import copies, kinds, tripwires, walk
from lightning_tune_dp._lightning.effects.collected import Collected, names_in
from lightning_tune_dp._lightning.effects.hooks import Hooks
from lightning_tune_dp._lightning.effects.metric_objects import MetricObjects
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.effects.record import STATE, Change, Record
from lightning_tune_dp._lightning.effects.stand_ins import Write
from lightning_tune_dp._lightning.effects.walk import ABSENT, Address, Node
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.digests import digest


class OutOfSight(BaseException):
    """Stops a batch before it touches an object whose changes could be neither seen nor undone."""


class _Details(NamedTuple):
    last_reads: dict[Address, float]
    grown: set[str]
    overwritten: list[tuple[Address, str]]
    needs_setting_up: bool


class _Attribute:
    """One that the steps assign to. If each does so before it reads it, the last batch's value is all that counts."""

    def __init__(self, namespace: Node, key: str) -> None:
        self.namespace, self.key, self.last_read = namespace, key, -1
        self.writes: list[Write] = []
        """The first and the last."""

    def _value(self) -> Any:
        return self.namespace.read().get(self.key, ABSENT)

    @contextmanager
    def in_batch(self, position: int) -> Iterator[None]:
        before, first_use, is_read = self._value(), None, None

        def note_use() -> None:
            """A tripwire cannot tell a read from an assignment. But the value that the next use finds can."""
            nonlocal first_use, is_read
            if is_read is not None:
                return
            place = tripwires.place_of_use(nn.Module.__setattr__.__code__)
            if (first_use := first_use or place) != place:
                is_read = self._value() is before

        with tripwires.laid(self.namespace.obj, {self.key: note_use}):
            yield
        after = self._value()
        if before is ABSENT or is_read or (first_use and after is before):
            self.last_read = position
        if after is not before:
            write = ("pop", (self.key, None)) if after is ABSENT else ("__setitem__", (self.key, after))
            first = Write(self.writes[0].position if self.writes else position, (), "__len__", ())
            self.writes = [first, Write(position, (), *write)]


class OfEvaluation(Collected):
    def __init__(
        self,
        reach: Reach,
        hooks: Hooks,
        metrics: MetricObjects,
        channel: Channel,
        *,
        can_be_redone: bool,
        can_stop: bool,
    ) -> None:
        """`can_stop` says that no other rank waits for this one inside a batch."""
        habits, is_risky = reach.habits, set() if can_stop else hooks.in_steps(reach.stage).measured

        def save(node: Node) -> copies.Saved | None:
            if reach.is_a_shard(node):
                return None
            return copies.mark_of(node) if copies.is_a_large_weight(node) else copies.copy_of(node, on_the_host=True)

        def stands_in(node: Node) -> bool:
            """An empty container is likely to collect something, unless it is a setting of a layer."""
            is_of_a_layer = isinstance(node.owner, nn.Module) and node.owner is not reach.roots["model"]
            is_wanted = node.kind is kinds.Kind.ITERATOR or not (node.obj or is_of_a_layer) or habits.may_grow(node)
            return is_wanted and node.key not in is_risky

        super().__init__(reach, Record(reach, save, stands_in=stands_in, is_to_be_merged=True), hooks, metrics, channel)
        if can_be_redone:  # Lightning's collectives are also right on what an undivided run leaves, and torch's are not
            self._gathering = [code for code in self._later if code.is_written_for_ddp]
        self.can_stop, self._saved = can_stop, 0
        self._attributes: list[_Attribute] = []
        self._values = {node: list(node.obj.values()) for node in self.record.nodes.values() if node.is_namespace}
        self._passing: dict[tuple[Node, Any], Change] = {}
        """A flag that one batch sets and a later one clears would not show at the end."""
        for address, key in habits.overwritten:
            with suppress(LookupError):
                self._attributes.append(_Attribute(reach.find(address.keys), key))
        reach.followers.append(self._stop_at_the_unseen)

    def _stop_at_the_unseen(self, _: object = None) -> None:
        if len(saved := self.record.saved) > self._saved and (self.can_stop or self.reach.position is None):
            unseen = [node for node in list(saved)[self._saved :] if saved[node].is_blind]
            for node in unseen:
                del saved[node]
            self._saved = len(saved)
            if unseen and self.reach.position is not None:
                raise OutOfSight(unseen[0].name)

    @contextmanager
    def of_batch(self, position: int, samples: int) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.reach.of_batch(position))
            self._stop_at_the_unseen()
            for attribute in self._attributes:
                stack.enter_context(attribute.in_batch(position))
            yield
        assigned = [node for node, old in self._values.items() if not all(map(operator.is_, node.obj.values(), old))]
        self._values |= {node: list(node.obj.values()) for node in assigned}
        self._passing |= {(each.node, each.key): each for each in (self.record.results(assigned) if assigned else ())}
        self.samples += samples
        self._metrics.end_batch(position)

    def _own_work(self) -> tuple[dict[Address, list[Write]], list[Change], _Details]:
        followed = {(id(each.namespace.obj), each.key) for each in self._attributes}
        found = self._passing | {(each.node, each.key): each for each in self.record.results()}
        changes = [each for each in found.values() if (id(each.node.obj), each.key) not in followed]
        writes, last_reads = {}, {}
        for log in self.record.logs:
            if log.writes or log.last_read >= 0:
                is_portable = all(map(_has_portable_keys, log.writes)) and not self._holds_known(log.writes)
                writes[log.node.address], last_reads[log.node.address] = log.writes, log.last_read
                changes += [] if is_portable else [Change(log.node, STATE, None, log.node.obj)]
        of_the_loaders = self.reach.within_its_loaders() if self._attributes else set()
        for each in self._attributes:
            address = Address(each.namespace.address.keys, Node(None, each.namespace, each.key).name)
            is_loaded_with = id(each.namespace.obj) in of_the_loaders  # they read it between the batches
            writes[address], last_reads[address] = each.writes, math.inf if is_loaded_with else each.last_read
        in_containers = [
            each for each in changes if each.node.kind in kinds.CONTAINERS and not each.node.holds_attributes
        ]
        grown = {each.name for each in {change.node for change in in_containers}}
        overwritten = [(each.node.address, each.key) for each in changes if each.node.holds_attributes]
        details = _Details(last_reads, grown, overwritten, len(in_containers) < len(changes))
        return {address: each for address, each in writes.items() if each}, changes, details

    def _holds_known(self, writes: list[Write]) -> bool:
        """An object that the user holds elsewhere too would arrive as a copy."""
        known, arguments = self.record.nodes, [write.args for write in writes]
        found = walk.walk(
            walk.roots({"": arguments}), {}, lambda node: walk.is_code(node) or node.kind is kinds.Kind.ARRAY
        )
        return any(id(node.obj) in known and node.kind is not kinds.Kind.TUPLE for node in found)

    def _conflicts(self, changed: set[Address]) -> set[Address]:
        if self._code.is_written_for_ddp:  # all ranks have run every step, and may have gathered what they keep
            changed = {address for address in changed if not self._changed_alike(address)}
            self._leave_out(set(filter(self._is_written_alike, self._written)))
        for (reader, _), (_, writer) in permutations(zip(self._reports, self._writes, strict=True), 2):
            reads = reader.details.last_reads
            changed |= {key for key, writes in writer.items() if reads.get(key, -math.inf) > writes[0].position}
        return changed

    def _is_written_alike(self, address: Address) -> bool:
        parts = [[write.args for write in theirs[address]] for theirs in self._writes if address in theirs]
        return len(parts) > 1 and len(set(map(digest, parts))) == 1

    def left_by_rank_0_alone(self) -> list[str]:
        """After `compare`: the containers and the metric objects that rank 1 has not added to."""
        own, other = (
            {*theirs, *report.metrics} for theirs, report in zip(self._writes[:2], self._reports, strict=False)
        )
        return [address.name for address in own - other if names_in(address) & self._code.names]

    def learn(self, *, has_failed: bool) -> bool:
        """After `compare`. Returns whether another try would be watched in another way."""
        habits = self.reach.habits
        before = len(habits.grown), len(habits.overwritten), habits.shared_batches
        for report in self._reports:
            habits.grown |= report.details.grown
            habits.overwritten |= dict.fromkeys(report.details.overwritten)
            habits.shared_batches = max(habits.shared_batches, report.details.needs_setting_up or has_failed)
        return before != (len(habits.grown), len(habits.overwritten), habits.shared_batches)

    def undo(self) -> list[str]:
        """Returns the names of what cannot be put back."""
        lost = self.record.undo()
        self.close()
        self._metrics.combine([])
        return lost

    def _prepare_replay(self) -> list[Any]:
        for log in self.record.logs:
            if log.writes and (address := log.node.address) in self._writes[self._channel.rank]:
                self._writes[self._channel.rank][address] = list(log.writes)
                log.rewind()
        self.reach.habits.grown |= {address.name for address in self._written}
        return self._writes

    def close(self) -> None:
        super().close()
        with suppress(ValueError):
            self.reach.followers.remove(self._stop_at_the_unseen)


def _has_portable_keys(write: Write) -> bool:
    """A key such as a layer would arrive as a copy, which is another key."""
    is_keyed = write.method in ("__setitem__", "setdefault", "add")
    return all(map(walk.is_constant, (*write.keys, *write.args[:is_keyed])))
