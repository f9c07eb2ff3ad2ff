"""torch's process group, made and destroyed inside each call.

Between calls only rank 0 runs user code, and a live group would make it wait for the others in `save_checkpoint` or a
torchmetrics `compute()`.
"""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import psutil
import ray
import torch
import torch.distributed as dist

from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.process import environment
from lightning_tune_dp._ranks.process.layout import Layout, Rank
from lightning_tune_dp._ranks.transport import connections

LOOPBACK = "127.0.0.1"
DEFAULT_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    backend: str
    timeout: timedelta
    on_one_machine: bool


def choose_backend(layout: Layout, asked: str | None) -> str:
    """NCCL alone refuses CPU tensors, so it always gets gloo beside it."""
    if asked is None:
        asked = "nccl" if layout.on_gpu and dist.is_nccl_available() else "gloo"
    return "cpu:gloo,cuda:nccl" if asked == "nccl" else asked


def open_store(layout: Layout, backend: str, timeout: timedelta) -> tuple[dist.Store, Rendezvous]:
    host = LOOPBACK if layout.on_one_machine else ray.util.get_node_ip_address()
    listening = connections.listen(host)  # left to itself, the store listens on every interface
    port = listening.getsockname()[1]
    store = dist.TCPStore(
        host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listening.detach()
    )
    return store, Rendezvous(host, port, backend, timeout, layout.on_one_machine)


@contextmanager
def joined(rank: Rank, device: torch.device, rendezvous: Rendezvous, store: dist.Store | None) -> Iterator[None]:
    torch_internals.import_what_binds_the_default_group()
    uses_nccl = "nccl" in rendezvous.backend
    variables = environment.like_torchrun(rank, rendezvous.host, rendezvous.port) | _network_variables(rendezvous)
    if uses_nccl:  # by default a timeout kills the process before anyone can say which rank was late
        variables["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
    excepthook = sys.excepthook  # each init_process_group wraps it once more
    groups = torch_internals.live_groups()
    with environment.changed(variables):
        try:
            dist.init_process_group(
                rendezvous.backend,
                store=store or dist.TCPStore(rendezvous.host, rendezvous.port, timeout=rendezvous.timeout),
                rank=rank.index,
                world_size=rank.world_size,
                timeout=rendezvous.timeout,
                device_id=device if uses_nccl and rank.world_size > 1 else None,
            )
            del store  # a traceback that kept it would keep its port open
            groups |= torch_internals.live_groups()
            try:
                yield
            finally:
                groups |= torch_internals.live_groups()
        except BaseException:
            if uses_nccl:  # an orderly shutdown would wait for collectives that will never finish
                abort()
            raise
        finally:
            sys.excepthook = excepthook
            if dist.is_initialized():  # the user's code may have destroyed it
                dist.destroy_process_group()
            torch_internals.free_from_meshes(groups)


def abort() -> None:
    with suppress(Exception):
        if dist.is_initialized():
            torch_internals.abort_process_groups()


def _network_variables(rendezvous: Rendezvous) -> dict[str, str | None]:
    """By default gloo listens wherever the host name resolves to: too open for one machine, often wrong for several."""
    if rendezvous.on_one_machine:
        return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _interface_with(LOOPBACK))
    interface = os.environ.get("GLOO_SOCKET_IFNAME") or _interface_with(ray.util.get_node_ip_address())
    return {"GLOO_SOCKET_IFNAME": interface}


@cache
def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.family in (socket.AF_INET, socket.AF_INET6) and entry.address == address for entry in entries):
            return name
    return None
