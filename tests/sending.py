"""Ranks that receive a payload, played by threads."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import torch

from lightning_tune_dp._ranks.transport import connections, payload, pickling
from lightning_tune_dp._ranks.transport.channel import Channel

CPU = pickling.Receiver(torch.device("cpu"))


class CountingConnection(connections.Connection):
    size = 0

    def send(self, data):
        self.size += len(data)
        super().send(data)


def deliver(sent, machines):
    """What arrives on a rank of each of those machines, and how many bytes its connection has carried."""
    with connections.listen("127.0.0.1") as server, ThreadPoolExecutor(len(machines)) as pool, ExitStack() as stack:
        ranks, arrivals = {}, []
        for rank, machine in enumerate(machines, 1):
            near = stack.enter_context(closing(CountingConnection(socket.create_connection(server.getsockname()))))
            far = stack.enter_context(closing(connections.Connection(server.accept()[0])))
            ranks[near] = machine
            channel = Channel(rank, [far], CPU)
            arrivals.append(pool.submit(payload.receive, channel, far, CPU.device, same_machine=sent._same_machine))
            arrivals[-1].add_done_callback(lambda _, far=far: far.hang_up())
        sent.send(Channel(0, list(ranks), CPU), ranks)
        return [arrival.result(30)[0] for arrival in arrivals], [connection.size for connection in ranks]
