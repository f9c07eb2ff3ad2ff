"""A call as rank 0 lives it: in the caller's own process and thread."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import ray
import torch.distributed as dist

from lightning_tune_dp._ranks import call, follower, pool
from lightning_tune_dp._ranks.failures import errors, exceptions, memory, monitor, traces
from lightning_tune_dp._ranks.failures.watchdog import Interrupted, Watchdog
from lightning_tune_dp._ranks.process import devices
from lightning_tune_dp._ranks.process.layout import Layout
from lightning_tune_dp._ranks.process.meter import Meter
from lightning_tune_dp._ranks.process.process_state import ProcessState
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._ranks.transport import group, pickling
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.connections import Connection, Listener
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
    rank = layout.ranks[0]
    backend = group.choose_backend(layout, backend)
    in_trial = layout.nodes[0].bundle is not None
    with _exclusively(), devices.taken_by(rank) as device, ExitStack() as stack:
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
        store, rendezvous = group.open_store(layout, backend, timeout)
        in_group = group.joined(rank, rendezvous, store)
        del store  # a traceback that kept it would keep its port open
        if layout.world_size == 1:
            with in_group:
                return take_part()
        if layout.nodes[0].bundle is None and not layout.on_one_machine:
            stack.callback(pool.dismiss)  # outside a trial, warm ranks would keep other nodes' GPUs from everyone
        with while_pickling():
            payload = Payload({**contents, "function": function}, same_machine=layout.on_one_machine)
        stack.callback(payload.close)
        return _lead(this_call, payload, rendezvous, in_group, take_part, stack)


def _lead(
    this_call: call.Call,
    payload: Payload,
    rendezvous: group.Rendezvous,
    in_group: AbstractContextManager[None],
    take_part: Callable[[], T],
    stack: ExitStack,
) -> T:
    connections, followers = _invite(this_call, rendezvous, stack)
    channel = this_call.channel = Channel(0, connections, pickling.Receiver(this_call.device, payload.classes))
    process = followers.processes[0] = this_call.processes[0]
    watchdog = Watchdog(followers, connections, payload.classes, this_call)
    with ExitStack() as membership:
        try:
            try:
                for step in (payload.announce, payload.hand_over):
                    for connection in connections:
                        step(connection)
                payload.close()
                this_call.processes = channel.gather(process, "the start of a call")
                _check_cards_differ(this_call)
                for connection in connections:
                    connection.on_silence(
                        rendezvous.timeout.total_seconds(), lambda: setattr(followers, "kept_waiting", True)
                    )
                membership.enter_context(in_group)
                if payload.trials:
                    from lightning_tune_dp._ranks.transport import optuna_trials

                    membership.enter_context(optuna_trials.passing_on(payload.trials, channel))
                return take_part()
            finally:
                watchdog.stop()
        except BaseException as error:
            watchdog.stop()  # again, since it may have interrupted the first attempt
            if not (isinstance(error, Interrupted) or errors.is_echo(error)):
                for connection in [
                    *connections,
                    *followers.connections.values(),
                ]:  # that tells the others to leave; they stay warm
                    connection.hang_up()
                if exceptions.spoils_cuda(str(error)):  # the other ranks may have run into the same
                    pool.dismiss()
                if isinstance(error, Exception) and not errors.is_pruning(error):
                    errors.append(error, f"Raised on {process}{traces.users_line(error)}.")
                raise
            if (verdict := watchdog.verdict) is None:
                verdict = followers.verdict(payload.classes, error, None)
                watchdog.send_others_away()
            raise verdict from verdict.__cause__


def _invite(
    this_call: call.Call, rendezvous: group.Rendezvous, stack: ExitStack
) -> tuple[list[Connection], monitor.Monitor]:
    """Hand the call to the pool and wait until each rank has dialled in. Ranks that died while idle are replaced."""
    layout = this_call.layout
    state, random_state = ProcessState.capture(), RandomState.capture(this_call.device)
    for is_last_try in (False, True):
        connections: dict[tuple[int, int], Connection] = {}
        with closing(Listener(rendezvous.host)) as listener:
            tasks = {
                rank: actor.take_part.remote(
                    follower.Invitation(
                        rank, layout, listener.address, rendezvous, state, random_state, this_call.in_trial
                    )
                )
                for rank, actor in pool.followers_for(layout).items()
            }
            lost = None
            while len(connections) < 2 * len(tasks) and lost is None:
                if (caller := listener.accept(0.05)) is not None:
                    rank, purpose, connection = caller
                    connections[rank, purpose] = stack.enter_context(closing(connection))
                else:
                    lost = _first_lost(tasks)
        if lost is None:
            followers = monitor.Monitor(
                {rank: connections[rank, follower.STATUS] for rank in tasks}, tasks, rendezvous.timeout
            )
            stack.callback(followers.selector.close)
            return [connections[rank, follower.CHANNEL] for rank in tasks], followers
        pool.dismiss()
        if is_last_try:
            raise lost
    raise AssertionError("unreachable")


def _first_lost(tasks: Mapping[int, Any]) -> RuntimeError | None:
    for rank, task in tasks.items():
        if ray.wait([task], timeout=0)[0]:
            try:
                ray.get(task)
            except ray.exceptions.RayError as error:
                return RuntimeError(f"Could not start rank {rank}: {error}")
            return RuntimeError(f"Could not start rank {rank}: it cannot connect to rank 0.")
    return None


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
            "This process is already running a call on its ranks, and it has only one process group. That happens "
            "with Optuna's `n_jobs` above 1, whose trials are threads. To run them side by side, write "
            "`lightning_tune_dp.optimize(study, objective, devices=2)` in place of `study.optimize(objective)`."
        )
    try:
        if dist.is_initialized():
            raise RuntimeError(
                "This process already has a process group, as under torchrun, but lightning_tune_dp starts its own "
                'ranks. Run the script with plain `python`, or use Lightning\'s `strategy="ddp"`.'
            )
        yield
    finally:
        _one_at_a_time.release()
