"""The channel between ranks, here threads on real sockets."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import torch

from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.connections import ConnectionClosedError, Listener
from lightning_tune_dp._ranks.transport.pickling import Receiver


def on_ranks(*functions):
    """What each returns or raises."""
    receiver = Receiver(torch.device("cpu"))
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(len(functions)))
        listener = stack.enter_context(closing(Listener("127.0.0.1")))
        pairs = [(listener.address.dial(rank, 0), listener.accept(10)[2]) for rank in range(1, len(functions))]
        for connection in (end for pair in pairs for end in pair):
            stack.callback(connection.close)
        channels = [Channel(0, [near for _, near in pairs], receiver)]
        channels += [Channel(rank, [far], receiver) for rank, (far, _) in enumerate(pairs, 1)]
        futures = [pool.submit(function, channel) for function, channel in zip(functions, channels, strict=True)]
        return [future.exception(60) or future.result() for future in futures]


def test_rounds():
    def rank(channel):
        own = 10 + channel.rank
        return channel.gather(own, "a"), channel.broadcast(own, "b"), channel.collect(own, "c"), channel.barrier("d")

    all_values = [10, 11, 12]
    assert on_ranks(rank, rank, rank) == [(all_values, 10, each, None) for each in (all_values, [11], [12])]


@pytest.mark.parametrize(
    "other",
    [lambda channel: channel.gather(1, "scores"), lambda channel: channel.broadcast(1, "sizes")],
    ids=["another name", "another operation"],
)
def test_ranks_that_are_out_of_step_all_get_an_error(other):
    for error in on_ranks(lambda channel: channel.gather(0, "sizes"), other):
        assert isinstance(error, RuntimeError)
        assert "different collectives: rank 0 in sizes (gather), rank 1 in s" in str(error)


def test_a_round_never_returns_an_unread_post():
    def first(channel):
        for step in range(3):
            channel.post("indices", (step,), f"step {step}")
        return channel.gather("first", "names")

    def second(channel):
        return channel.gather("second", "names"), channel.take("indices", (2,))

    assert on_ranks(first, second) == [["first", "second"], (["first", "second"], ["step 2"])]


@pytest.mark.parametrize("instead", [lambda channel: channel.post("indices", (5,), 0), None])
def test_waiting_for_a_post_that_its_sender_has_gone_past(instead):
    def first(channel):
        channel.post("indices", (4,), 0) if instead is None else instead(channel)

    error = on_ranks(first, lambda channel: channel.take("indices", (3,)))[1]
    assert "rank 1 waits for indices number (3,)" in str(error)


def test_a_rank_sits_out_what_only_others_do():
    def busy(channel):
        return channel.gather_present(channel.rank, "in a batch"), channel.gather(channel.rank, "at the end")

    def idle(channel):
        channel.while_sitting_out = (missed := []).append
        return missed, channel.gather(channel.rank, "at the end")

    present = ({0: 0, 2: 2}, [0, 1, 2])
    assert on_ranks(busy, idle, busy) == [present, (["in a batch"], [0, 1, 2]), present]


def test_an_empty_set_intersects_without_waiting():
    done = threading.Event()

    def empty(channel):
        result = channel.intersect(set(), "unused")
        done.set()
        return result, channel.intersect({1, 2}, "unused")

    def late(channel):
        assert done.wait(30)
        return channel.intersect({1}, "unused"), channel.intersect({2, 3}, "unused")

    assert on_ranks(empty, late) == [(set(), {2})] * 2
    done.clear()
    assert on_ranks(late, empty) == [(set(), {2})] * 2


def test_a_rank_that_leaves_is_noticed_and_one_that_is_detached_waits_for_nobody():
    def leaving(channel):
        channel._connections[0].hang_up()
        channel.detach()
        return channel.gather(1, "clean-up")

    error, alone = on_ranks(lambda channel: channel.barrier("the end"), leaving)
    assert isinstance(error, ConnectionClosedError)
    assert alone == [1]


def test_a_slice_travels_without_the_rest_of_its_storage():
    channel, data = Channel(0, [], Receiver(torch.device("cpu"))), torch.arange(100_000.0)
    assert len(message := channel.pack(data[5:8])) < 1000
    assert channel.unpack(message).tolist() == [5, 6, 7]
