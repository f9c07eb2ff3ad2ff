"""What the package needs of a machine, without the package. Each test imports only what it is about."""

import os
import platform
import sys
from importlib.metadata import version

import pytest
import torch
import torch.distributed as dist

from tests.models import QUIET, build, loader


def sum_on_a_card():
    ones = torch.ones(4, 4, device="cuda")
    return (ones @ ones).sum().item()


def test_a_card_computes(record_property):
    record_property("Python", platform.python_version())
    for package in ("torch", "lightning", "ray"):
        record_property(package, version(package))
    assert torch.cuda.device_count(), "torch sees no GPU. `lightning-tune-dp check` says why."
    kind = "simulated " if "FAKE_GPUS_LOG" in os.environ else ""
    record_property("cards", f"{torch.cuda.device_count()} x {kind}{torch.cuda.get_device_name()}")
    record_property("NCCL", ".".join(map(str, torch.cuda.nccl.version())))
    assert sum_on_a_card() == 64


def test_a_plain_trainer_fits(monkeypatch):
    if sys.modules.get("mpi4py") is None:
        monkeypatch.delitem(sys.modules, "mpi4py", raising=False)  # the ladder hides it from the other rungs
    import lightning.pytorch as pl

    (trainer := pl.Trainer(accelerator="gpu", devices=1, max_epochs=1, **QUIET)).fit(build(pl), loader(8, 4))
    assert trainer.global_step == 2


@pytest.mark.usefixtures("no_cluster")
def test_an_actor_of_ray_gets_a_card():
    import ray

    @ray.remote(num_gpus=1)
    class Actor:
        def compute(self):
            return sum_on_a_card()

    ray.init(address="local", num_cpus=2, include_dashboard=False)
    assert ray.cluster_resources().get("GPU"), "Ray sees no GPU."
    actor = Actor.remote()
    assert ray.get(actor.compute.remote()) == 64


def add_up(rank, backend, folder):
    if torch.cuda.device_count() == 1:
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    dist.all_reduce(total := torch.full((1000,), rank + 1.0, device="cuda"))
    (folder / f"total-{rank}").write_text(str(total.unique().tolist()))
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_two_processes_add_up(backend, tmp_path):
    torch.multiprocessing.spawn(add_up, (backend, tmp_path), nprocs=2)
    assert [path.read_text() for path in tmp_path.glob("total-*")] == ["[3.0]", "[3.0]"]
