"""What a call sends to the other ranks, and what it need not."""

import warnings
from contextlib import closing

import numpy as np
import pytest
import torch

from lightning_tune_dp._ranks.transport import payload
from tests.sending import deliver


def send(contents, *, same_machine=True):
    """What arrives, and how many bytes were copied."""
    with closing(payload.Payload(contents, same_machine=same_machine)) as sent:
        (arrived,), _ = deliver(sent, [None if same_machine else "other"])
        return arrived, sum(size for _, _, size in sent._extents)


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
@pytest.mark.parametrize("same_machine", [True, False])
def test_parts_of_a_memory_map_are_mapped_again(mode, same_machine):
    np.save("table.npy", np.arange(2**18, dtype=np.float64).reshape(-1, 8))
    table = np.load("table.npy", mmap_mode=mode)
    if mode == "c":
        table[5000] = -1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch minds a read-only array
        tensor = torch.from_numpy(table[1000:])[7:, 1]
    parts = [table, table[1001:-5], table[::-2, 1:4], table.reshape(-1, 2).T, np.asarray(table[3:]), tensor]
    arrived, size = send({"parts": parts}, same_machine=same_machine)
    for own, theirs in zip(parts, arrived["parts"], strict=True):
        assert type(theirs) is type(own)
        np.testing.assert_array_equal(theirs, own)
    assert (size < 5000) == (same_machine and mode != "c")


def test_the_bytes_cross_to_each_machine_once():
    table = np.arange(2**20, dtype=np.float64)
    with closing(payload.Payload({"table": table, "list": list(range(10**5))}, same_machine=False)) as sent:
        arrivals, sizes = deliver(sent, [None, "first", "first", "second", "second"])
    assert [size > table.nbytes for size in sizes] == [False, True, False, True, False]
    assert max(sizes[::2]) < 5000
    for rank, arrived in enumerate(arrivals):
        np.testing.assert_array_equal(arrived["table"], table)
        arrived["table"][0] = rank + 1  # it must stay this rank's own


def test_only_the_rows_that_are_used_are_sent():
    table = torch.arange(2**20, dtype=torch.float32).view(-1, 16)
    parts = {"x": table[64:128], "y": table[65:129], "far": table[-8:, 3], "same": table[64:128]}
    arrived, size = send(parts)
    torch.testing.assert_close(arrived, parts)
    assert size < 10_000
    arrived["x"][1] = -1
    assert arrived["y"][0, 0] == arrived["same"][1, 0] == -1


def test_a_storage_that_is_used_whole_keeps_its_views():
    table = torch.zeros(2**16, 16)
    for whole in (table, torch.nn.Parameter(table)):
        arrived, size = send({"rows": table[:4], "whole": whole})
        arrived["rows"].fill_(1)
        assert arrived["whole"].sum() == 64
        assert size < 1.01 * table.nbytes
