"""torch's process group, made and destroyed inside each call.

Between calls only rank 0 runs user code, and a live group would make it wait for the others in `save_checkpoint` or a
torchmetrics `compute()`.
"""

import gc
import os
import socket
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist

from lightning_tune_dp._ranks.internals import ray_internals, torch_internals
from lightning_tune_dp._ranks.process import environment
from lightning_tune_dp._ranks.process.layout import Layout, Rank
from lightning_tune_dp._ranks.transport import connections, hiding

LOOPBACK = "127.0.0.1"
DEFAULT_TIMEOUT = timedelta(minutes=30)
_HEAD_START = timedelta(minutes=2)
"""Of our deadline over NCCL's, at which torch aborts the communicator and lets the ranks go on with garbage."""
_SECONDS_TO_NAME_A_LATE_RANK = 10
_SECONDS_TO_LEAVE = 30
_NCCL_DEFAULTS = {
    # Otherwise NCCL allocates as it first uses each algorithm, by when torch's cache may have filled the card.
    "NCCL_RUNTIME_CONNECT": "0",
    # Where ranks come and go, a connection of NCCL's health service can reach a new communicator, and make it fail.
    "NCCL_RAS_ENABLE": "0",
    # Each of these turns off a way in which torch's threads end the whole process, which on rank 0 is the caller's.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}

_destroyed: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
_store: dist.Store | None = None
"""Rank 0's, for several machines. It is in no frame, since a traceback that kept it would keep its port open."""
_nccl: Any = None
_nccl_is_on_loopback = False
_leaving: threading.Thread | None = None


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    backend: str
    timeout: timedelta
    on_one_machine: bool
    nccl_on_loopback: bool
    file: str | None
    """The store, on one machine."""

    @property
    def uses_nccl(self) -> bool:
        return "nccl" in self.backend


def choose_backend(layout: Layout, asked: str | None) -> str:
    """NCCL alone refuses CPU tensors, so it always gets gloo beside it."""
    if asked is None:
        asked = "nccl" if layout.on_gpu and dist.is_nccl_available() else "gloo"
    return "cpu:gloo,cuda:nccl" if asked == "nccl" else asked


@contextmanager
def hosted(layout: Layout, backend: str, timeout: timedelta) -> Iterator[Rendezvous]:
    global _store
    host = LOOPBACK if layout.on_one_machine else ray.util.get_node_ip_address()
    nccl_on_loopback = "nccl" in backend and _keeps_nccl_on_loopback(layout, host)
    listening = connections.listen(host)  # left to itself, the store listens on every interface
    port = listening.getsockname()[1]
    with ExitStack() as stack:
        if layout.on_one_machine:
            listening.close()  # its port serves only as MASTER_PORT
            file = stack.enter_context(_file_for_a_store())
        else:
            file = None
            _store = dist.TCPStore(
                host,
                port,
                is_master=True,
                timeout=timeout,
                wait_for_workers=False,
                master_listen_fd=listening.detach(),
                use_libuv=torch.__version__ >= "2.8",  # the older one refuses a socket that is open already
            )
        try:
            yield Rendezvous(host, port, backend, timeout, layout.on_one_machine, nccl_on_loopback, file)
        finally:
            _store = None


@contextmanager
def _file_for_a_store() -> Iterator[str]:
    """A TCPStore asks DNS for its own name even on loopback, and stalls where no name server answers.

    See https://github.com/pytorch/pytorch/issues/159007. What a kill leaves behind lies among Ray's own files.
    """
    with tempfile.NamedTemporaryFile(prefix="ranks-", dir=ray_internals.session_folder()) as file:
        if os.stat(os.path.dirname(file.name)).st_uid != os.getuid() and ray.is_initialized():
            os.chmod(file.name, 0o666)  # the other ranks belong to the user who has started Ray
        yield file.name


def _store_for(rendezvous: Rendezvous) -> dist.Store:
    if rendezvous.file is None:
        return _store or dist.TCPStore(rendezvous.host, rendezvous.port, timeout=rendezvous.timeout)
    store = dist.FileStore(rendezvous.file, -1)
    store.set_timeout(rendezvous.timeout)
    return store


def _keeps_nccl_on_loopback(layout: Layout, host: str) -> bool:
    """NCCL reads its interface once in a process. So loopback is only for one that will never span machines."""
    if _nccl_is_on_loopback and host != LOOPBACK:
        raise RuntimeError(
            "This process has used NCCL on loopback, when its cluster had one machine, and NCCL cannot change its "
            "interface. Start the other nodes before the first call, or make this call in a new process."
        )
    in_trial = layout.nodes[0].bundle is not None
    nodes = ray.nodes() if ray.is_initialized() and not in_trial else []
    return layout.on_one_machine and len({node["NodeManagerAddress"] for node in nodes if node["Alive"]}) <= 1


@contextmanager
def joined(rank: Rank, rendezvous: Rendezvous) -> Iterator[None]:
    """NCCL builds its communicator at the first collective on a card, so a call without one does not pay for it."""
    global _nccl, _nccl_is_on_loopback
    torch_internals.import_what_binds_the_default_group()
    variables = environment.like_torchrun(rank, rendezvous.host, rendezvous.port) | _network_variables(rendezvous)
    if rendezvous.uses_nccl:
        variables |= {name: os.environ.get(name, value) for name, value in _NCCL_DEFAULTS.items()}
    excepthook = sys.excepthook  # each init_process_group wraps it once more
    groups = torch_internals.live_groups()
    _destroyed.clear()
    has_failed = True
    with environment.changed(variables):
        try:
            dist.init_process_group(
                rendezvous.backend,
                store=_store_for(rendezvous),
                rank=rank.index,
                world_size=rank.world_size,
                timeout=rendezvous.timeout,
            )
            groups |= torch_internals.live_groups()
            if rendezvous.uses_nccl:
                _nccl = torch_internals.nccl_backend()
                torch_internals.set_timeout(_nccl, rendezvous.timeout + _HEAD_START)
            try:
                yield
            finally:
                groups |= torch_internals.live_groups()
                _nccl_is_on_loopback |= rendezvous.nccl_on_loopback and bool(nccl_collectives())
            has_failed = False
        finally:
            sys.excepthook, _nccl = excepthook, None
            seconds = _SECONDS_TO_LEAVE + (0 if has_failed else rendezvous.timeout.total_seconds())
            # After a failure, an orderly shutdown would wait for collectives that will never finish.
            _leave(rank, groups, seconds, aborts=has_failed and rendezvous.uses_nccl)


def _leave(rank: Rank, groups: weakref.WeakSet[dist.ProcessGroup], seconds: float, *, aborts: bool) -> None:
    """In a thread, since NCCL may wait for a peer in there, and no watchdog runs any more. See `is_stuck`."""
    global _leaving
    ended: Future[None] = Future()

    def end() -> None:
        with suppress(RuntimeError):  # after a CUDA error
            if rank.device.index is not None:  # a new thread is on the first card, where NCCL would make a context
                torch.cuda.set_device(rank.device.index)
        try:
            if aborts:
                abort()
            if dist.is_initialized():  # the user's code may have destroyed it
                torch_internals.destroy_process_groups()
            ended.set_result(None)
        except Exception as error:
            ended.set_exception(error)

    _leaving = threading.Thread(target=end, name="lightning_tune_dp leaving", daemon=True)
    _leaving.start()
    _leaving.join(seconds)
    if ended.done():
        _leaving.join()
        ended.result()
        torch_internals.free_from_meshes(groups)
    _destroyed.update(groups)


def is_stuck() -> bool:
    """While the last call's group is being ended, this process can have no other."""
    return _leaving is not None and _leaving.is_alive()


def is_still_held() -> bool:
    """After a call. A backward pass that fails under FSDP leaves tasks in autograd's queue, which hold the group."""
    if _destroyed:
        gc.collect()
    return bool(_destroyed)


def nccl_collectives() -> int | None:
    """How many this rank has queued on its card. They return at once, so only this count shows who is late."""
    backend = _nccl
    return None if backend is None else torch_internals.collectives_of(backend)


def connect(device: torch.device, timeout: timedelta) -> None:
    """Every rank calls this to build NCCL's communicator now.

    That is done in a thread, since nothing can free a rank that waits in there for a peer that has failed.
    """
    if _nccl is None or device.type != "cuda":
        return
    torch.cuda.empty_cache()  # NCCL cannot use what an earlier call has left in there
    connected: Future[None] = Future()

    def first_collective() -> None:
        try:
            torch.cuda.set_device(device)
            dist.all_reduce(probe := torch.zeros(1, device=device))
            probe.item()
            connected.set_result(None)
        except Exception as error:
            connected.set_exception(error)

    thread = threading.Thread(target=first_collective, name="lightning_tune_dp connecting", daemon=True)
    thread.start()
    deadline = time.monotonic() + timeout.total_seconds() + _SECONDS_TO_NAME_A_LATE_RANK
    while thread.is_alive():
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"NCCL has not connected the ranks within the timeout of {timeout.total_seconds():g} s. Run again with "
                "NCCL_DEBUG=INFO. Between nodes check NCCL_SOCKET_IFNAME and the firewall. On one node try "
                "NCCL_P2P_DISABLE=1."
            )
        thread.join(0.05)  # short, so that the watchdog's interruption arrives
    connected.result()


def abort() -> None:
    hiding.show()
    with suppress(Exception):
        if dist.is_initialized():
            torch_internals.abort_process_groups()


def _network_variables(rendezvous: Rendezvous) -> dict[str, str | None]:
    """By default gloo listens wherever the host name resolves to: too open for one machine, often wrong for several."""
    if not rendezvous.on_one_machine:
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or _interface_with(ray.util.get_node_ip_address())
        return {"GLOO_SOCKET_IFNAME": interface}
    names = ["GLOO_SOCKET_IFNAME", *(["NCCL_SOCKET_IFNAME"] if rendezvous.nccl_on_loopback else [])]
    return dict.fromkeys(names, _interface_with(LOOPBACK))


@cache
def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.family in (socket.AF_INET, socket.AF_INET6) and entry.address == address for entry in entries):
            return name
    return None
