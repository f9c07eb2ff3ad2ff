"""A call as rank 0 lives it: in the caller's own process and thread."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_tune_dp._ranks import call, joining, pool
from lightning_tune_dp._ranks.failures import errors, exceptions, memory, traces
from lightning_tune_dp._ranks.failures.watchdog import Interrupted, Watchdog
from lightning_tune_dp._ranks.process import devices, importing
from lightning_tune_dp._ranks.process.layout import Layout
from lightning_tune_dp._ranks.process.meter import Meter
from lightning_tune_dp._ranks.transport import group, pickling
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.module_globals import Variables
from lightning_tune_dp._ranks.transport.payload import Payload

T = TypeVar("T")
_one_at_a_time = threading.Lock()


def run(
    function: Callable[[dict[str, Any]], T],
    contents: Mapping[str, Any],
    layout: Layout,
    *,
    backend: str | None = None,
    timeout: timedelta = group.DEFAULT_TIMEOUT,
    while_pickling: Callable[[], AbstractContextManager[Any]] = nullcontext,
    needs_group: bool = True,
) -> T:
    """Call `function(contents)` on every rank of `layout`, and return the result of rank 0, which is this process.

    The keys of `contents` name its parts in errors. Only a single rank can do without the group.
    """
    if layout.world_size > 1:
        importing.refuse_to_start_others()
    rank = layout.ranks[0]
    backend = group.choose_backend(layout, backend)
    in_trial = layout.nodes[0].bundle is not None
    with _exclusively(), _noticing_a_stuck_group(), devices.taken_by(rank) as device, ExitStack() as stack:
        process = devices.this_process(0, device)
        meter = Meter(device, restart_peak=in_trial)
        channel = Channel(0, [], pickling.Receiver(device))
        this_call = call.Call(layout, rank, device, channel, [process], backend, in_trial, meter)

        def take_part() -> T:
            try:
                with call.taking_part(this_call):
                    result = function(dict(contents))
                    this_call.channel.barrier("the end of a call")
                    return result
            except BaseException as error:
                memory.explain(error, this_call)
                raise

        if not needs_group:
            return take_part()
        rendezvous = stack.enter_context(group.hosted(layout, backend, timeout))
        if layout.world_size == 1:
            with group.joined(rank, rendezvous):
                return take_part()
        if layout.nodes[0].bundle is None and not layout.on_one_machine:
            stack.callback(pool.dismiss)  # outside a trial, warm ranks would keep other nodes' GPUs from everyone
        with while_pickling():
            sent = {**contents, "function": function, "variables": Variables()}
            payload = Payload(sent, same_machine=layout.on_one_machine)
        stack.callback(payload.close)
        return _lead(this_call, payload, rendezvous, take_part, stack)


def _lead(
    this_call: call.Call,
    payload: Payload,
    rendezvous: group.Rendezvous,
    take_part: Callable[[], T],
    stack: ExitStack,
) -> T:
    connections, followers = joining.invite(this_call, rendezvous, stack)
    channel = this_call.channel = Channel(0, connections, pickling.Receiver(this_call.device, payload.classes))
    process = followers.processes[0] = this_call.processes[0]
    watchdog = Watchdog(followers, connections, payload.classes, this_call)
    with ExitStack() as membership:
        try:
            try:
                for rank, connection in enumerate(connections, 1):
                    followers.limit_waits(rank, connection, joining.Patience(rank, rendezvous.timeout).is_over)
                machines = (rank.node.remote_id for rank in this_call.layout.ranks[1:])
                payload.send(channel, dict(zip(connections, machines, strict=True)))
                payload.close()
                this_call.processes = channel.gather(process, "the start of a call")
                _check_cards_differ(this_call)
                for rank, connection in enumerate(connections, 1):
                    pool.note_started(rank, this_call.processes[rank].pid)
                    followers.limit_waits(rank, connection)
                membership.enter_context(group.joined(this_call.layout.ranks[0], rendezvous))
                if payload.trials:
                    from lightning_tune_dp._ranks.transport import optuna_trials

                    membership.enter_context(optuna_trials.passing_on(payload.trials, channel))
                result = take_part()
            finally:
                watchdog.stop()
        except BaseException as error:
            watchdog.stop()  # again, since it may have interrupted the first attempt
            if not (isinstance(error, Interrupted) or errors.is_echo(error)):
                for connection in [*connections, *followers.connections.values()]:
                    connection.hang_up()  # that tells the others to leave; they stay warm
                if exceptions.spoils_cuda(str(error)):  # the other ranks may have run into the same
                    pool.dismiss()
                if isinstance(error, Exception) and not errors.is_pruning(error):
                    errors.append(error, f"Raised on {process}{traces.users_line(error)}.")
                raise
            if (verdict := watchdog.verdict) is None:
                verdict = followers.verdict(payload.classes, error, None)
                watchdog.send_others_away()
            raise verdict from verdict.__cause__
    if rendezvous.file is not None:
        followers.all_leave()  # the end of a rank's store writes to that file, and would make it anew once it is gone
    return result


@contextmanager
def _noticing_a_stuck_group() -> Iterator[None]:
    """It may be waiting for one of the other ranks, so those are ended."""
    try:
        yield
    except BaseException as error:
        if group.is_stuck():
            pool.dismiss()
            errors.append(error, exceptions.GROUP_IS_STUCK)
        raise
    if group.is_stuck():
        pool.dismiss()
        raise TimeoutError(exceptions.GROUP_IS_STUCK)


def _check_cards_differ(this_call: call.Call) -> None:
    if "nccl" not in this_call.backend:
        return
    seen: dict[object, devices.RankProcess] = {}
    for process in this_call.processes:
        if (other := seen.setdefault((process.uuid, process.nccl_host), process)) is not process:
            raise RuntimeError(
                f"{other} and {process} are on the same card, which NCCL refuses. If the machine has cards of "
                "different kinds, set CUDA_DEVICE_ORDER=PCI_BUS_ID before Ray starts. To share a card on purpose, "
                'pass `process_group_backend="gloo"` to the strategy.'
            )


@contextmanager
def _exclusively() -> Iterator[None]:
    if not _one_at_a_time.acquire(blocking=False):
        raise RuntimeError(
            "This process is already running a `fit` or another call on its ranks, and can have only one process "
            "group. That happens with Optuna's `n_jobs` above 1, whose trials are threads. To run them side by side, "
            "write `lightning_tune_dp.optimize(study, objective, devices=2)` in place of `study.optimize(objective)`."
        )
    try:
        if group.is_stuck():
            raise RuntimeError(exceptions.GROUP_IS_STUCK)
        if dist.is_initialized():
            raise RuntimeError(
                "This process already has a process group, as under torchrun, but lightning_tune_dp starts its own "
                'ranks. Run the script with plain `python`, or use Lightning\'s `strategy="ddp"`.'
            )
        yield
    finally:
        _one_at_a_time.release()
