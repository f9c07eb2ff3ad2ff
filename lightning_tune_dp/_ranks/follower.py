"""A call as the ranks other than 0 live it."""

import os
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import ray
import torch

from lightning_tune_dp._ranks import call
from lightning_tune_dp._ranks.failures import errors, memory, monitor
from lightning_tune_dp._ranks.internals import ray_internals, trial_facts
from lightning_tune_dp._ranks.process import devices, importing, randomness
from lightning_tune_dp._ranks.process.layout import Layout
from lightning_tune_dp._ranks.process.meter import Meter
from lightning_tune_dp._ranks.process.process_state import ProcessState
from lightning_tune_dp._ranks.transport import group, module_globals, payload, pickling
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.connections import Address, Connection, ConnectionClosedError

CHANNEL, STATUS = range(2)
_SECONDS_TO_LEAVE = 5
_SECONDS_TO_CLEAN_UP = 30


@dataclass(frozen=True)
class Invitation:
    rank: int
    layout: Layout
    address: Address
    rendezvous: group.Rendezvous
    state: ProcessState
    random_state: randomness.RandomState
    in_trial: bool
    of_the_trial: dict[str, bytes]


def follow(invitation: Invitation) -> None:
    with ExitStack() as stack:
        try:
            connection, status_connection = (
                stack.enter_context(closing(invitation.address.dial(invitation.rank, purpose)))
                for purpose in (CHANNEL, STATUS)
            )
        except OSError:
            if invitation.layout.on_one_machine:
                return  # rank 0 gave up while this rank was still starting
            raise
        reporter = stack.enter_context(closing(_Reporter(status_connection, invitation.rendezvous)))
        try:
            _take_part(invitation, connection, reporter, stack)
        except BaseException as error:
            reporter.leave(error)
        # Only its closed sockets free a rank that waits in gloo.
        if group.is_stuck() or (reporter.has_failed and group.is_still_held()):
            _end_this_process()
        reporter.send(monitor.LEFT)


def _take_part(invitation: Invitation, connection: Connection, reporter: "_Reporter", stack: ExitStack) -> None:
    layout, rendezvous = invitation.layout, invitation.rendezvous
    rank = layout.ranks[invitation.rank]
    stack.enter_context(invitation.state.adopted(same_machine=rank.node.remote_id is None))
    device = stack.enter_context(devices.taken_by(rank))
    _load_files_onto_the_own_card()
    process = devices.this_process(rank.index, device)
    reporter.send(process)
    if facts := invitation.of_the_trial:
        importing.once_imported(ray_internals.SESSION_MODULE, lambda: stack.enter_context(trial_facts.adopted(facts)))
    stack.callback(module_globals.let_go)
    channel = reporter.channel = Channel(rank.index, [connection], pickling.Receiver(device, reporter.classes))
    with importing.of_what_was_sent():
        contents, reporter.classes[:] = payload.receive(channel, connection, device, same_machine=layout.on_one_machine)
        contents.pop("variables").settle(whole_or_not=True)
        invitation.state.adopt_resolvers()
    processes = channel.gather(process, "the start of a call")  # or a failed rank would strand the others in torch
    connection.on_silence(rendezvous.timeout.total_seconds(), lambda _: reporter.send(monitor.KEPT_WAITING))
    invitation.random_state.restore(device)
    randomness.diverge(rank.index)
    meter = Meter(device, restart_peak=invitation.in_trial)
    this_call = call.Call(
        layout, rank, device, channel, processes, rendezvous.backend, invitation.in_trial, meter, leave=reporter.leave
    )
    with group.joined(rank, rendezvous), call.taking_part(this_call):
        try:
            contents.pop("function")(contents)
            channel.barrier("the end of a call")
        except BaseException as error:
            reporter.leave(error)  # before the group goes, so that this error is ahead of its echoes
            raise


@cache
def _load_files_onto_the_own_card() -> None:
    """`torch.load` puts a tensor on the card that it was saved from, which is rank 0's."""

    def restore(storage: Any, location: str) -> Any:
        own = str(this_call.device) if (this_call := call.current()) else ""
        is_anothers = location != own and all(each.startswith("cuda:") for each in (location, own))
        return torch.serialization.default_restore_location(storage, own) if is_anothers else None

    torch.serialization.register_package(-1, lambda storage: None, restore)  # ahead of all others


def _end_this_process() -> None:
    with suppress(Exception):
        ray.kill(ray.get_runtime_context().current_actor)  # unlike an exit, this alarms nobody
        time.sleep(1)
    os._exit(1)


class _Reporter:
    """This rank's end of the status connection. Its thread answers even when the rank itself is stuck."""

    def __init__(self, connection: Connection, rendezvous: group.Rendezvous) -> None:
        if rendezvous.uses_nccl:
            connection.on_silence(monitor.seconds_between_counts(rendezvous.timeout), lambda _: self._send_count())
        self.channel: Channel | None = None
        self.classes: list[type] = []
        self._connection = connection
        self._sending = threading.Lock()
        self._leaving, self._closed, self._hung_up = threading.Event(), threading.Event(), threading.Event()
        self._rank_thread = threading.get_ident()
        self._thread = threading.Thread(target=self._answer, name="lightning_tune_dp status", daemon=True)
        self._thread.start()

    def send(self, message: object) -> None:
        with self._sending, suppress(ConnectionClosedError):
            self._connection.send_object(message)

    def _send_count(self) -> None:
        if not self._sending.locked() and (count := group.nccl_collectives()) is not None:
            self.send(count)

    @property
    def has_failed(self) -> bool:
        return self._leaving.is_set()

    def leave(self, error: BaseException) -> None:
        if self._leaving.is_set():
            return
        if errors.is_pruning(error):  # rank 0 is about to raise it too, and a failure here would cost the warm ranks
            self._hung_up.wait(_SECONDS_TO_LEAVE / 2)
        self._leaving.set()
        if (this_call := call.current()) is not None:
            this_call.channel.detach()
            memory.explain(error, this_call)
            if this_call.device.index and all(each in str(error) for each in ("cuda:0", str(this_call.device))):
                errors.append(error, '"cuda:0" is the card of rank 0. Write `self.device` or "cuda" in its place.')
        self.send(errors.Failure.of(error, self.classes))

    def _answer(self) -> None:
        with suppress(ConnectionClosedError):
            while True:
                self._connection.receive()
                self.send(monitor.Whereabouts.of(self._rank_thread, self.channel))
        self._hung_up.set()
        # Rank 0 has gone. A rank that stayed stuck would hold up the next call.
        if not (self._leaving.wait(_SECONDS_TO_LEAVE) and self._closed.wait(_SECONDS_TO_CLEAN_UP)):
            _end_this_process()

    def close(self) -> None:
        self._leaving.set()
        self._closed.set()
        self._connection.hang_up()
        self._thread.join()
