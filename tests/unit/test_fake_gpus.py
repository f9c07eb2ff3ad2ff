"""The GPU tests mean something only if the pretend cards refuse what real ones would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.fake_gpus import log

RUN = Path(log.__file__).with_name("run.py")
# Forks share one import of torch, which is most of the cost, yet each starts CUDA afresh.
PRELUDE = """
import multiprocessing, os, pickle, threading
import torch
import torch.distributed as dist
from pytest import raises

def side_by_side(function, *arguments):
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=function, args=[argument], daemon=True) for argument in arguments]
    for child in children:
        child.start()
    for child in children:
        child.join(45)
        assert child.exitcode == 0
"""


def simulate(folder, script, *machine, prelude=PRELUDE):
    """Run a script on four cards and return its log."""
    path = folder / "run.jsonl"
    source = prelude + textwrap.dedent(script)
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, RUN, "--gpus", "4", *machine, "--log", path, "--", sys.executable, "-c", source]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return path


def cards_used(path):
    return sorted(sorted(cards) for cards in log.cards_by_pid(path).values())


def test_nvml_lists_every_card_without_torch(tmp_path):
    script = """
        import os, sys
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        import pynvml
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(3)
        memory = pynvml.nvmlDeviceGetMemoryInfo(card)
        assert pynvml.nvmlDeviceGetCount() == 4
        assert pynvml.nvmlDeviceGetUUID(card).startswith("GPU-00000003-")
        assert (memory.total, memory.free) == (8 << 30, 2 << 30)
        assert "torch" not in sys.modules
    """
    assert log.events(simulate(tmp_path, script, "--memory-gb", "8", "--busy", "3:6", prelude="")) == []


def test_mask_devices_and_memory(tmp_path):
    script = """
        assert torch.cuda.device_count() == 4  # does not start the runtime
        os.environ["CUDA_VISIBLE_DEVICES"] = "3,1"
        torch.cuda.init()
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2"
        assert str(torch.cuda.get_device_properties(0).uuid).startswith("00000003-")
        with raises(RuntimeError, match="invalid device ordinal"):
            torch.cuda.set_device(2)

        first, second = torch.ones(256, device="cuda"), torch.ones(256).cuda(1)
        assert (second * torch.tensor(2.0)).device == torch.device("cuda:1")
        for stranger in (second, torch.ones(256)):
            with raises(RuntimeError, match="same device"):
                first + stranger
        with raises(TypeError, match="can't convert cuda:0"):
            first.numpy()

        assert torch.cuda.mem_get_info(0) == (2**30 - 1024, 16 * 2**30)
        with raises(torch.OutOfMemoryError):
            torch.empty(2**30, dtype=torch.uint8, device="cuda:0")
        torch.cuda.set_per_process_memory_fraction(2**-14, 1)  # one MiB
        with raises(torch.OutOfMemoryError):
            torch.empty(2**20, dtype=torch.uint8, device="cuda:1")
        del first
        assert (torch.cuda.memory_allocated(0), torch.cuda.max_memory_allocated(0)) == (0, 1024)
    """
    path = simulate(tmp_path, script, "--busy", "3:15")
    assert cards_used(path) == [[1, 3]]
    assert [event["gpu"] for event in log.events(path, "memory_fraction")] == [1]
    assert len(log.events(path, "error")) == 6
    assert all(event["where"].startswith("<string>:") for event in log.events(path))


def test_threads_are_tracked_whenever_they_started(tmp_path):
    script = """
        from concurrent.futures import ThreadPoolExecutor

        def device_here():
            import torch
            return str((torch.ones(1, device="cuda") + 1).device)

        importer, bystander = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        bystander.submit(int).result()
        assert importer.submit(device_here).result() == "cuda:0"
        import torch
        torch.cuda.set_device(2)
        assert device_here() == "cuda:2"
        assert bystander.submit(device_here).result() == "cuda:0"
        assert ThreadPoolExecutor(1).submit(lambda: torch.ones(1, device="cuda").is_cuda).result()
    """
    assert cards_used(simulate(tmp_path, script, prelude="")) == [[0, 2]]


def test_a_pickled_tensor_lands_on_the_senders_ordinal(tmp_path):
    script = """
        def send(mask):
            os.environ["CUDA_VISIBLE_DEVICES"] = mask
            with open("tensor", "wb") as file:
                pickle.dump(torch.arange(3, device="cuda:1"), file)

        side_by_side(send, "0,1")
        os.environ["CUDA_VISIBLE_DEVICES"] = "2,3"
        with open("tensor", "rb") as file:
            received = pickle.load(file)
        assert received.device == torch.device("cuda:1") and received.tolist() == [0, 1, 2]

        storage = received.untyped_storage()
        assert torch.serialization.location_tag(storage) == "cuda:1"
        assert torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu().numpy().size == 24
    """
    assert cards_used(simulate(tmp_path, script)) == [[1], [3]]


def test_nccl_refuses_host_tensors_and_shared_cards(tmp_path):
    script = """
        def train(rank):
            dist.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            total = torch.ones(1, device=rank)
            dist.all_reduce(total)
            assert total.item() == 2
            with raises(RuntimeError, match="No backend type associated with device type cpu"):
                dist.all_reduce(torch.ones(1))

            mixed = dist.new_group(backend="cpu:gloo,cuda:nccl")
            dist.all_reduce(torch.ones(1), group=mixed)
            with raises(dist.DistBackendError, match="Duplicate GPU detected"):
                dist.all_reduce(torch.ones(1, device=3), group=mixed)
            dist.all_reduce(torch.ones(1, device=3), group=dist.new_group(backend="gloo"))
            dist.barrier(device_ids=[rank])

        side_by_side(train, 0, 1)
    """
    path = simulate(tmp_path, script)
    assert {(event["rank"], event["gpu"]) for event in log.events(path, "nccl")} == {(0, 0), (1, 1), (0, 3), (1, 3)}
