"""Machines that the tests do not have: what the package says and does there."""

import collections
import shutil
import sys
from datetime import timedelta

import psutil
import pynvml
import pytest
import ray
import torch

from lightning_tune_dp._cli import machine
from lightning_tune_dp._ranks.failures import errors, monitor
from lightning_tune_dp._ranks.process import cards
from lightning_tune_dp._ranks.process.layout import Layout, Node, first_devices
from lightning_tune_dp._ranks.transport import group
from lightning_tune_dp._tune import capacity
from lightning_tune_dp._tune.plan import Plan
from lightning_tune_dp._tune.request import Request
from tests.searches import run_python

Memory = collections.namedtuple("Memory", "total free")


@pytest.fixture
def three_cards(monkeypatch):
    """The first has fallen off the bus, and the second uses the host's memory. The driver is for CUDA 12.4."""

    def memory(handle):
        if handle < 2:
            raise pynvml.NVMLError([pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_SUPPORTED][handle])
        return Memory(16 * cards.GB, 4 * cards.GB)

    answers = {"Init": None, "Shutdown": None, "DeviceGetCount": 3, "SystemGetCudaDriverVersion": 12040}
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda answer=answer: answer)
    for name, function in {"HandleByIndex": int, "UUID": str, "Name": str, "MemoryInfo": memory}.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", function)


def test_a_card_that_cannot_be_read_hides_no_other(three_cards):
    host_gb = psutil.virtual_memory().total / cards.GB
    assert [(card.index, card.total_gb) for card in cards.survey()] == [(1, host_gb), (2, 16)]


@pytest.mark.parametrize(
    ("built_for", "says"),
    [(None, "built without CUDA"), ("13.0", "driver for CUDA 12.4"), ("12.8", None), ("11.8", None)],
)
def test_a_torch_that_does_not_match_the_driver(three_cards, monkeypatch, built_for, says):
    monkeypatch.setattr(torch.version, "cuda", built_for)
    problem = machine.why_torch_cannot_use_the_cards()
    assert problem is None if says is None else says in problem and "for CUDA 12.x or older" in problem


def test_a_small_shared_memory(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: Memory(2**26, 2**26))
    assert "/dev/shm has only 64 MB free" in machine.remark_on_shared_memory(2)
    assert machine.remark_on_shared_memory(1) is None


def test_shares_leave_room_for_their_contexts():
    assert 4 * (cards.cap_gb(0.25, 16) + cards.CONTEXT_GB) == 16
    assert (cards.cap_gb(1, 16), cards.cap_gb(0.05, 16)) == (16, 0.4)


def test_apple_silicon_and_windows(monkeypatch):
    script = "import sys; sys.platform = 'win32'; import lightning_tune_dp"
    assert "ImportError: lightning_tune_dp does not run on Windows" in run_python("-c", script, check=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    plan = Plan(Request(2, "auto", 1, 1, None, 1.0, None), 2, [{"CPU": 8, "GPU": 1}])
    assert 'Pass `accelerator="cpu"`' in plan.shortfall()


@pytest.mark.parametrize("accelerator", ["auto", "gpu"])
def test_a_lease_does_not_land_on_the_head_of_a_cluster_that_could_grow(monkeypatch, accelerator):
    kind = "accelerator_type:A100"
    monkeypatch.setattr(capacity, "live_nodes", lambda: {"head": {"CPU": 8}})
    monkeypatch.setattr(capacity, "_future_nodes", lambda nodes: [{"CPU": 8, "GPU": 4, kind: 1}])
    with pytest.raises(ValueError, match='accelerator_type="A100"'):
        capacity.plan_for(Request(2, accelerator, 1, 1, None, 0.5, None), 2)
    assert capacity.plan_for(Request(2, accelerator, 1, 1, "A100", 0.5, None), 2).bundle[kind] > 0


def test_nccl_is_on_loopback_only_in_a_process_that_will_stay_on_its_machine(monkeypatch):
    here = Node(first_devices(2, gpu=True))
    one, two = Layout((here,)), Layout((here, Node(here.devices, remote_id="other")))
    addresses = ["10.0.0.1", "10.0.0.2"]
    monkeypatch.setattr(group, "_nccl_is_on_loopback", False)
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "nodes", lambda: [{"NodeManagerAddress": each, "Alive": True} for each in addresses])
    assert not group._keeps_nccl_on_loopback(one, group.LOOPBACK)
    assert not group._keeps_nccl_on_loopback(two, addresses[0])
    addresses.pop()
    assert group._keeps_nccl_on_loopback(one, group.LOOPBACK)
    assert not group._keeps_nccl_on_loopback(two, addresses[0])  # no communicator has been built yet
    monkeypatch.setattr(group, "_nccl_is_on_loopback", True)
    with pytest.raises(RuntimeError, match="NCCL cannot change its interface"):
        group._keeps_nccl_on_loopback(two, addresses[0])


@pytest.mark.parametrize("where", [0, 1, 2])
def test_of_nccls_errors_the_one_that_blames_no_peer_is_shown(where, monkeypatch):
    monkeypatch.setattr(monitor, "_SECONDS_FOR_THE_CAUSE", 0)
    texts = ["NCCL error: remote process exited or there was a network error"] * 3
    texts[where] = "NCCL error: Error while creating shared memory segment"
    own, *others = map(torch.distributed.DistBackendError, texts)
    followers = monitor.Monitor({}, {}, timedelta(seconds=1))
    followers._failures = {rank: errors.Failure.of(error, []) for rank, error in enumerate(others, 1)}
    assert "shared memory segment" in str(followers.verdict([], own, None))
    followers.selector.close()
